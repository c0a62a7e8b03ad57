"""Runs the core on a thread of its own, and carries messages to it."""

import os
import threading
from _thread import RLock
from collections import deque
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from sidecar.core.engine_core import EngineCore, fault
from sidecar.errors import EngineStateError

_Result = TypeVar("_Result")


class _Reply(Future[Any]):
    """A future that the core can still complete after Ctrl-C in `result`.

    Ctrl-C can leave a plain future's lock taken, so this one is locked only once it is done.
    """

    def __init__(self) -> None:
        super().__init__()
        self._signal = signal = SimpleQueue[None]()
        self.add_done_callback(lambda _: signal.put(None))

    def result(self, timeout: float | None = None) -> Any:
        self._signal.put(self._signal.get(timeout=timeout))
        return super().result()


@dataclass
class _Message:
    """Work for the core's thread, and the future that gets its result."""

    action: Callable[[EngineCore], Any]
    reply: Future[Any] = field(default_factory=_Reply)
    needs_drained_core: bool = False

    def deliver(self, core: EngineCore) -> None:
        if self.reply.set_running_or_notify_cancel():
            try:
                self.reply.set_result(self.action(core))
            except Exception as problem:
                self.reply.set_exception(problem)

    def refuse(self) -> None:
        if self.reply.set_running_or_notify_cancel():
            self.reply.set_exception(_shut_down())


class _Loan(RLock):  # type: ignore[misc]
    """A scope in which one thread has the core, and a lock for which the core's thread waits.

    It keeps the lock's `__exit__`, since Ctrl-C can end a Python function before its first line.
    """

    begin: Callable[["_Loan"], EngineCore]
    was_lent = False

    def __enter__(self) -> EngineCore:  # type: ignore[override]
        try:
            self.acquire()
            return self.begin(self)
        except BaseException:
            self.release()
            raise


class CoreThread:
    """Messages are handled between steps, in the order in which they were posted."""

    def __init__(self, make_core: Callable[[], EngineCore]) -> None:
        self._inbox: SimpleQueue[_Message | None] = SimpleQueue()
        self._lock = threading.RLock()  # reentrant, as a collected stream posts from anywhere
        self._is_stopping = False
        self._pid = os.getpid()
        self._loan: _Loan | None = None
        self._callers = threading.local()
        started = _Reply()
        self._thread = threading.Thread(
            target=self._run, args=(make_core, started), name="sidecar-core", daemon=True
        )
        self._thread.start()
        try:
            started.result()
        except BaseException:
            self._inbox.put(None)
            raise

    def tell(self, action: Callable[[EngineCore], Any]) -> None:
        """Nobody waits for it, so even the thread that has the core may send it."""
        self._send(_Message(action))

    def post(self, action: Callable[[EngineCore], _Result]) -> Future[_Result]:
        self._require_outside()
        return self._send(_Message(action))

    def call(self, action: Callable[[EngineCore], _Result]) -> _Result:
        return self.post(action).result()

    def borrow(self, waits_for_requests: bool = True) -> _Loan:
        """A scope that parks the core's thread and lends the core to this one.

        Unless the engine is paused, the requests that came before finish first. Those that come
        later wait, so this cannot starve.
        """
        self._require_outside()
        loan = _Loan()
        loan.begin = partial(self._await_loan, waits_for_requests)
        return loan

    def require_other_thread(self) -> None:
        if threading.current_thread() is self._thread:
            raise EngineStateError("the engine was called from within one of its logit processors")

    def serve_until(self, left: Future[None]) -> None:
        """For a thread that acts for another process: after `left`, it borrows nothing."""
        self._callers.left = left

    def stop(self) -> None:
        if os.getpid() != self._pid:
            return  # a forked child must not free what its parent is using
        with self._lock:
            self._is_stopping = True
            self._inbox.put(None)
        if not (threading.current_thread() is self._thread or self._is_borrower):
            self._thread.join()

    @property
    def _is_borrower(self) -> bool:
        return bool((loan := self._loan) and loan._is_owned())  # type: ignore[attr-defined]

    def _require_outside(self) -> None:
        """The thread that has the core would wait for itself."""
        self.require_other_thread()
        if self._is_borrower:
            raise EngineStateError("the engine was called from within one of its weight updates")

    def _await_loan(self, waits_for_requests: bool, loan: _Loan) -> EngineCore:
        lent = _Reply()

        def lend(core: EngineCore) -> None:
            if waits_for_requests:  # the weights are about to change
                core.train_head_in_share()
            self._loan, loan.was_lent = loan, True
            lent.set_result(core)
            loan.acquire()
            self._loan = None
            core.take_back()

        def pass_on_refusal(reply: Future[None]) -> None:
            if not reply.cancelled() and not loan.was_lent:
                lent.set_exception(reply.exception())

        message = _Message(lend, needs_drained_core=waits_for_requests)
        message.reply.add_done_callback(pass_on_refusal)
        try:
            self._send(message)
            if left := getattr(self._callers, "left", None):
                wait([lent, left], return_when=FIRST_COMPLETED)
                if left.done():  # its tensors may have changed, and it will not end what it begins
                    raise EngineStateError("the caller has left")
            return lent.result()
        except BaseException:
            message.reply.cancel()  # so that admission goes on at once
            raise

    def _send(self, message: _Message) -> Future[Any]:
        if os.getpid() != self._pid:
            raise EngineStateError("this engine belongs to the parent of this forked process")
        with self._lock:
            if self._is_stopping:
                raise _shut_down()
            self._inbox.put(message)
        return message.reply

    def _run(self, make_core: Callable[[], EngineCore], started: Future[None]) -> None:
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

    def _take_messages(self, core: EngineCore, deferred: deque[_Message]) -> bool:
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
