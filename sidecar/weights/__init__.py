"""One path for a stream of named tensors, whether from a checkpoint or a trainer."""
