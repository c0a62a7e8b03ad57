"""Turns rollouts into the tensors of a trainer's batch: padded, or packed into one row."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from sidecar.errors import RequestError
from sidecar.models.wrappers import placeholder_ids
from sidecar.rollouts.group import Group
from sidecar.rollouts.packing import check_packing
from sidecar.weights.trainer.same_model import path_to_model


@dataclass(frozen=True)
class Batch:
    """Rollouts as tensors. The first eight are `[rollouts, longest]`, or packed `[1, tokens]`.

    A place describes its own token, whose logits are those of the place before it.
    """

    input_ids: torch.Tensor
    attention_mask: torch.Tensor | None  # None if packed
    position_ids: torch.Tensor
    loss_mask: torch.Tensor  # true where the policy chose the token
    logprobs: torch.Tensor | None  # as sampled, and else 0. None if a rollout came without
    entropies: torch.Tensor | None  # likewise
    version_ids: torch.Tensor  # places in `weight_versions`, and -1 where there is none
    rollout_ids: torch.Tensor  # so `advantages[batch.rollout_ids]` has a value for each token
    weight_versions: list[str]
    cu_seqlens: torch.Tensor  # 0, and then the number of tokens up to each rollout's end
    rewards: torch.Tensor | None  # for each rollout, if all came in groups with rewards
    group_ids: torch.Tensor | None  # for each rollout, if all came in groups

    def model_inputs(self, model: torch.nn.Module, **media: Any) -> dict[str, Any]:
        """The arguments for `model`, which is one of transformers' or wraps one.

        `media`, such as `pixel_values`, join them. It raises if `model` would misread the batch.
        """
        config: Any = path_to_model(model)[-1].config
        places = self.input_ids.new_tensor(placeholder_ids(config))
        has_media = len(places) and torch.isin(self.input_ids[~self.loss_mask], places).any()
        if has_media and (not media or self.attention_mask is None):
            raise RequestError(
                "these rollouts have images or videos, and a batch holds no pixels: leave it "
                "unpacked, and give model_inputs the processor's pixel_values and the like"
            )
        inputs = {"input_ids": self.input_ids, "use_cache": False} | media
        if self.attention_mask is not None:  # some models count positions in a way of their own
            return inputs | {"attention_mask": self.attention_mask}
        check_packing(model, self.input_ids.device)
        return inputs | {"position_ids": self.position_ids}


class _Tokens(NamedTuple):
    """One rollout, with an entry for each token."""

    ids: np.ndarray
    mask: np.ndarray
    logprobs: np.ndarray | None
    versions: np.ndarray
    entropies: np.ndarray | None = None


def collate(
    rollouts: Iterable[Any],
    *,
    packed: bool = False,
    pad_token_id: int = 0,
    device: torch.device | str | None = None,
) -> Batch:
    """The tensors of groups, replies or trajectories, in their order. Padding is on the right."""
    if isinstance(rollouts, Mapping | str) or hasattr(rollouts, "mask"):
        raise RequestError(f"rollouts must be a list, even of one, not a {type(rollouts).__name__}")
    if not (type(pad_token_id) is int and pad_token_id >= 0):
        raise RequestError(f"pad_token_id must be a token id, not {pad_token_id!r:.40}")
    given = [rollouts] if isinstance(rollouts, Group) else [*rollouts]
    versions: dict[str, int] = {}
    rows = [*_read_all(given, versions)]
    if not rows:
        raise RequestError("there are no rollouts")
    lengths = np.array([len(each.ids) for each in rows])
    is_token = np.arange(lengths.max()) < lengths[:, None] if not packed else None

    def laid_out(values: Iterable[Any], fill: Any) -> torch.Tensor:
        flat = np.concatenate([*values])
        if is_token is None:
            return torch.as_tensor(flat[None], device=device)
        padded = np.full(is_token.shape, fill, flat.dtype)
        padded[is_token] = flat
        return torch.as_tensor(padded, device=device)

    def if_all_have(values: list[Any]) -> torch.Tensor | None:
        return None if any(each is None for each in values) else laid_out(values, 0)

    owners = np.arange(len(rows))
    owners = owners.repeat(lengths)[None] if packed else owners[:, None].repeat(lengths.max(), 1)
    groups = given if all(isinstance(each, Group) for each in given) else []
    rewards = [reward for each in groups for reward in each.rewards]
    group_ids = [place for place, each in enumerate(groups) for _ in each.samples]
    return Batch(
        input_ids=laid_out((each.ids for each in rows), pad_token_id),
        attention_mask=None if packed else torch.as_tensor(is_token, device=device).long(),
        position_ids=laid_out(map(np.arange, lengths), 0),
        loss_mask=laid_out((each.mask for each in rows), False),
        logprobs=if_all_have([each.logprobs for each in rows]),
        entropies=if_all_have([each.entropies for each in rows]),
        version_ids=laid_out((each.versions for each in rows), -1),
        rollout_ids=torch.as_tensor(owners, device=device),
        weight_versions=[*versions],
        cu_seqlens=torch.tensor([0, *lengths.cumsum()], dtype=torch.int32, device=device),
        rewards=torch.tensor(rewards, device=device) if len(rewards) == len(rows) else None,
        group_ids=torch.tensor(group_ids, device=device) if groups else None,
    )


def _read_all(given: list[Any], versions: dict[str, int]) -> Iterator[_Tokens]:
    flat = (x for each in given for x in (each.samples if isinstance(each, Group) else [each]))
    for index, rollout in enumerate(flat):
        try:
            tokens = _read(rollout, versions)
            if len({len(each) for each in tokens if each is not None}) > 1:
                raise ValueError("its lists differ in length")
            if not len(tokens.ids) or tokens.mask[0]:
                raise ValueError("it needs a prompt, as nothing predicts the first token")
        except (TypeError, ValueError, LookupError, OverflowError) as problem:
            cause = f"it lacks {problem}" if isinstance(problem, KeyError) else problem
            raise RequestError(f"rollout {index}: {cause}") from None
        yield tokens


def _read(rollout: Any, versions: dict[str, int]) -> _Tokens:
    if isinstance(rollout, Mapping) and "output_ids" in rollout:
        return _read_reply(rollout, versions)
    if hasattr(rollout, "trajectory"):  # a program's state
        rollout = rollout.trajectory()
    fields = rollout._asdict() if hasattr(rollout, "_asdict") else rollout
    if not isinstance(fields, Mapping):
        raise TypeError(f"expected a group, a reply or a trajectory, not {rollout!r:.60}")
    names = fields["weight_versions"]
    numbers = [-1 if each is None else versions.setdefault(each, len(versions)) for each in names]
    return _Tokens(
        np.array(fields["token_ids"], np.int64), np.array(fields["mask"], bool),
        np.array(fields["logprobs"], np.float32), np.array(numbers, np.int64),
    )  # fmt: skip


def _read_reply(reply: Mapping[str, Any], versions: dict[str, int]) -> _Tokens:
    ids, start = [*reply["prompt_ids"], *reply["output_ids"]], len(reply["prompt_ids"])
    meta_info, numbers = reply["meta_info"], np.full(len(ids), -1)
    if "top_p_token_ids" in meta_info:
        raise ValueError(
            "its logprobs are normalised over top-p sets, which a batch does not hold, so ratios "
            "would be wrong; use training.logprobs, or sample without return_top_p_token_ids"
        )
    for span in meta_info["weight_versions"]:
        number = versions.setdefault(span["version"], len(versions))
        numbers[start + span["start"] : start + span["end"]] = number

    mask = np.arange(len(ids)) >= start
    forced = [start + each for each in meta_info.get("forced_positions", ())]
    mask[forced], numbers[forced] = False, -1

    def after_prompt(values: Any) -> np.ndarray | None:
        if values is None:
            return None
        whole = np.array([0.0] * start + [*values], np.float32)
        whole[forced] = 0
        return whole

    scored = meta_info.get("output_token_logprobs")
    return _Tokens(
        np.array(ids, np.int64), mask,
        after_prompt(scored and [each[0] for each in scored]), numbers,
        after_prompt(meta_info.get("output_token_entropies")),
    )  # fmt: skip
