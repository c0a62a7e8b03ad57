"""Data parallelism: the engine's methods over several servers of one model."""
