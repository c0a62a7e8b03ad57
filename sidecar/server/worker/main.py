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
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec
import torch

from sidecar.config import EngineConfig
from sidecar.core.backend import Backend
from sidecar.distributed.children import exit_with
from sidecar.errors import SidecarError, describe_error
from sidecar.notices import collecting_warnings
from sidecar.protocol.generate import EngineOutput
from sidecar.protocol.wire import STARTED, Cancel, Invoke, Outcome, Report, Submit, ToWorker
from sidecar.server.worker.sockets import Channel
from sidecar.weights.checkpoint.model_files import ModelFiles
from sidecar.weights.named_tensors import unchanged_on_error
from sidecar.weights.transfer import cuda_ipc
from sidecar.weights.transfer.payload import Payload

_OPEN_HANDLES = ("update", "update_draft", "differing", "adapter_from_payload")


@dataclass(frozen=True)
class _Sink:
    """Two for the same call are equal, so the worker keeps no table of calls."""

    channel: Channel
    call: int

    def __call__(self, report: EngineOutput | Exception) -> None:
        self.channel.send(Report.of(self.call, report))


class Worker:
    def __init__(self, backend: Backend, channel: Channel) -> None:
        self.backend, self._channel, self._device = backend, channel, backend.resolved.device
        self._compiler = ThreadPoolExecutor(1, "sidecar-grammars")
        self._awaited: dict[int, Future[None]] = {}  # for each invocation, its caller's leaving

    def serve(self) -> None:
        for message in self._channel.messages(ToWorker):
            match message:
                case Submit() if any(params.grammar for params in message.params):
                    self._compiler.submit(self._submit, message)  # so that no other call waits
                case Submit():
                    self._submit(message)
                case Invoke():  # a thread each, as an update may wait for a pause that comes later
                    self._awaited[message.id] = Future()
                    arguments = (message, self._awaited[message.id])
                    threading.Thread(target=self._invoke, args=arguments, daemon=True).start()
                case Cancel() if left := self._awaited.pop(message.id, None):
                    left.set_result(None)
                case Cancel():
                    self.backend.cancel(_Sink(self._channel, message.id))

    def _submit(self, message: Submit) -> None:
        def answer(taken: Future[Any]) -> None:
            problem = taken.exception()
            self._channel.send(Outcome(message.id, error=_describe(problem) if problem else None))

        try:
            taken = self.backend.submit(message.unpack(), _Sink(self._channel, message.id))
        except Exception as problem:
            self._channel.send(Outcome(message.id, error=_describe(problem)))
        else:
            taken.add_done_callback(answer)

    def _invoke(self, message: Invoke, left: Future[None]) -> None:
        self.backend.core.serve_until(left)
        outcome, is_cuda = Outcome(message.id), self._device.type == "cuda"
        with _recording(outcome):
            if is_cuda:
                torch.cuda.set_device(self._device)
            outcome.result = self._method(message.method)(*message.arguments)
        if is_cuda and outcome.error and message.method in _OPEN_HANDLES:
            gc.collect()  # a traceback may hold the sender's memory
        self._awaited.pop(message.id, None)
        _answer(self._channel, outcome)

    def _method(self, name: str) -> Callable[..., Any]:
        updater, adapters = self.backend.updater, self.backend.adapters
        special: dict[str, Callable[..., Any]] = {
            "update": self._update,
            "update_draft": lambda payload: updater.draft_head(self._open(payload)),
            "differing": lambda payload: updater.differing(self._open(payload)),
            "update_from_peer": updater.from_peer,
            "join_group": updater.join_group,
            "leave_group": updater.leave_group,
            "first_rows": updater.first_rows,
            "adapter_from_disk": adapters.from_disk,
            "adapter_from_payload": self._load_adapter,
            "unload_adapter": adapters.unload,
            "loaded_adapters": adapters.loaded,
        }
        return special.get(name) or getattr(self.backend, name)

    def _update(self, payload: Any, *options: Any) -> str:
        with unchanged_on_error():
            tensors = self._open(payload)
        return self.backend.updater.from_tensors(tensors, *options)

    def _load_adapter(self, name: Any, payload: Any, *options: Any) -> dict[str, str]:
        with unchanged_on_error():
            tensors = self._open(payload)
        return self.backend.adapters.from_tensors(name, tensors, *options)

    def _open(self, payload: Any) -> Any:
        return msgspec.convert(payload, Payload).open(self._device)


def start_worker(config: EngineConfig, channel: Channel) -> Worker | None:
    """It tells the server its settled arguments, or why it cannot start."""
    outcome, worker = Outcome(STARTED), None
    with _recording(outcome):
        backend = Backend(config, ModelFiles(config))
        device = backend.resolved.device
        uuid = cuda_ipc.gpu_uuid(device) if device.type == "cuda" else None
        outcome.result, worker = backend.info() | {"gpu_uuid": uuid}, Worker(backend, channel)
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


def _describe(problem: BaseException) -> tuple[str, str]:
    if isinstance(problem, SidecarError):
        return describe_error(problem)
    logging.getLogger("sidecar").error("the worker could not serve a call", exc_info=problem)
    return type(problem).__name__, "".join(traceback.format_exception_only(problem)).strip()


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
