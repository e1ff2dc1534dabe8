"""The fedlane server, and a client for its REST routes."""

from fl_server.api import Federation

__all__ = ["Federation"]
