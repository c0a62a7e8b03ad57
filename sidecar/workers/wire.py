"""The messages between a server and its worker. All are msgpack; nothing is pickled."""

from array import array
from collections.abc import Callable, Iterable
from typing import Any, Self, TypeVar

import msgspec
import numpy as np

from sidecar.messages import LogprobOptions, Progress, Submission
from sidecar.sampling_params import SamplingParams

STARTED = 0  # the id of the outcome that tells how the worker's start went

_Item = TypeVar("_Item")


class _Message(msgspec.Struct, tag=True, array_like=True):
    id: int  # of the call


class _Sample(msgspec.Struct, array_like=True):
    """What samples may share is an index into a table of their message."""

    rid: str
    prompt: int
    params: int
    noise_key: int
    logprobs: LogprobOptions | None
    stream: bool
    parent_rids: tuple[str, ...]
    segments: bytes | None
    embeds: int
    processor: str | None


class Submit(_Message):
    samples: list[_Sample]
    prompts: list[bytes]
    params: list[SamplingParams]
    embeds: list[tuple[int, bytearray] | None]

    @classmethod
    def pack(cls, call: int, submissions: list[Submission]) -> Self:
        prompts, prompt_at = _table(each.prompt for each in submissions)
        params, params_at = _table(each.params for each in submissions)
        embeds, embeds_at = _table(each.embeds for each in submissions)
        samples = [
            _Sample(
                each.rid, prompt_at(each.prompt), params_at(each.params), each.noise_key,
                each.logprobs, each.stream, each.parent_rids,
                each.segments.tobytes() if each.segments else None, embeds_at(each.embeds),
                each.processor,
            )
            for each in submissions
        ]  # fmt: skip
        matrices = [None if each is None else (len(each), bytearray(each.data)) for each in embeds]
        return cls(call, samples, [each.tobytes() for each in prompts], params, matrices)

    def unpack(self) -> list[Submission]:
        prompts = [array("i", each) for each in self.prompts]
        embeds = [
            None if each is None else np.frombuffer(each[1], np.float32).reshape(each[0], -1)
            for each in self.embeds
        ]
        return [
            Submission(
                each.rid, prompts[each.prompt], self.params[each.params], each.noise_key,
                each.logprobs, each.stream, each.parent_rids,
                array("i", each.segments) if each.segments else None, embeds[each.embeds],
                each.processor,
            )
            for each in self.samples
        ]  # fmt: skip


class Invoke(_Message):
    method: str
    arguments: list[Any]


class Cancel(_Message):
    """The caller of a `Submit` or an `Invoke` has left."""


class Outcome(_Message):
    """The one answer to a `Submit` or an `Invoke`."""

    result: Any = None
    error: tuple[str, str] | None = None  # its class's name, and its message
    warnings: list[str] = []


class Report(_Message):
    """For the sink of a `Submit`."""

    progress: Progress | None = None
    error: tuple[str, str] | None = None
    warning: str | None = None


ToWorker = Submit | Invoke | Cancel
FromWorker = Outcome | Report


def _table(items: Iterable[_Item]) -> tuple[list[_Item], Callable[[_Item], int]]:
    distinct = {id(item): item for item in items}
    places = {key: index for index, key in enumerate(distinct)}
    return list(distinct.values()), lambda item: places[id(item)]
