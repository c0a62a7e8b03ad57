"""Loads a checkpoint into the weight store when an engine starts."""

from collections.abc import Iterator

import torch

from sidecar.errors import ConfigError, WeightUpdateError
from sidecar.weights.checkpoint.reader import Checkpoint
from sidecar.weights.rounding import Rounding
from sidecar.weights.store import WeightStore
from sidecar.weights.writer import UpdateOptions, WeightWriter


def load_checkpoint(checkpoint: Checkpoint, rounding: Rounding, weights: WeightStore) -> None:
    """Without a `trainer_dtype`, wider tensors are rounded to nearest, as transformers does."""
    options = UpdateOptions(rounding if rounding.trainer_dtype else None)
    try:
        WeightWriter(weights, None, options).apply(read_checkpoint(checkpoint, rounding))
    except WeightUpdateError as problem:
        raise ConfigError(f"{checkpoint.path!r} does not fit its config: {problem}") from None
    if weights.invalid:
        raise ConfigError(f"{checkpoint.path!r} lacks tensors. {weights.name_invalid()}")
    weights.adapted = {*weights.names.parts} if checkpoint.merged_names else set()
    weights.mark_as_initial()


def read_checkpoint(
    checkpoint: Checkpoint, rounding: Rounding
) -> Iterator[tuple[str, torch.Tensor]]:
    """Merged weights are rounded without bias, as nearest would lose most of a small adapter."""
    merged = checkpoint.merged_names
    for name, tensor in checkpoint.tensors():
        yield name, rounding.unbiased(name, tensor) if name in merged else tensor
