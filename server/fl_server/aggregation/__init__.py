"""From spooled updates to the next version, one tensor and one block at a time."""
