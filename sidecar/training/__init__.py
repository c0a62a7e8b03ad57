"""Trains on the engine's own forward pass. `docs/training.md` is the guide."""

from sidecar.training.interface import logprobs

__all__ = ["logprobs"]
