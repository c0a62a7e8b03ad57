"""Around each request: a disconnect cancels its work, and its warnings reach its caller."""

import asyncio
import json
import logging
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sidecar.notices import collecting_warnings
from sidecar.server.responses import error_response

_MAX_WARNINGS, _MAX_WARNING_LENGTH = 4, 1000  # in a header


class Exchanges:
    """Middleware by which a client may name a request, and later say that it has left it.

    Otherwise its next request, such as a release, could overtake the disconnect.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._named: dict[str, _Exchange] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, exchange = Headers(scope=scope), _Exchange(receive, send)
        for other in headers.get("sidecar-left", "").split():
            if other in self._named:
                await self._named[other].end()
        self._named[name := headers.get("sidecar-call", "")] = exchange
        try:
            await exchange.run(self._app, scope)
        finally:
            self._named.pop(name, None)


class _Exchange:
    """One request, which a disconnect or its client's word cancels."""

    def __init__(self, receive: Receive, send: Send) -> None:
        self._next_message, self._send_message = receive, send
        self._warnings: list[str] = []
        self._watcher: asyncio.Task[None] | None = None
        self._is_over = asyncio.Event()
        self._has_started = self._has_ended = self._is_stream = False

    async def run(self, app: ASGIApp, scope: Scope) -> None:
        try:
            async with asyncio.timeout(None) as self._deadline:
                with collecting_warnings(self._warnings):
                    await app(scope, self._receive, self._send)
        except Exception as problem:
            if self._deadline.expired() or isinstance(problem, ClientDisconnect):
                return
            if self._has_started:
                raise
            await error_response(problem, scope["path"])(scope, self._receive, self._send)
        finally:
            self._has_ended = True
            self._is_over.set()
            if self._watcher:
                self._watcher.cancel()

    async def end(self) -> None:
        self._cancel()
        await self._is_over.wait()

    def _cancel(self) -> None:
        if not self._has_ended:
            with suppress(RuntimeError):  # it is being cancelled, or has failed
                self._deadline.reschedule(0)

    async def _receive(self) -> Message:
        if self._watcher:
            await asyncio.Future()  # only a disconnect can follow the body, and that cancels
        message = await self._next_message()
        if message["type"] == "http.request" and not message.get("more_body"):
            self._watcher = asyncio.create_task(self._cancel_on_disconnect())
        return message

    async def _cancel_on_disconnect(self) -> None:
        while (await self._next_message())["type"] != "http.disconnect":
            pass
        self._cancel()

    async def _send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._has_started, headers = True, list(message["headers"])
            self._is_stream = b"text/event-stream" in dict(headers).get(b"content-type", b"")
            if self._warnings:
                message["headers"] = [*headers, (b"sidecar-warnings", self._take_warnings())]
        else:
            self._has_ended = not message.get("more_body")
            if self._warnings and self._is_stream:  # a comment, which other clients pass over
                message["body"] = b": warnings %b\n\n%b" % (self._take_warnings(), message["body"])
        await self._send_message(message)

    def _take_warnings(self) -> bytes:
        """As a JSON list in ASCII, on one line."""
        taken = [each[:_MAX_WARNING_LENGTH] for each in dict.fromkeys(self._warnings)]
        self._warnings.clear()
        for each in taken:
            logging.getLogger("sidecar").warning("%s", each)
        return json.dumps(taken[:_MAX_WARNINGS]).replace("\x7f", " ").encode()
