"""Reads rollouts of any kind into the tokens to compute, and the tokens to score."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from sidecar.errors import RequestError
from sidecar.models.spec import ModelSpec
from sidecar.models.wrappers import placeholder_ids
from sidecar.protocol.kept_sets import kept_sets
from sidecar.training.token_sets import TokenSets


class Sequence(NamedTuple):
    """One rollout, as the training pass takes it."""

    ids: np.ndarray  # that go through the model
    positions: np.ndarray  # whose logits are scored
    targets: np.ndarray  # the token that followed each of those
    sets: TokenSets  # and the tokens that it was drawn among

    def trimmed(self) -> "Sequence":
        """Without the last tokens, which predict nothing that is scored."""
        return self._replace(ids=self.ids[: self.positions.max(initial=0) + 1])


def listed(rollouts: Iterable[Any]) -> list[Any]:
    is_one = isinstance(rollouts, Mapping) or hasattr(rollouts, "mask")
    if is_one or not isinstance(rollouts, Iterable):
        raise RequestError(f"rollouts must be a list, even of one, not a {type(rollouts).__name__}")
    return [*rollouts]


def read_rollouts(rollouts: list[Any], spec: ModelSpec) -> list[Sequence]:
    sequences = []
    for index, rollout in enumerate(rollouts):
        try:
            sequences.append(sequence_of(*_ids_and_mask(rollout), spec, _sets(rollout)).trimmed())
        except RequestError as problem:
            raise RequestError(f"rollout {index}: {problem}") from None
    if not sequences:
        raise RequestError("there are no rollouts")
    return sequences


def sequence_of(
    ids: np.ndarray, mask: np.ndarray, spec: ModelSpec, sets: TokenSets | None = None
) -> Sequence:
    if len(ids) != len(mask):
        raise RequestError(f"it has {len(ids)} ids and a mask of {len(mask)}")
    if not len(ids) or mask[0]:
        raise RequestError("it needs a prompt, as nothing predicts the first token")
    if len(ids) > spec.max_positions + 1:
        raise RequestError(f"its {len(ids)} tokens exceed the {spec.max_positions} positions")
    if len(strays := ids[(ids < 0) | (ids >= spec.vocab_size)]):
        raise RequestError(f"token {strays[0]} is not in the vocabulary of {spec.vocab_size}")
    if np.isin(ids[~mask], placeholder_ids(spec.hf_config)).any():
        raise RequestError("it has an image or a video, and the training pass takes only text")
    scored = np.flatnonzero(mask)
    if sets:
        sets.check(ids[scored], spec.vocab_size)
    return Sequence(ids, scored - 1, ids[scored], sets or TokenSets.whole(len(scored)))


def _sets(rollout: Any) -> TokenSets | None:
    is_reply = isinstance(rollout, Mapping) and "meta_info" in rollout
    sets = kept_sets(rollout) if is_reply else None
    return TokenSets(np.array([*map(len, sets)]), np.concatenate(sets)) if sets else None


def _ids_and_mask(rollout: Any) -> tuple[np.ndarray, np.ndarray]:
    if isinstance(rollout, Mapping) and {"prompt_ids", "output_ids"} <= rollout.keys():
        prompt, output = _integers(rollout["prompt_ids"]), _integers(rollout["output_ids"])
        forced = _integers(rollout.get("meta_info", {}).get("forced_positions", ()))
        is_sampled = ~np.isin(np.arange(len(output)), forced)
        return np.concatenate([prompt, output]), np.pad(is_sampled, (len(prompt), 0))
    if not (isinstance(rollout, tuple | list) and (len(rollout) == 2 or hasattr(rollout, "mask"))):
        raise RequestError("expected a reply, a trajectory, or a pair of ids and a mask")
    ids, mask = map(_integers, rollout[:2])
    if ((mask != 0) & (mask != 1)).any():
        raise RequestError("its mask must hold only 0 and 1")
    return ids, mask == 1


def _integers(given: Any) -> np.ndarray:
    try:
        values = np.asarray(given.cpu() if isinstance(given, torch.Tensor) else given)
    except (TypeError, ValueError):
        values = np.asarray(None)
    if values.ndim != 1 or (values.size and values.dtype.kind not in "biu"):
        raise RequestError(f"expected a flat list of integers, not {given!r:.60}")
    return values.astype(np.int64)
