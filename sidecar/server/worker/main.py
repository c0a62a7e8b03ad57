"""The worker process: a backend, driven by messages."""

import gc
import json
import logging
import os
import shutil
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import msgspec
import torch

from sidecar.config import EngineConfig
from sidecar.core.backend import Backend
from sidecar.distributed.children import exit_with
from sidecar.errors import ErrorInfo, SidecarError
from sidecar.notices import collecting_warnings
from sidecar.protocol.control import GetServerInfo
from sidecar.protocol.generate import EngineRequest
from sidecar.protocol.outputs import EngineOutput
from sidecar.protocol.wire import (
    STARTED,
    BackendCall,
    Cancel,
    Invoke,
    Outcome,
    Report,
    Submit,
    ToWorker,
)
from sidecar.server.worker.sockets import Channel
from sidecar.tensor_parallel.leader import start_backend
from sidecar.weights.checkpoint.model_files import ModelFiles
from sidecar.weights.named_tensors import unchanged_on_error
from sidecar.weights.transfer import cuda_ipc
from sidecar.weights.transfer.payload import Payload


@dataclass(frozen=True)
class _Sink:
    """Sends a call's outputs. Two for one call are equal, so the worker needs no table of them."""

    channel: Channel
    call: int

    def __call__(self, report: EngineOutput | Exception) -> None:
        self.channel.send(Report.of(self.call, report))


class Worker:
    """Hands a server's messages to a backend, and sends its answers back."""

    def __init__(self, backend: Backend, channel: Channel) -> None:
        self.backend, self._channel, self._device = backend, channel, backend.resolved.device
        self._compiler = ThreadPoolExecutor(1, "sidecar-grammars")
        self._awaited: dict[int, Future[None]] = {}  # for each invocation, its caller's leaving

    def serve(self) -> None:
        for message in self._channel.messages(ToWorker):
            match message:
                case Submit():
                    requests = message.unpack()
                    if any(each.params.grammar for each in requests):  # so that no other call waits
                        self._compiler.submit(self._submit, message.id, requests)
                    else:
                        self._submit(message.id, requests)
                case Invoke():  # a thread each, as an update may wait for a pause that comes later
                    self._awaited[message.id] = Future()
                    arguments = (message, self._awaited[message.id])
                    threading.Thread(target=self._invoke, args=arguments, daemon=True).start()
                case Cancel() if left := self._awaited.pop(message.id, None):
                    left.set_result(None)
                case Cancel():
                    self.backend.cancel(_Sink(self._channel, message.id))

    def _submit(self, call: int, requests: list[EngineRequest]) -> None:
        def answer(problem: BaseException | None) -> None:
            self._channel.send(Outcome(call, error=_describe(problem) if problem else None))

        try:
            taken = self.backend.submit(requests, _Sink(self._channel, call))
        except Exception as problem:
            answer(problem)
        else:
            taken.add_done_callback(lambda _: answer(taken.exception()))

    def _invoke(self, message: Invoke, left: Future[None]) -> None:
        self.backend.core.serve_until(left)
        outcome, is_cuda = Outcome(message.id), self._device.type == "cuda"
        with _recording(outcome):
            if is_cuda:
                torch.cuda.set_device(self._device)
            outcome.result = self.backend.call(self._with_tensors(message))
        if is_cuda and outcome.error and message.tensors:
            gc.collect()  # a traceback may hold the sender's memory
        self._awaited.pop(message.id, None)
        _answer(self._channel, outcome)

    def _with_tensors(self, message: Invoke) -> BackendCall:
        if message.tensors is None:
            return message.call
        with unchanged_on_error():
            tensors = msgspec.convert(message.tensors, Payload).open(self._device)
        return msgspec.structs.replace(message.call, named_tensors=tensors)


def start_worker(config: EngineConfig, channel: Channel) -> Worker | None:
    """It tells the server its resolved arguments, or why it cannot start."""
    outcome, worker = Outcome(STARTED), None
    with _recording(outcome):
        backend = start_backend(config, ModelFiles(config))
        device = backend.resolved.device
        uuid = cuda_ipc.gpu_uuid(device) if device.type == "cuda" else None
        outcome.result = backend.call(GetServerInfo()) | {"gpu_uuid": uuid}
        worker = Worker(backend, channel)
    _answer(channel, outcome)
    return worker


def _answer(channel: Channel, outcome: Outcome) -> None:
    """A result that cannot be encoded must not leave its caller waiting."""
    try:
        channel.send(outcome)
    except (OverflowError, TypeError, UnicodeError) as problem:
        channel.send(Outcome(outcome.id, error=_describe(problem)))


@contextmanager
def _recording(outcome: Outcome) -> Iterator[None]:
    try:
        with collecting_warnings(outcome.warnings):
            yield
    except Exception as problem:
        outcome.error = _describe(problem)


def _describe(problem: BaseException) -> ErrorInfo:
    if not isinstance(problem, SidecarError):
        logging.getLogger("sidecar").error("the worker could not serve a call", exc_info=problem)
    return ErrorInfo.of(problem)


def main() -> None:
    orders = json.load(sys.stdin)
    # A service manager signals all of a service's processes. The server drains, and then ends us.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    exit_with(orders["parent"], partial(shutil.rmtree, orders["folder"], ignore_errors=True))
    channel = Channel(orders["folder"], is_worker=True)
    try:
        worker = start_worker(msgspec.convert(orders["config"], EngineConfig), channel)
        gc.freeze()  # or each full collection walks all of torch's objects, while the GPU waits
        if worker:
            worker.serve()
        else:
            signal.pause()  # until the server has read why, and ends us
    except BaseException:
        traceback.print_exc()
    os._exit(1)  # other threads would keep a deaf worker alive


if __name__ == "__main__":
    main()
