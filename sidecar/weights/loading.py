"""Fills a new store from a checkpoint."""

from sidecar.errors import ConfigError, WeightUpdateError
from sidecar.weights.checkpoint import Checkpoint
from sidecar.weights.rounding import Rounding
from sidecar.weights.store import WeightStore
from sidecar.weights.update import Update


def load_checkpoint(checkpoint: Checkpoint, rounding: Rounding, weights: WeightStore) -> None:
    """Without a `trainer_dtype`, wider tensors are rounded to nearest, as transformers does."""
    update = Update(weights, rounding=rounding if rounding.trainer_dtype else None)
    try:
        update.apply(checkpoint.tensors())
    except WeightUpdateError as problem:
        raise ConfigError(f"{checkpoint.path!r} does not fit its config: {problem}") from None
    if weights.invalid:
        raise ConfigError(f"{checkpoint.path!r} lacks tensors. {weights.name_invalid()}")
    weights.mark_as_initial()
