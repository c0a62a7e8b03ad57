"""Replies as JSON, as errors, and as server-sent events."""

import asyncio
import logging
import re
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing
from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from sidecar.errors import (
    SPECIAL_CASES,
    EngineStateError,
    ErrorInfo,
    InternalError,
    RequestError,
    SidecarError,
    Unavailable,
)

_MAX_MESSAGE_LENGTH = 2000  # a message may quote its request
_STATUSES = ((Unavailable, 503), (InternalError, 500), (EngineStateError, 409), (SidecarError, 400))
_ANTHROPIC_PATH = re.compile(r"(/episodes/[^/]*)?/v1/messages(/.*)?")
_ANTHROPIC_TYPES = {
    401: "authentication_error", 403: "permission_error", 404: "not_found_error",
    413: "request_too_large", 429: "rate_limit_error", 500: "api_error", 503: "overloaded_error",
}  # fmt: skip


def json_response(
    content: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(msgspec.json.encode(content), status, headers, "application/json")


def error_reply(problem: Exception) -> tuple[int, dict[str, Any]]:
    """A status, and a body that both OpenAI's clients and SGLang's can read."""
    if isinstance(problem, HTTPException):
        status, field = problem.status_code, getattr(problem, "field", None)
        problem = RequestError(str(problem.detail), field)
    elif isinstance(problem, SidecarError):
        status = next(status for each, status in _STATUSES if isinstance(problem, each))
    else:
        logging.getLogger("sidecar").error("a request failed", exc_info=problem)
        status, problem = 500, InternalError(f"the server failed: {problem!r}")
    info = ErrorInfo.of(problem)
    info.reason = info.reason[:_MAX_MESSAGE_LENGTH]
    message = str(info.error())
    error = {"message": message, "type": info.kind, "param": info.field, "code": status}
    if isinstance(problem, SPECIAL_CASES):
        error |= {"type": type(problem).__bases__[0].__name__, "case": info.kind}
    error["details"] = msgspec.to_builtins(info)
    return status, {"error": error, "success": False, "message": message}


def anthropic_error_reply(problem: Exception) -> tuple[int, dict[str, Any]]:
    status, body = error_reply(problem)
    kind = _ANTHROPIC_TYPES.get(status, "invalid_request_error")
    error = {"type": kind, "message": body["message"], "param": body["error"]["param"]}
    return status, {"type": "error", "error": error}


def error_response(problem: Exception, path: str) -> Response:
    """In the shape that the clients of this path read."""
    reply = anthropic_error_reply if _ANTHROPIC_PATH.fullmatch(path) else error_reply
    status, body = reply(problem)
    return json_response(body, status, getattr(problem, "headers", None))


class EventStream(StreamingResponse):
    """Sends `events` as JSON. However it ends, it closes `source`, which they are made from."""

    def __init__(self, events: AsyncIterator[Any], source: AsyncGenerator[Any, None]) -> None:
        self.events, self._source = events, source
        headers = {"Cache-Control": "no-cache"}
        super().__init__(_frames(events), headers=headers, media_type="text/event-stream")

    def with_named_events(self, events: AsyncIterator[Any]) -> "EventStream":
        """Send these instead, each under its `type`, and with no `[DONE]` behind them."""
        self.events, self.body_iterator = events, _named_frames(events)
        return self

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._source):
            await self.stream_response(send)  # the exchange watches for a disconnect


async def _frames(events: AsyncIterator[Any]) -> AsyncIterator[bytes]:
    try:
        async for event in events:
            yield b"data: %b\n\n" % msgspec.json.encode(event)
            await asyncio.sleep(0)  # a backlog of events must not hold up other clients
    except Exception as problem:
        yield b"data: %b\n\n" % msgspec.json.encode(error_reply(problem)[1])
    yield b"data: [DONE]\n\n"


async def _named_frames(events: AsyncIterator[Any]) -> AsyncIterator[bytes]:
    async for event in events:
        yield b"event: %b\ndata: %b\n\n" % (event["type"].encode(), msgspec.json.encode(event))
        await asyncio.sleep(0)
