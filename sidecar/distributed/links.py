"""Ordered messages between rank 0 and the other ranks. If one fails, all learn why, and stop."""

import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from queue import Empty, SimpleQueue
from typing import Any

import msgspec

from sidecar.distributed.transport import HEARTBEAT, RankSocket
from sidecar.errors import EngineStateError, RankLost, StepFault

SHUT_DOWN = "the engine was shut down"

_FAILURE = "failure"  # a lane
_TICK_S = 0.25
_LAST_WORDS_S = 1


class Links:
    """One rank's messaging. Rank 0's peers are the others, and each other's is rank 0.

    A message travels in a lane, which is a named queue, so that threads do not take each other's.
    """

    def __init__(
        self,
        socket: RankSocket,
        timeout: float,
        how_it_ended: Callable[[int], str | None] = lambda rank: None,
    ) -> None:
        self.rank, self.size, self.timeout = socket.rank, socket.size, timeout
        self.host = socket.host  # rank 0's address, as all ranks can reach it
        self.failure: str | None = None
        # Each takes a lane's messages on the receiving thread, so it must not wait.
        self.handlers: dict[str, Callable[[Any], None]] = {}
        self._socket, self._how_it_ended, self._pid = socket, how_it_ended, os.getpid()
        self._inboxes: dict[tuple[str, int], SimpleQueue] = defaultdict(SimpleQueue)
        self._deadlines: dict[object, float] = {}
        self._listeners: list[Callable[[], Any]] = []
        self.has_failed, self._lock = threading.Event(), threading.RLock()
        threading.Thread(target=self._run, name="sidecar-ranks", daemon=True).start()

    def send(self, lane: str, value: Any, to: int | None = None) -> None:
        """To all peers, or to one."""
        self._require_own_process()
        self.require_alive()
        peers = self._socket.peers if to is None else [to]
        self._socket.send(msgspec.msgpack.encode([lane, value]), peers)

    def receive(self, lane: str, peer: int = 0, is_due: bool = True) -> Any:
        """The lane's next message. One that is not due may take as long as the peer lives."""
        self._require_own_process()
        with self._lock:
            inbox = self._inboxes[lane, peer]
            if self.failure:
                inbox.put(None)
        try:
            message = inbox.get(timeout=self.timeout if is_due else None)
        except Empty:
            self.fail(f"rank {self.rank} waited {self.timeout:g} s (dist_timeout) for rank {peer}")
            message = None
        except BaseException:
            self.fail(f"rank {self.rank} was interrupted")  # the lane is now out of step
            raise
        if message is None:
            raise self.error()
        return message[0]

    def collect(self, lane: str, value: Any) -> list[Any]:
        """Rank 0 gets each rank's value."""
        if self.rank:
            self.send(lane, value)
            return []
        return [value, *(self.receive(lane, peer) for peer in self._socket.peers)]

    def exchange(self, lane: str, value: Any, is_due: bool = True) -> list[Any]:
        """All get each rank's value. Without `is_due`, rank 0 may take as long as it lives."""
        values = self.collect(lane, value)
        if self.rank:
            return self.receive(lane, is_due=is_due)
        self.send(lane, values)
        return values

    @contextmanager
    def in_step(self, is_timed: bool = True) -> Iterator[None]:
        """For work that all ranks do together. A fault in it, or a stall, ends them all."""
        self.require_alive()
        if is_timed:
            self._deadlines[mark := object()] = time.monotonic() + self.timeout
        try:
            yield
        except BaseException as problem:
            if isinstance(problem, RuntimeError):  # it may be the echo of another rank's end
                self.has_failed.wait(_LAST_WORDS_S)
            if self.failure:
                raise self.error() from problem
            self.fail(f"rank {self.rank} failed: {type(problem).__name__}: {problem}")
            raise
        finally:
            if is_timed:
                del self._deadlines[mark]
        self.require_alive()  # an aborted collective returns, and leaves garbage

    def require_alive(self) -> None:
        if self.failure:
            raise self.error()

    def when_failed(self, listener: Callable[[], Any]) -> None:
        with self._lock:
            self._listeners.append(listener)
            if self.failure:
                listener()

    def fail(self, cause: str) -> None:
        """End the links for all ranks. The first cause stands."""
        if os.getpid() != self._pid:
            return  # a forked child must not end what its parent is using
        with self._lock:
            if self.failure:
                return
            self.failure = cause.encode(errors="replace").decode()
            listeners, inboxes = self._listeners[:], [*self._inboxes.values()]
        self._hang_up()  # outside our lock, which the holder of the socket's may want
        for inbox in inboxes:
            inbox.put(None)
        self.has_failed.set()
        for listener in listeners:
            listener()

    def error(self) -> StepFault:
        if self.failure == SHUT_DOWN:
            return StepFault(SHUT_DOWN)
        return RankLost(f"{self.failure}; start the engine again")

    def _hang_up(self) -> None:
        self._socket.hang_up(msgspec.msgpack.encode([_FAILURE, self.failure]))

    def _require_own_process(self) -> None:
        if os.getpid() != self._pid:
            raise EngineStateError("this engine belongs to the parent of this forked process")

    def _run(self) -> None:
        last_heard = dict.fromkeys(self._socket.peers, last_tick := time.monotonic())
        try:
            while not self.failure:
                received, now = self._socket.receive(_TICK_S), time.monotonic()
                for peer, data in received:
                    last_heard[peer] = now
                    if data != HEARTBEAT and not self.failure:
                        self._deliver(peer, data)
                if now - last_tick >= _TICK_S:
                    last_tick = now
                    self._tick(now, last_heard)
        except Exception as problem:
            self.fail(f"rank {self.rank} failed: {type(problem).__name__}: {problem}")
        self._hang_up()  # `fail` could not, if a finalizer on this thread was waiting for it

    def _deliver(self, peer: int, data: bytes | None) -> None:
        if data is None:
            how = self._how_it_ended(peer) or "its connection closed"
            return self.fail(f"rank {peer} was lost: {how}")
        lane, value = msgspec.msgpack.decode(data)
        if lane == _FAILURE:
            self.fail(value)
        elif lane in self.handlers:
            self.handlers[lane](value)
        else:
            with self._lock:
                self._inboxes[lane, peer].put([value])

    def _tick(self, now: float, last_heard: dict[int, float]) -> None:
        self._socket.send(HEARTBEAT, self._socket.peers)
        if min(self._deadlines.copy().values(), default=now) < now:
            self.fail(f"rank {self.rank} waited {self.timeout:g} s (dist_timeout) in a step")
        for peer, heard in last_heard.items():
            if now - heard > self.timeout:
                self.fail(f"rank {peer} was silent for {self.timeout:g} s (dist_timeout)")
