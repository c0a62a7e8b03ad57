"""`sidecar bench`. It drives an engine through its public methods only."""
