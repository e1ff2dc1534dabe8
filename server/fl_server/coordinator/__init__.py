"""The rules of a job, with no I/O and an injected clock. `course.py` reads from top to bottom."""
