"""The messages between a server and its worker. All are msgpack; nothing is pickled."""

from array import array
from collections.abc import Callable, Iterable
from typing import Any, Self, TypeVar

import msgspec
import numpy as np

from sidecar.errors import describe_error, error_named
from sidecar.messages import LogprobOptions, Progress, Submission
from sidecar.pictures import Picture, Pictures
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
    adapter: str | None
    pictures: int
    routes_start: int | None


class _Array(msgspec.Struct, array_like=True):
    dtype: str
    shape: tuple[int, ...]
    data: bytearray

    @classmethod
    def of(cls, values: np.ndarray) -> Self:
        return cls(values.dtype.str, values.shape, bytearray(values.tobytes()))

    def read(self) -> np.ndarray:
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)


class _Picture(msgspec.Struct, array_like=True):
    kind: str
    digest: bytes
    num_tokens: int
    inputs: dict[str, _Array]

    @classmethod
    def of(cls, picture: Picture) -> Self:
        inputs = {name: _Array.of(values) for name, values in picture.inputs.items()}
        return cls(picture.kind, picture.digest, picture.num_tokens, inputs)

    def read(self) -> Picture:
        inputs = {name: each.read() for name, each in self.inputs.items()}
        return Picture(self.kind, self.digest, self.num_tokens, inputs)


class _Pictures(msgspec.Struct, array_like=True):
    placed: list[tuple[int, int]]  # a first token, and an index into the message's pictures
    rope_positions: _Array | None

    @classmethod
    def of(cls, given: Pictures, index_of: Callable[[Picture], int]) -> Self:
        placed = [(first, index_of(picture)) for first, picture in given.placed]
        return cls(
            placed, None if given.rope_positions is None else _Array.of(given.rope_positions)
        )

    def read(self, pictures: list[Picture]) -> Pictures:
        placed = tuple((first, pictures[index]) for first, index in self.placed)
        return Pictures(placed, self.rope_positions.read() if self.rope_positions else None)


class Submit(_Message):
    samples: list[_Sample]
    prompts: list[bytes]
    params: list[SamplingParams]
    embeds: list[_Array | None]
    picture_sets: list[_Pictures | None]
    pictures: list[_Picture]

    @classmethod
    def pack(cls, call: int, submissions: list[Submission]) -> Self:
        prompts, prompt_at = _table(each.prompt for each in submissions)
        params, params_at = _table(each.params for each in submissions)
        embeds, embeds_at = _table(each.embeds for each in submissions)
        sets, set_at = _table(each.pictures for each in submissions)
        pictures, picture_at = _table(one for each in sets if each for _, one in each.placed)
        samples = [
            _Sample(
                each.rid, prompt_at(each.prompt), params_at(each.params), each.noise_key,
                each.logprobs, each.stream, each.parent_rids,
                each.segments.tobytes() if each.segments else None, embeds_at(each.embeds),
                each.processor, each.adapter, set_at(each.pictures), each.routes_start,
            )
            for each in submissions
        ]  # fmt: skip
        return cls(
            call,
            samples,
            [each.tobytes() for each in prompts],
            params,
            [None if each is None else _Array.of(each) for each in embeds],
            [_Pictures.of(each, picture_at) if each else None for each in sets],
            [*map(_Picture.of, pictures)],
        )

    def unpack(self) -> list[Submission]:
        prompts = [array("i", each) for each in self.prompts]
        embeds = [each.read() if each else None for each in self.embeds]
        pictures = [each.read() for each in self.pictures]
        sets = [each.read(pictures) if each else None for each in self.picture_sets]
        return [
            Submission(
                each.rid, prompts[each.prompt], self.params[each.params], each.noise_key,
                each.logprobs, each.stream, each.parent_rids,
                array("i", each.segments) if each.segments else None, embeds[each.embeds],
                each.processor, each.adapter, sets[each.pictures], each.routes_start,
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

    @classmethod
    def of(cls, id: int, report: Progress | Exception) -> Self:
        if isinstance(report, Progress):
            return cls(id, report)
        return cls(id, error=describe_error(report))

    def read(self) -> Progress | Exception:
        if self.error:
            return error_named(*self.error)
        assert self.progress
        return self.progress


ToWorker = Submit | Invoke | Cancel
FromWorker = Outcome | Report


def _table(items: Iterable[_Item]) -> tuple[list[_Item], Callable[[_Item], int]]:
    distinct = {id(item): item for item in items}
    places = {key: index for index, key in enumerate(distinct)}
    return list(distinct.values()), lambda item: places[id(item)]
