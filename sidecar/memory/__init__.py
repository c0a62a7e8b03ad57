"""The memory that the engine borrows from the trainer."""
