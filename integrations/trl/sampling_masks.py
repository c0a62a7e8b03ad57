"""Hands `GRPOTrainer` the set of tokens that each draw chose among, to normalise its logprobs over.

TRL pads all sets of a rollout to the largest, and under top-p one may hold most of the vocabulary.
So it gets a reference to each set. Its own pass has them padded for one micro-batch at a time.
"""

from functools import update_wrapper
from typing import Any

import numpy as np
import torch

from sidecar.errors import ConfigError
from sidecar.integrations.trl.kinds import SCORE
from sidecar.protocol.kept_sets import kept_sets
from sidecar.training.token_sets import TokenSets

_REFERENCE = 2**40  # and above: a place in the store. Below, an entry is a token id.


class SamplingMasks:
    """Keeps the sets of the last rollout of training and of evaluation, end to end on the host."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._theirs = trainer, getattr(trainer, SCORE)
        self._stores = {is_training: np.zeros(0, np.int32) for is_training in (True, False)}
        setattr(trainer, SCORE, update_wrapper(lambda *a, **k: self._score(*a, **k), self._theirs))

    def begin_rollout(self) -> None:
        self._stores[self._trainer.model.training] = np.zeros(0, np.int32)

    def add(self, replies: list[Any]) -> list[list[list[int]]] | None:
        """For each token, where its set starts and its size. None if nothing was truncated."""
        is_training = self._trainer.model.training
        parts, references = [self._stores[is_training]], list[list[list[int]]]()
        start = _REFERENCE + len(parts[0])
        for reply in replies:
            if (sets := kept_sets(reply)) is None:
                return None
            sizes = np.array([*map(len, sets)], np.int64)
            references.append(np.stack([start + sizes.cumsum() - sizes, sizes], 1).tolist())
            parts += sets
            start += int(sizes.sum())
        self._stores[is_training] = np.concatenate(parts)
        return references

    def look_up(self, entries: torch.Tensor) -> TokenSets:
        """Each row is a reference, or ids with -1 behind them, as for a tool's token."""
        given, store = entries.numpy(force=True), self._stores[self._trainer.model.training]
        is_stored = given[:, 0] >= _REFERENCE
        sizes = np.where(is_stored, given[:, -1], (given >= 0).sum(1))
        rows = np.arange(len(given)).repeat(sizes)
        columns, stored = np.arange(len(rows)) - (sizes.cumsum() - sizes)[rows], is_stored[rows]
        ids = given[rows, np.where(stored, 0, columns)]
        ids[stored] = store[(ids + columns - _REFERENCE)[stored]]
        return TokenSets(sizes, ids)

    def _score(self, model: Any, *arguments: Any, **options: Any) -> tuple[Any, ...]:
        require_sets("sampling_mask" in options)
        with model.register_forward_pre_hook(self._padded, prepend=True, with_kwargs=True):
            return self._theirs(model, *arguments, **options)

    def _padded(self, _: Any, arguments: Any, inputs: dict[str, Any]) -> Any:
        """TRL gives a micro-batch's sets to the model, as `support_ids`."""
        given = inputs.get("support_ids")
        if given is None or given.max() < _REFERENCE:
            return None
        sizes, ids = (given.new_tensor(each) for each in self.look_up(given.flatten(0, 1)))
        is_id = torch.arange(int(sizes.max()), device=given.device) < sizes[:, None]
        sets = given.new_full(is_id.shape, -1).masked_scatter_(is_id, ids)
        return arguments, inputs | {"support_ids": sets.unflatten(0, given.shape[:2])}


def require_sets(are_given: bool) -> None:
    if not are_given and torch.is_grad_enabled():
        raise ConfigError(
            f"the trainer's loss calls {SCORE} without sampling_mask, so its logprobs are not "
            "those of the samples; pass inputs['sampling_mask'], or set "
            "vllm_importance_sampling_correction=False"
        )
