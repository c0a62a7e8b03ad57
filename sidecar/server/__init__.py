"""The standalone HTTP mode."""
