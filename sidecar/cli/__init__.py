"""The `sidecar` command, and its check of the environment."""
