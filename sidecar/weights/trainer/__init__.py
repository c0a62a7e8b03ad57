"""Weights from a trainer's live module, whatever wraps, shards or casts it."""
