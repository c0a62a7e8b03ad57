"""How a server stops: each open request ends with its reply, or as aborted with what it has."""

import asyncio
import socket
from contextlib import suppress
from typing import Any

import uvicorn

from sidecar.errors import SidecarError
from sidecar.protocol.control import AbortRequest, GetState
from sidecar.server.app import make_app
from sidecar.server.service import Service

_POLL_S = 0.1
_ABORT_S = 30  # for the step or the update that the worker is in
_STALLED_POLLS = 100  # counted and not timed, as shaping the last replies may hold up the loop


class DrainingServer(uvicorn.Server):
    """uvicorn's server, whose own time limit on stopping would cut replies off."""

    def __init__(self, service: Service, **settings: Any) -> None:
        self.app = make_app(service)
        self._service, self._batches = service, self.app.state.openai.batches
        settings |= {"ws": "none", "lifespan": "off"}  # so that middleware sees only HTTP
        super().__init__(uvicorn.Config(self.app, log_config=None, **settings))

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        ending = asyncio.create_task(self._end_what_cannot_finish())
        await super().shutdown(sockets)
        while self._batches.are_running and not self.force_exit:
            await asyncio.sleep(_POLL_S)
        ending.cancel()

    async def _end_what_cannot_finish(self) -> None:
        await self._let_requests_finish()
        self._service.has_stopped = True
        self._batches.stop()
        unsent, num_stalled = None, 0
        while num_stalled < _STALLED_POLLS:
            await self._abort_all()  # again and again, as a grammar may still be compiling
            before, unsent = unsent, [each.get_write_buffer_size() for each in self._transports()]
            num_stalled = num_stalled + 1 if unsent == before else 0
            await asyncio.sleep(_POLL_S)
        for each in self._transports():
            each.abort()

    async def _let_requests_finish(self) -> None:
        """Nobody can end a pause or an open update any more."""
        with suppress(SidecarError, TimeoutError):
            async with asyncio.timeout(self._service.options.drain_timeout):
                while True:
                    state = await self._service.worker.call(GetState())
                    if state["is_paused"] or state["is_update_open"]:
                        return
                    await asyncio.sleep(_POLL_S)

    async def _abort_all(self) -> None:
        worker = self._service.worker
        try:
            with suppress(SidecarError):
                await asyncio.wait_for(worker.call(AbortRequest(abort_all=True)), _ABORT_S)
        except TimeoutError:
            worker.kill()  # so that its requests end with an error

    def _transports(self) -> list[asyncio.Transport]:
        return [each.transport for each in self.server_state.connections]
