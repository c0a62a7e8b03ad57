"""The thread whose event loop owns all of a router's state."""

import asyncio
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from typing import Any

from sidecar.errors import EngineStateError
from sidecar.notices import collecting_warnings, warn

SHUT_DOWN = "the router was shut down"


class Job:
    """A coroutine on the loop. Whatever ends the wait for it, such as Ctrl-C, ends it too."""

    def __init__(self, future: Future[Any], warnings: list[str]) -> None:
        self.future, self._warnings = future, warnings
        self._num_told = 0

    def result(self) -> Any:
        try:
            return self.future.result()
        except CancelledError:
            raise EngineStateError(SHUT_DOWN) from None
        finally:
            self.future.cancel()
            self.tell_warnings()

    async def async_result(self) -> Any:
        waiter = asyncio.wrap_future(self.future)
        waiter.add_done_callback(lambda done: done.cancelled() or done.exception())
        try:
            await asyncio.wait([waiter])
        finally:
            self.future.cancel()
        return self.result()

    def tell_warnings(self) -> None:
        """On the caller's thread, and once, however many replicas gave each."""
        for message in list(dict.fromkeys(self._warnings[:]))[self._num_told :]:
            self._num_told += 1
            warn(message)


class LoopThread:
    def __init__(self) -> None:
        self._loop, self._pid = asyncio.new_event_loop(), os.getpid()
        self._lock, self._is_closed = threading.RLock(), False
        threading.Thread(target=self._run, name="sidecar-router", daemon=True).start()

    def start(self, work: Coroutine[Any, Any, Any]) -> Job:
        if os.getpid() != self._pid:
            work.close()
            raise EngineStateError("a router does not work in a forked child; make one there")
        warnings: list[str] = []
        with self._lock, collecting_warnings(warnings):  # the task inherits this context
            if self._is_closed:
                work.close()
                raise EngineStateError(SHUT_DOWN)
            return Job(asyncio.run_coroutine_threadsafe(work, self._loop), warnings)

    def close(self) -> None:
        """Unfinished jobs fail."""
        if os.getpid() == self._pid:
            with self._lock, suppress(RuntimeError):
                if not self._is_closed:
                    self._is_closed = True
                    self._loop.call_soon_threadsafe(self._loop.stop)

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:  # it cancels what is left
            runner.get_loop().run_forever()
