"""What the server and the sites agree on when a job trains on tables."""
