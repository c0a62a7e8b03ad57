"""Messages between rank 0 and each other rank. If one rank fails, all learn why, and stop."""

import os
import socket
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue
from typing import Any

import msgspec

from sidecar.distributed.sockets import Wire
from sidecar.errors import RankLost, StepFault

SHUT_DOWN = "the engine was shut down"

_PULSE, _FAILURE = "pulse", "failure"
_TICK_S = 0.25
_LAST_WORDS_S = 1


class Links:
    """Each lane keeps its order. Rank 0's peers are the others, and each other's is rank 0."""

    def __init__(
        self,
        rank: int,
        size: int,
        wires: list[Wire],
        timeout: float,
        how_it_ended: Callable[[int], str | None] = lambda rank: None,
    ) -> None:
        self.rank, self.size, self.timeout = rank, size, timeout
        # The last rank is the farthest. A near one may have come over loopback.
        self.host = wires[-1].socket.getsockname()[0] if wires else "127.0.0.1"
        self.failure: str | None = None
        self.handlers: dict[str, Callable[[Any], None]] = {}  # they take a lane's messages at once
        self._wires = dict(zip([0] if rank else range(1, size), wires, strict=True))
        self._how_it_ended, self._pid = how_it_ended, os.getpid()
        self._inboxes: dict[tuple[str, int], SimpleQueue] = defaultdict(SimpleQueue)
        self._deadlines: dict[object, float] = {}
        self._listeners: list[Callable[[], Any]] = []
        self.has_failed = threading.Event()
        self._lock, self._sending = threading.RLock(), threading.RLock()
        for peer, wire in self._wires.items():
            wire.socket.settimeout(timeout)
            threading.Thread(
                target=self._read, args=[peer], name="sidecar-rank", daemon=True
            ).start()
        threading.Thread(target=self._watch, name="sidecar-ranks", daemon=True).start()

    def send(self, lane: str, value: Any, to: int | None = None) -> None:
        """To all peers, or to one."""
        data = msgspec.msgpack.encode([lane, value])
        with self._sending:
            self.require_alive()
            for peer in self._wires if to is None else [to]:
                # The reader meets the same fault, and may first hear its cause.
                with suppress(ConnectionError):
                    try:
                        self._wires[peer].send_bytes(data)
                    except TimeoutError:
                        self.fail(f"rank {peer} took no message for {self.timeout:g} s")

    def receive(self, lane: str, peer: int = 0, is_due: bool = True) -> Any:
        """What is not due may take as long as the peer lives."""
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
            raise self._error()
        return message[0]

    def collect(self, lane: str, value: Any) -> list[Any]:
        """Rank 0 gets each rank's value."""
        if self.rank:
            self.send(lane, value)
            return []
        return [value, *(self.receive(lane, peer) for peer in self._wires)]

    def exchange(self, lane: str, value: Any, is_due: bool = True) -> list[Any]:
        """All get each rank's value. `is_due` is whether rank 0's is."""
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
                raise self._error() from problem
            self.fail(f"rank {self.rank} failed: {type(problem).__name__}: {problem}")
            raise
        finally:
            if is_timed:
                del self._deadlines[mark]
        self.require_alive()  # an aborted collective returns, and leaves garbage

    def require_alive(self) -> None:
        if self.failure:
            raise self._error()

    def when_failed(self, listener: Callable[[], Any]) -> None:
        with self._lock:
            self._listeners.append(listener)
            if self.failure:
                listener()

    def fail(self, cause: str) -> None:
        if os.getpid() != self._pid:
            return  # a forked child must not end what its parent is using
        # A message that has reached some peers should reach all.
        is_quiet = self._sending.acquire(timeout=_LAST_WORDS_S)
        try:
            with self._lock:
                if self.failure:
                    return
                self.failure = cause.encode(errors="replace").decode()
                for wire in self._wires.values():
                    with suppress(OSError):
                        if is_quiet:
                            wire.socket.settimeout(_LAST_WORDS_S)
                            wire.send_bytes(msgspec.msgpack.encode([_FAILURE, self.failure]))
                    with suppress(OSError):
                        wire.socket.shutdown(socket.SHUT_RDWR)
                for inbox in self._inboxes.values():
                    inbox.put(None)
                listeners = self._listeners[:]
        finally:
            if is_quiet:
                self._sending.release()
        self.has_failed.set()
        for listener in listeners:
            listener()

    def _error(self) -> StepFault:
        if self.failure == SHUT_DOWN:
            return StepFault(SHUT_DOWN)
        return RankLost(f"{self.failure}; start the engine again")

    def _read(self, peer: int) -> None:
        try:
            while True:
                lane, value = msgspec.msgpack.decode(self._wires[peer].recv_bytes())
                if lane == _FAILURE:
                    return self.fail(value)
                if lane in self.handlers:
                    self.handlers[lane](value)
                elif lane != _PULSE:
                    with self._lock:
                        self._inboxes[lane, peer].put([value])
        except TimeoutError:
            self.fail(f"rank {peer} was silent for {self.timeout:g} s (dist_timeout)")
        except Exception as problem:
            if not self.failure:
                self.fail(f"rank {peer} was lost: {self._how_it_ended(peer) or problem}")
        finally:
            self._wires[peer].close()

    def _watch(self) -> None:
        while not self.has_failed.wait(_TICK_S):
            if min(self._deadlines.copy().values(), default=float("inf")) < time.monotonic():
                self.fail(f"rank {self.rank} waited {self.timeout:g} s (dist_timeout) in a step")
            with suppress(StepFault):
                self.send(_PULSE, None)
