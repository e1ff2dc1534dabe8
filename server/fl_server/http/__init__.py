"""The routes. They are thin: each checks its caller, and hands over to the service."""
