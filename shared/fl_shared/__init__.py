"""What the server and the sites both speak."""
