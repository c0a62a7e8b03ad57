"""The forms in which tensors arrive from another process."""
