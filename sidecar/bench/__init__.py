"""`sidecar bench`: times an engine through its public methods, and checks what it sampled."""
