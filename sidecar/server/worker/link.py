"""A server's way to the backend in its worker process."""

import asyncio
import itertools
import os
import threading
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec

from sidecar.config import EngineConfig
from sidecar.distributed.children import describe_end, start_module
from sidecar.errors import ErrorInfo, RequestError, StepFault, Unavailable
from sidecar.protocol.control import Shutdown
from sidecar.protocol.generate import EngineRequest
from sidecar.protocol.outputs import Sink
from sidecar.protocol.wire import (
    STARTED,
    BackendCall,
    Cancel,
    FromWorker,
    Invoke,
    Outcome,
    Report,
    Submit,
)
from sidecar.server.worker.sockets import Channel
from sidecar.weights.transfer.payload import Payload

_CLOSE_S = 5
_TOO_LARGE = "a field holds an integer of more than 64 bits"


@dataclass
class _OpenCall:
    """A call whose requests have not all finished."""

    id: int
    sink: Sink
    num_unfinished: int
    taken: Future[Outcome]


class WorkerLink:
    """Starts the worker, and sends it calls. If it dies, waiting and later calls fail at once."""

    def __init__(self, config: EngineConfig, folder: str) -> None:
        self.num_unfinished = 0  # samples
        self.death: str | None = None
        self.fault: str | None = None  # of a step, until a later one has worked
        self._lock = threading.RLock()  # reentrant, as a collected stream cancels from anywhere
        self._ids = itertools.count(STARTED + 1)
        self._started: Future[Outcome] = Future()
        self._outcomes = {STARTED: self._started}
        self._calls: dict[int, _OpenCall] = {}
        self._calls_by_sink: dict[Sink, _OpenCall] = {}
        self._has_other_ranks = config.tp_size > 1
        self._channel = Channel(folder, is_worker=False)
        orders = {"config": msgspec.to_builtins(config), "folder": folder, "parent": os.getpid()}
        self._process = start_module("sidecar.server.worker.main", orders)
        self.pid = self._process.pid
        for watch in (self._receive, self._await_death):
            threading.Thread(target=watch, name="sidecar-link", daemon=True).start()

    def wait_until_ready(self) -> dict[str, Any]:
        """The backend's resolved arguments."""
        return self._started.result().read()

    def submit(self, requests: list[EngineRequest], sink: Sink) -> Future[Outcome]:
        try:
            message = Submit.pack(next(self._ids), requests)
        except OverflowError:
            raise RequestError(_TOO_LARGE) from None
        with self._lock:
            call = _OpenCall(message.id, sink, len(requests), self._send(message))
            self._calls[call.id] = self._calls_by_sink[sink] = call
            self.num_unfinished += len(requests)
        return call.taken

    def cancel(self, sink: Sink) -> None:
        with self._lock:
            if call := self._calls_by_sink.get(sink):
                self._count_finished(call, call.num_unfinished)
        if call:
            is_taken = call.taken.done()
            self._channel.send(Cancel(call.id))
            if not is_taken:  # while its grammar compiles, the core has no requests to end
                call.taken.add_done_callback(lambda _: self._channel.send(Cancel(call.id)))

    async def call(self, call: BackendCall, tensors: Payload | None = None) -> Any:
        message = Invoke(next(self._ids), call, tensors)
        try:
            return (await asyncio.wrap_future(self._send(message))).read()
        except asyncio.CancelledError:
            self._channel.send(Cancel(message.id))
            raise

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        if self._has_other_ranks and self._started.done():  # or they would report it as lost
            with suppress(Unavailable, TimeoutError):
                self._send(Invoke(next(self._ids), Shutdown())).result(_CLOSE_S)
        self._process.kill()
        self._process.wait()
        self._channel.close()

    def _send(self, message: Submit | Invoke) -> Future[Outcome]:
        outcome: Future[Outcome] = Future()
        outcome.set_running_or_notify_cancel()
        with self._lock:
            if self.death:
                raise Unavailable(self.death)
            try:
                self._channel.send(message)
            except OverflowError:
                raise RequestError(_TOO_LARGE) from None
            self._outcomes[message.id] = outcome
        return outcome

    def _receive(self) -> None:
        try:
            for message in self._channel.messages(FromWorker):
                with self._lock:
                    if isinstance(message, Report):
                        self._deliver(message)
                    elif message.id in self._outcomes:
                        self._answer(message)
        finally:
            self._process.kill()  # were this thread to fail, calls would wait for ever

    def _answer(self, outcome: Outcome) -> None:
        """Refused requests raise from their future. Other callers `read` it, for its warnings."""
        future = self._outcomes.pop(outcome.id)
        if outcome.error and outcome.id in self._calls:
            future.set_exception(outcome.error.error())
        else:
            future.set_result(outcome)

    def _deliver(self, report: Report) -> None:
        content = report.read()
        if report.output or isinstance(content, StepFault):
            self.fault = None if report.output else str(content)
        if call := self._calls.get(report.id):
            if report.output and report.output.finish_reason:
                self._count_finished(call, 1)
            call.sink(content)

    def _count_finished(self, call: _OpenCall, count: int) -> None:
        call.num_unfinished -= count
        self.num_unfinished -= count
        if not call.num_unfinished:
            del self._calls[call.id], self._calls_by_sink[call.sink]

    def _await_death(self) -> None:
        how = describe_end(self._process.wait())
        with self._lock:
            self.death = f"the engine's worker process ended {how}; start the server again"
            for call_id in list(self._outcomes):
                self._answer(Outcome(call_id, error=ErrorInfo.of(Unavailable(self.death))))
            for call in list(self._calls.values()):
                call.sink(Unavailable(self.death))
