"""What both sides of a secure sum compute (Bonawitz et al. 2017). See `docs/privacy.md`."""
