"""The channel of an engine in the caller's process."""

from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractContextManager
from typing import Any

from sidecar.frontend.frontend import Frontend
from sidecar.frontend.pending_call import PendingCall
from sidecar.protocol.call import Call, Result
from sidecar.protocol.channel import LocalBackend
from sidecar.protocol.control import SessionCall, Shutdown
from sidecar.protocol.generate import Generate, SequenceCall
from sidecar.protocol.replies import Reply


class LocalChannel:
    """Gives calls with sequences or sessions to the frontend, and all others to the backend."""

    def __init__(self, frontend: Frontend, backend: LocalBackend) -> None:
        self._frontend, self.backend = frontend, backend

    def call(self, call: Call[Result]) -> Result:
        if isinstance(call, SequenceCall):
            return self._prepare(call).gather()
        if isinstance(call, SessionCall):
            return self._frontend.sessions.call(call)
        with self._frontend.pauses.tracking(call, self.backend.call):
            return self.backend.call(call)

    async def async_call(self, call: Call[Result]) -> Result:
        return await self._prepare(call).async_gather()

    def stream(self, call: Generate) -> Iterator[Reply]:
        return self._prepare(call).stream()

    async def async_stream(self, call: Generate) -> AsyncIterator[Reply]:
        return await self._prepare(call).async_stream()

    def checking(self) -> AbstractContextManager[None]:
        return self.backend.checking()

    def tokenizer(self) -> Any:
        return self._frontend.require_tokenizer().for_callers

    def close(self) -> None:
        self.backend.call(Shutdown())

    def _prepare(self, call: Any) -> PendingCall:
        with self.checking():
            return self._frontend.prepare(call)
