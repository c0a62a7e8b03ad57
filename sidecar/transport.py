"""Runs the core on a thread of its own, and carries messages to it."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any, TypeVar

from sidecar.core import Core, fault
from sidecar.errors import EngineStateError

_Result = TypeVar("_Result")


@dataclass
class _Message:
    action: Callable[[Core], Any]
    reply: Future[Any] = field(default_factory=Future)
    needs_drained_core: bool = False

    def deliver(self, core: Core) -> None:
        if self.reply.set_running_or_notify_cancel():
            try:
                self.reply.set_result(self.action(core))
            except Exception as problem:
                self.reply.set_exception(problem)

    def refuse(self) -> None:
        if self.reply.set_running_or_notify_cancel():
            self.reply.set_exception(_shut_down())


class CoreThread:
    """Messages are handled between steps, in the order in which they were posted."""

    def __init__(self, make_core: Callable[[], Core]) -> None:
        self._inbox: SimpleQueue[_Message | None] = SimpleQueue()
        self._lock = threading.RLock()  # reentrant, as a collected stream posts from anywhere
        self._is_stopping = False
        self._pid = os.getpid()
        self._borrower: int | None = None
        self._callers = threading.local()
        started: Future[None] = Future()
        self._thread = threading.Thread(
            target=self._run, args=(make_core, started), name="sidecar-core", daemon=True
        )
        self._thread.start()
        try:
            started.result()
        except BaseException:
            self._inbox.put(None)
            raise

    def post(self, action: Callable[[Core], _Result]) -> Future[_Result]:
        return self._send(_Message(action))

    def call(self, action: Callable[[Core], _Result]) -> _Result:
        return self.post(action).result()

    @contextmanager
    def borrow(self, waits_for_requests: bool = True) -> Iterator[Core]:
        """Park the core's thread and lend the core to this one.

        Unless the engine is paused, the requests that came before finish first. Those that come
        later wait, so this cannot starve.
        """
        lent: Future[Core] = Future()
        returned = threading.Event()

        def lend(core: Core) -> None:
            lent.set_result(core)
            returned.wait()

        def pass_on_refusal(reply: Future[None]) -> None:
            if not reply.cancelled() and (problem := reply.exception()):
                lent.set_exception(problem)

        message = _Message(lend, needs_drained_core=waits_for_requests)
        message.reply.add_done_callback(pass_on_refusal)
        try:
            self._send(message)
            if left := getattr(self._callers, "left", None):
                wait([lent, left], return_when=FIRST_COMPLETED)
                if left.done():  # its tensors may have changed, and it will not end what it begins
                    raise EngineStateError("the caller has left")
            core = lent.result()
            self._borrower = threading.get_ident()
            yield core
        finally:
            message.reply.cancel()  # after Ctrl-C in the wait, admission goes on at once
            if self._borrower == threading.get_ident() and lent.done():
                self._borrower = None
            returned.set()

    def serve_until(self, left: Future[None]) -> None:
        """For a thread that acts for another process: after `left`, it borrows nothing."""
        self._callers.left = left

    def stop(self) -> None:
        if os.getpid() != self._pid:
            return  # a forked child must not free what its parent is using
        with self._lock:
            self._is_stopping = True
            self._inbox.put(None)
        if threading.get_ident() not in (self._thread.ident, self._borrower):
            self._thread.join()

    def _send(self, message: _Message) -> Future[Any]:
        if os.getpid() != self._pid:
            raise EngineStateError("this engine belongs to the parent of this forked process")
        if threading.get_ident() == self._borrower:
            raise EngineStateError("the engine was called from within one of its weight updates")
        with self._lock:
            if self._is_stopping:
                raise _shut_down()
            self._inbox.put(message)
        return message.reply

    def _run(self, make_core: Callable[[], Core], started: Future[None]) -> None:
        try:
            core = make_core()
        except BaseException as problem:
            started.set_exception(problem)
            return
        started.set_result(None)
        deferred: deque[_Message] = deque()
        try:
            while self._take_messages(core, deferred):
                if deferred and (deferred[0].reply.cancelled() or core.is_drained):
                    deferred.popleft().deliver(core)
                elif core.has_work:
                    try:
                        if not deferred:
                            core.queue_arrivals()
                        core.step()
                    except Exception as problem:
                        core.fail(fault(problem))
        finally:
            with self._lock:
                self._is_stopping = True
            while not self._inbox.empty():
                deferred.extend(filter(None, [self._inbox.get()]))
            for message in deferred:
                message.refuse()
            core.close()

    def _take_messages(self, core: Core, deferred: deque[_Message]) -> bool:
        """Handle what has come, waiting if there is nothing else to do. False means stop."""
        for _ in range(max(self._inbox.qsize(), not (core.has_work or deferred))):
            message = self._inbox.get()
            if message is None:
                return False
            if message.needs_drained_core:
                if not deferred:
                    core.queue_arrivals()
                deferred.append(message)
            else:
                message.deliver(core)
        return True


def _shut_down() -> EngineStateError:
    return EngineStateError("the engine was shut down")
