"""A `Backend` on each rank. Rank 0 has the real one, and each other has a follower's thread."""

import os
import threading
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from sidecar.config import EngineConfig
from sidecar.core.backend import Backend
from sidecar.distributed.links import SHUT_DOWN
from sidecar.errors import ConfigError, EngineStateError
from sidecar.protocol.call import Call
from sidecar.protocol.control import GetServerInfo, Shutdown
from sidecar.protocol.weights import ModelCall, UpdateWeightsFromTensor
from sidecar.runner.resolve import choose_device
from sidecar.tensor_parallel.follower import Follower
from sidecar.tensor_parallel.leader import start_backend
from sidecar.tensor_parallel.lockstep.calls import CollectiveCalls
from sidecar.tensor_parallel.lockstep.joining import join
from sidecar.tensor_parallel.lockstep.requests import CollectiveRequests
from sidecar.tensor_parallel.lockstep.updates import RankUpdater
from sidecar.weights.checkpoint.model_files import ModelFiles

_QUESTIONS, _INFO, _FAREWELLS = "questions", "info", "farewells"  # lanes
_FAREWELL_S = 5
_STOP_S = 20


class LockstepBackend:
    """The backend of an engine on a caller's process group, where each rank makes every call."""

    def __init__(self, config: EngineConfig, files: ModelFiles, process_group: Any) -> None:
        device = choose_device(config)
        self._links = links = join(process_group, config, device)
        self._pid = os.getpid()
        self._thread: threading.Thread | None = None
        self._backend: Backend | None = None
        self._asking, self._leaving = threading.Lock(), set[int]()
        store: Any
        try:
            with links.in_step(is_timed=False):
                if links.rank:
                    follower = self._follow(str(device))
                    self.resolved, store = follower.resolved, follower.weights
                    if follower.spec_sources != files.spec_sources:
                        raise ConfigError(f"rank {links.rank} has another model than rank 0")
                else:
                    self._backend = backend = start_backend(config, files, links)
                    self.resolved = backend.resolved
                    store = backend.core.call(lambda core: core.weights)
                    links.handlers |= {_QUESTIONS: self._answer, _FAREWELLS: self._let_leave}
                self._calls = calls = CollectiveCalls(links, self._backend)
                requests = CollectiveRequests(calls, config.gather_prompts)
                self.submit, self.cancel = requests.submit, requests.cancel
                self.checking = calls.checking
                self._updater = RankUpdater(calls, store, self.resolved)
                with calls.rendezvous("start"):
                    pass
        except BaseException:
            self.close()
            raise

    def call(self, call: Call[Any]) -> Any:
        match call:
            case GetServerInfo() if self._backend:  # any rank may ask on its own
                return self._backend.call(call)
            case GetServerInfo():
                with self._asking:
                    self._links.send(_QUESTIONS, self._links.rank)
                    return self._links.receive(_INFO) | {"device": str(self.resolved.device)}
            case Shutdown():
                return self.close()
            case UpdateWeightsFromTensor() | ModelCall():
                return self._updater.call(call)
        return self._calls.relay(call)

    def stop(self) -> None:
        if self._backend:
            return self._backend.stop()
        self._links.fail(SHUT_DOWN)
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join(_STOP_S)

    def close(self) -> None:
        """It waits a little for the other ranks, which may have a last question."""
        if self._pid == os.getpid():
            with suppress(EngineStateError):
                rank = self._links.rank
                self._links.send(_FAREWELLS, rank) if rank else self._let_leave(rank)
            self._links.has_failed.wait(_FAREWELL_S)
        self.stop()
        if self._backend:
            self._backend.close()

    def _let_leave(self, rank: int) -> None:
        self._leaving.add(rank)
        if len(self._leaving) == self._links.size:
            self._links.fail(SHUT_DOWN)

    def _answer(self, rank: int) -> None:
        """On a thread of its own, since the core may be waiting for that rank's next message."""

        def answer() -> None:
            with suppress(EngineStateError):
                self._links.send(_INFO, self.call(GetServerInfo()), rank)

        threading.Thread(target=answer, name="sidecar-info", daemon=True).start()

    def _follow(self, device: str) -> Follower:
        started: Future[Follower] = Future()

        def run() -> None:
            try:
                started.set_result(follower := Follower(self._links, device))
            except BaseException as problem:
                return started.set_exception(problem)
            follower.serve()

        self._thread = threading.Thread(target=run, name="sidecar-follower", daemon=True)
        self._thread.start()
        return started.result()
