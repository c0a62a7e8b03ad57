"""The `sidecar` command line."""
