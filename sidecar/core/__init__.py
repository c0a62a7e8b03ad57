"""The engine's loop, its thread, and the rules of pause, release and update."""
