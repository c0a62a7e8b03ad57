"""Trains the draft head on the engine's own rollouts, and saves it."""
