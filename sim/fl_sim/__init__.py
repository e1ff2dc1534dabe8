"""The fedlane simulator."""
