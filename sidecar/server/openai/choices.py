"""Runs a request's samples, and sends them as choices: all at once, or as a stream of chunks."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from sidecar.protocol.generate import Generate
from sidecar.protocol.replies import Reply
from sidecar.server.openai.fields import SamplingBody
from sidecar.server.responses import EventStream
from sidecar.server.service import Service

Shape = Callable[[Reply], dict[str, Any]]  # from what is new of one sample to its choice's fields
Shaped = tuple[Reply, dict[str, Any]]  # a reply, and the choice that was made of it


class Kind(NamedTuple):
    """What an endpoint calls its ids, its whole responses and its stream's chunks."""

    id_prefix: str
    whole: str
    chunk: str


class Scored(NamedTuple):
    """A token, with its logprob and the likeliest alternatives."""

    token: int
    logprob: float | None  # a prompt's first token has none
    top: list[tuple[int, float]]


def scored_tokens(reply: Reply, side: str) -> list[Scored]:
    info: Any = reply["meta_info"]
    rows = info[f"{side}_token_logprobs"]
    tops = info.get(f"{side}_top_logprobs") or [None] * len(rows)
    return [
        Scored(token, logprob, [(each[1], each[0]) for each in top or ()])
        for (logprob, token, _), top in zip(rows, tops, strict=True)
    ]


class Choices:
    """Runs one completion or chat request, and builds its response with a choice a sample."""

    def __init__(
        self,
        service: Service,
        body: SamplingBody,
        kind: Kind,
        new_shape: Callable[[int], Shape],
        watch: Callable[[list[Shaped]], None] | None = None,
    ) -> None:
        self._watch = watch
        self._service, self._body, self._kind, self._new_shape = service, body, kind, new_shape
        self._id = body.rid if isinstance(body.rid, str) else kind.id_prefix + uuid.uuid4().hex
        self._adapter = service.models.adapter(body.model, body.lora_path)
        self._created = int(time.time())
        self._shapes: dict[int, Shape] = {}
        self._prompt_tokens = self._cached_tokens = self._completion_tokens = 0
        self._reasoning_tokens = 0
        self._weight_version: str | None = None

    async def answer(
        self, given: Generate, opening: dict[str, Any] | None = None, shows_logprobs: bool = True
    ) -> dict[str, Any] | EventStream:
        """Return the response, or a stream in which each choice starts with `opening`."""
        body = self._body
        rid = self._id if body.rid is None else body.rid
        given = replace(given, rid=rid, stream=body.stream, lora_path=self._adapter)
        if body.stream:
            source = await self._service.stream(given, is_incremental=True)
            return EventStream(
                self._chunks(source, opening, shows_logprobs and given.return_logprob), source
            )
        result = await self._service.call(given)
        replies = enumerate(result if isinstance(result, list) else [result])
        choices = await self._shape(replies, given.return_logprob)
        return self._envelope(self._kind.whole, choices) | {"usage": self._usage()}

    async def _chunks(
        self, source: AsyncIterator[Reply], opening: dict[str, Any] | None, has_logprobs: bool
    ) -> AsyncIterator[dict[str, Any]]:
        name, options = self._kind.chunk, self._body.stream_options
        if opening:
            for index in range(self._body.n):  # in order, as the official client needs them
                yield self._envelope(name, [_bare_choice(index) | opening])
        async for reply in source:
            choices = await self._shape([(reply.get("index", 0), reply)], has_logprobs)
            yield self._envelope(name, choices)
        if options and options.include_usage:
            yield self._envelope(name, []) | {"usage": self._usage()}

    async def _shape(self, replies: Iterable[tuple[int, Reply]], is_slow: bool) -> list[Any]:
        def shape() -> list[Shaped]:
            return [(reply, self._choice(index, reply)) for index, reply in replies]

        shaped = await asyncio.to_thread(shape) if is_slow or not self._body.stream else shape()
        if self._watch:
            self._watch(shaped)
        return [choice for _, choice in shaped]

    def _choice(self, index: int, reply: Reply) -> dict[str, Any]:
        choice, info = _bare_choice(index), reply["meta_info"]
        self._weight_version = info["weight_version"]
        if index not in self._shapes:
            self._shapes[index] = self._new_shape(index)
            if self._body.return_token_ids:
                choice["prompt_token_ids"] = reply["prompt_ids"]
        if self._body.return_token_ids:
            choice["token_ids"] = reply["output_ids"]
        if reason := info["finish_reason"]:
            choice["finish_reason"], choice["matched_stop"] = reason["type"], reason.get("matched")
            choice["weight_versions"] = info["weight_versions"]
            self._completion_tokens += info["completion_tokens"]
            if index % self._body.n == 0:  # the others share its prompt, and call all of it cached
                self._prompt_tokens += info["prompt_tokens"]
                self._cached_tokens += info["cached_tokens"]
        choice |= self._shapes[index](reply)
        self._reasoning_tokens += choice.pop("reasoning_tokens", 0)
        return choice

    def _envelope(self, name: str, choices: Sequence[Any]) -> dict[str, Any]:
        version = self._weight_version
        return {
            "id": self._id,
            "object": name,
            "created": self._created,
            "model": self._adapter if isinstance(self._adapter, str) else self._service.model_name,
            "choices": choices,
            "usage": None,
            "metadata": None if version is None else {"weight_version": version},
        }

    def _usage(self) -> dict[str, Any]:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
        }


def _bare_choice(index: int) -> dict[str, Any]:
    return {"index": index, "logprobs": None, "finish_reason": None}
