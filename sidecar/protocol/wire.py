"""The messages between a server and its worker. All are msgpack; nothing is pickled."""

from array import array
from collections.abc import Callable, Iterable
from typing import Any, Self, TypeVar

import msgspec
import numpy as np

from sidecar.errors import describe_error, error_named
from sidecar.protocol.generate import EngineOutput, EngineRequest, LogprobOptions
from sidecar.protocol.images import ProcessedImage, PromptImages
from sidecar.protocol.sampling_params import SamplingParams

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
    images: int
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


class _Image(msgspec.Struct, array_like=True):
    kind: str
    digest: bytes
    num_tokens: int
    inputs: dict[str, _Array]

    @classmethod
    def of(cls, image: ProcessedImage) -> Self:
        inputs = {name: _Array.of(values) for name, values in image.inputs.items()}
        return cls(image.kind, image.digest, image.num_tokens, inputs)

    def read(self) -> ProcessedImage:
        inputs = {name: each.read() for name, each in self.inputs.items()}
        return ProcessedImage(self.kind, self.digest, self.num_tokens, inputs)


class _Images(msgspec.Struct, array_like=True):
    placed: list[tuple[int, int]]  # a first token, and an index into the message's images
    rope_positions: _Array | None

    @classmethod
    def of(cls, given: PromptImages, index_of: Callable[[ProcessedImage], int]) -> Self:
        placed = [(first, index_of(image)) for first, image in given.placed]
        return cls(
            placed, None if given.rope_positions is None else _Array.of(given.rope_positions)
        )

    def read(self, images: list[ProcessedImage]) -> PromptImages:
        placed = tuple((first, images[index]) for first, index in self.placed)
        return PromptImages(placed, self.rope_positions.read() if self.rope_positions else None)


class Submit(_Message):
    samples: list[_Sample]
    prompts: list[bytes]
    params: list[SamplingParams]
    embeds: list[_Array | None]
    image_sets: list[_Images | None]
    images: list[_Image]

    @classmethod
    def pack(cls, call: int, engine_requests: list[EngineRequest]) -> Self:
        prompts, prompt_at = _table(each.prompt for each in engine_requests)
        params, params_at = _table(each.params for each in engine_requests)
        embeds, embeds_at = _table(each.embeds for each in engine_requests)
        sets, set_at = _table(each.images for each in engine_requests)
        images, image_at = _table(one for each in sets if each for _, one in each.placed)
        samples = [
            _Sample(
                each.rid, prompt_at(each.prompt), params_at(each.params), each.noise_key,
                each.logprobs, each.stream, each.parent_rids,
                each.segments.tobytes() if each.segments else None, embeds_at(each.embeds),
                each.processor, each.adapter, set_at(each.images), each.routes_start,
            )
            for each in engine_requests
        ]  # fmt: skip
        return cls(
            call,
            samples,
            [each.tobytes() for each in prompts],
            params,
            [None if each is None else _Array.of(each) for each in embeds],
            [_Images.of(each, image_at) if each else None for each in sets],
            [*map(_Image.of, images)],
        )

    def unpack(self) -> list[EngineRequest]:
        prompts = [array("i", each) for each in self.prompts]
        embeds = [each.read() if each else None for each in self.embeds]
        images = [each.read() for each in self.images]
        sets = [each.read(images) if each else None for each in self.image_sets]
        return [
            EngineRequest(
                each.rid, prompts[each.prompt], self.params[each.params], each.noise_key,
                each.logprobs, each.stream, each.parent_rids,
                array("i", each.segments) if each.segments else None, embeds[each.embeds],
                each.processor, each.adapter, sets[each.images], each.routes_start,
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

    progress: EngineOutput | None = None
    error: tuple[str, str] | None = None

    @classmethod
    def of(cls, id: int, report: EngineOutput | Exception) -> Self:
        if isinstance(report, EngineOutput):
            return cls(id, report)
        return cls(id, error=describe_error(report))

    def read(self) -> EngineOutput | Exception:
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
