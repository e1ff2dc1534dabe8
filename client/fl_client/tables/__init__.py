"""Training on a table with no code. Importing this package loads neither pandas nor torch."""
