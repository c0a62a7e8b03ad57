"""The caller's thread: checks and tokenizes a call, waits for its requests, and builds replies."""
