"""The engine's interface, over HTTP."""
