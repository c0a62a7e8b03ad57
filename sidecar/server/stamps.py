"""Records which of a router's updates the weights and each adapter stem from.

A version cannot tell that: its sender picks it, and a restarted server counts from the start. The
record is kept here, so that several routers can share a server.
"""

import json
from contextlib import suppress
from urllib.parse import unquote

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sidecar.errors import WeightsIncomplete
from sidecar.server.service import Service


class Stamping:
    """Middleware that notes each update's `Sidecar-Stamp`: a number, and maybe an adapter's name.

    After a change without that header, or one that broke off, the stamp is None.
    """

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._stamps, self._arriving = app, service.stamps, service.arriving_stamps

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"] if scope.get("method") == "POST" else ""
        is_for_weights = path.startswith("/update_weights")
        if not (is_for_weights or "load_lora_adapter" in path):
            return await self._app(scope, receive, send)
        number, _, name = Headers(scope=scope).get("sidecar-stamp", "").partition(" ")
        stamp = None
        with suppress(ValueError):
            stamp = int(number[:18])
        keys = (
            [""] if is_for_weights else [unquote(name)] if name else [*filter(None, self._stamps)]
        )
        before = {key: self._stamps[key] for key in keys if key in self._stamps}
        has_arrived, has_answered, status = False, False, 0

        async def receiving() -> Message:
            nonlocal has_arrived
            message = await receive()
            if message["type"] == "http.request" and not message.get("more_body"):
                has_arrived = True
                if stamp is None:  # now, as replies from the new weights may overtake its answer
                    self._stamps.update(dict.fromkeys(before))
            return message

        async def sending(message: Message) -> None:
            nonlocal has_answered, status
            status = message.get("status", status)
            if "body" in message and not _broke_off(status, message["body"]):
                has_answered = True
                end_arrival()
                if status != 200:
                    self._stamps.update(before if stamp is None else {})
                elif name and path.startswith("/unload"):
                    self._stamps.pop(keys[0], None)
                else:
                    self._stamps.update(dict.fromkeys(keys, stamp))
            await send(message)

        def end_arrival() -> None:
            for key in keys:
                if self._arriving.get(key) == stamp:
                    self._arriving.pop(key, None)

        self._arriving.update({} if stamp is None else dict.fromkeys(keys, stamp))
        try:
            await self._app(scope, receiving, sending)
        finally:
            end_arrival()
            if has_arrived and not has_answered:
                self._stamps.update(dict.fromkeys(before))


def _broke_off(status: int, body: bytes) -> bool:
    """Whether an update with this answer may have written only a part."""
    if 400 <= status < 500:
        return json.loads(body)["error"].get("case") == WeightsIncomplete.__name__
    return status >= 500
