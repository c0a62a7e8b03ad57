"""An engine as the teacher of a distillation: its top logprobs at each token of a sample."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence

from sidecar.errors import ConfigError, RequestError
from sidecar.integrations.aborts import AbortRetrier
from sidecar.interface import EngineInterface


class TopLogprobs(NamedTuple):
    """Tensors on the CPU, padded on the right with -inf, and ids with 0."""

    logprobs: torch.Tensor  # [sequence, token, k], the likeliest first
    token_ids: torch.Tensor  # [sequence, token, k]
    own_logprobs: torch.Tensor  # [sequence, token]: of the token that stands there
    mask: torch.Tensor  # [sequence, token]


def top_logprobs(
    engine: EngineInterface,
    input_ids: Sequence[Sequence[int]],
    start: int | Sequence[int],
    k: int,
    temperature: float = 1.0,
) -> TopLogprobs:
    """The `k` likeliest tokens in place of each token of each `input_ids[start:]`.

    `start` is the length of the prompt, for all sequences or for each.
    """
    starts = [start] * len(input_ids) if isinstance(start, int) else [*map(int, start)]
    rows = [each.tolist() if hasattr(each, "tolist") else [*each] for each in input_ids]
    if len(starts) != len(rows) or not all(
        1 <= first <= len(row) for first, row in zip(starts, rows, strict=True)
    ):
        raise RequestError("start must be from 1 to its sequence's length, for each", "start")
    if not 0 < temperature < math.inf:
        raise RequestError(f"temperature must be positive, not {temperature}", "temperature")
    replies = AbortRetrier(engine).generate(
        None, {"max_new_tokens": 0}, rows, logprob_start_len=[each - 1 for each in starts],
        top_logprobs_num=k, verbatim=True,
    )  # fmt: skip
    if any(len(each["prompt_ids"]) < len(row) for each, row in zip(replies, rows, strict=True)):
        raise RequestError("a sequence is longer than the teacher's context", "input_ids")
    owns, tops = [], []
    for info in (reply["meta_info"] for reply in replies):
        owns.append(torch.tensor([row[0] for row in info["input_token_logprobs"][1:]]))
        pairs = [[each[:2] for each in top] for top in info.get("input_top_logprobs", [])[1:]]
        tops.append(torch.tensor(pairs, dtype=torch.float64).view(len(owns[-1]), k, 2))
    own, (values, ids) = pad_sequence(owns, True), pad_sequence(tops, True).unbind(3)
    mask = pad_sequence([torch.ones(len(each), dtype=torch.bool) for each in owns], True)
    if temperature != 1:
        # Top logprobs of a prompt come unscaled. Its own token's two values give the normaliser.
        scaled = engine.logprobs(rows, starts, temperature, verbatim=True)
        unscaled, own = own, pad_sequence([*map(torch.tensor, scaled)], True)
        values = ((values - unscaled[..., None]) / temperature + own[..., None]).clamp(max=0)
    values = values.float().masked_fill(~mask[..., None], -math.inf)
    return TopLogprobs(values, ids.long(), own.masked_fill(~mask, -math.inf), mask)


class TeacherClient:
    """Stands in for TRL's client of a teacher's server. `awake` surrounds each call."""

    def __init__(
        self,
        engine: EngineInterface,
        awake: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        self._engine, self._awake = engine, awake

    def get_sequence_logprobs(
        self, sequences: list[list[int]], prompt_lengths: list[int], **asked: Any
    ) -> dict[str, list[Any]]:
        with self._awake():
            found = top_logprobs(
                self._engine, sequences, prompt_lengths, asked["top_logprobs"], asked["temperature"]
            )
        columns = {
            "logprobs": found.logprobs,
            "logprob_token_ids": found.token_ids,
            "actual_logprobs": found.own_logprobs[..., None],
        }
        return {
            key: [row[kept].tolist() for row, kept in zip(column, found.mask, strict=True)]
            for key, column in columns.items()
        }


def check_teacher(trainer: Any, teacher: EngineInterface) -> None:
    """The trainer sends ids, so under another tokenizer the teacher would read other text."""
    if not isinstance(teacher, EngineInterface):
        raise ConfigError(f"teacher must be an engine or a Client, not {type(teacher).__name__}")
    if teacher.get_server_info()["skip_tokenizer_init"]:
        return
    processor = trainer.processing_class
    ours = getattr(processor, "tokenizer", processor).get_vocab().items()
    theirs = teacher.get_tokenizer().get_vocab().items()
    if not (ours <= theirs or theirs <= ours):  # either may have added tokens
        raise ConfigError("the teacher's tokenizer gives other ids than the student's")
