"""An engine on each rank of the caller's process group. All ranks make the same calls."""
