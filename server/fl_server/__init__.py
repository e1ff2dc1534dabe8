"""The fedlane server."""
