"""Hands `GRPOTrainer` the set of tokens that each draw chose among, to normalise its logprobs over.

TRL pads all sets of a rollout to the largest, and under top-p one may hold most of the vocabulary.
So it gets a reference to each set, and they are padded only for one micro-batch at a time.
"""

from functools import update_wrapper
from typing import Any

import numpy as np
import torch

from sidecar.errors import ConfigError
from sidecar.integrations.trl.kinds import SCORE
from sidecar.server.vllm.kept_sets import kept_sets

_REFERENCE = 2**40  # and above: a place in the store. Below, an entry is a token id.


class SamplingMasks:
    """Keeps the sets of the last rollout of training and of evaluation, end to end on the host."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._theirs = trainer, getattr(trainer, SCORE)
        self._stores: dict[bool, np.ndarray] = {}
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

    def _score(self, model: Any, *arguments: Any, **options: Any) -> tuple[Any, ...]:
        if "sampling_mask" not in options and torch.is_grad_enabled():
            raise ConfigError(
                f"the trainer's loss calls {SCORE} without sampling_mask, so its logprobs are not "
                "those of the samples; pass inputs['sampling_mask'], or set "
                "vllm_importance_sampling_correction=False"
            )
        with model.register_forward_pre_hook(self._look_up, prepend=True, with_kwargs=True):
            return self._theirs(model, *arguments, **options)

    def _look_up(self, _: Any, arguments: Any, inputs: dict[str, Any]) -> Any:
        """TRL gives a micro-batch's sets to the model, as `support_ids`."""
        given = inputs.get("support_ids")
        if given is None or given.max() < _REFERENCE:
            return None
        store = torch.from_numpy(self._stores[self._trainer.model.training])
        firsts, seconds = given.flatten(0, 1).cpu().unbind(1)
        sizes = seconds * (firsts >= _REFERENCE)
        rows = torch.repeat_interleave(sizes)
        columns = torch.arange(len(rows), device="cpu") - (sizes.cumsum(0) - sizes)[rows]
        ids = store[firsts[rows] - _REFERENCE + columns]
        sets = given.new_full((len(sizes), int(sizes.max())), -1)
        sets[:, 0] = given[..., 0].flatten()  # a tool's token is a set of its own
        sets[rows.to(sets.device), columns.to(sets.device)] = ids.to(sets)
        return arguments, inputs | {"support_ids": sets.unflatten(0, given.shape[:2])}
