"""Trains on the engine's own forward pass. `docs/loop.md` is the guide."""

from sidecar.training.interface import logprobs

__all__ = ["logprobs"]
