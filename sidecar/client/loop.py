"""The thread whose event loop owns all of a router's state."""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from sidecar.errors import EngineStateError
from sidecar.notices import collecting_warnings, warn

SHUT_DOWN = "the router was shut down"

Work = Coroutine[Any, Any, Any]


class Job:
    """A coroutine on the loop, as another thread sees it.

    They share no future, since Ctrl-C can leave its lock taken, which would stop the loop.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop, work: Work) -> None:
        self._loop, self.work = loop, work
        self._task: asyncio.Task[Any] | None = None
        self._ended: SimpleQueue[asyncio.Task[Any]] = SimpleQueue()
        self._warnings: list[str] = []
        self._num_told = 0

    def begin(self, when_done: Callable[[], None]) -> None:
        """On the loop."""

        async def run() -> Any:
            with collecting_warnings(self._warnings):
                return await self.work

        def end(task: asyncio.Task[Any]) -> None:
            self.work.close()  # if it was cancelled before its start
            if not task.cancelled():
                task.exception()  # its caller may have left
            self._ended.put(task)
            with suppress(RuntimeError):  # the caller's loop was closed
                when_done()

        self._task = self._loop.create_task(run())
        self._task.add_done_callback(end)

    def cancel(self) -> None:
        with suppress(RuntimeError):  # the loop was closed
            self._loop.call_soon_threadsafe(lambda: self._task and self._task.cancel())

    def result(self) -> Any:
        task = self._ended.get()
        self.tell_warnings()
        if task.cancelled():
            raise EngineStateError(SHUT_DOWN)
        return task.result()

    def tell_warnings(self) -> None:
        """On the caller's thread, and once, however many replicas gave each."""
        for message in list(dict.fromkeys(self._warnings[:]))[self._num_told :]:
            self._num_told += 1
            warn(message)


class LoopThread:
    """Runs coroutines for callers on other threads."""

    def __init__(self) -> None:
        self._loop, self._pid = asyncio.new_event_loop(), os.getpid()
        self._lock, self._is_closed = threading.RLock(), False
        threading.Thread(target=self._run, name="sidecar-router", daemon=True).start()

    def run(self, work: Work) -> Any:
        """Whatever ends the wait, such as Ctrl-C, ends the work too."""
        job = self.job(work)
        try:
            self.start(job)
            return job.result()
        finally:
            job.cancel()

    async def async_run(self, work: Work) -> Any:
        job, loop, is_done = self.job(work), asyncio.get_running_loop(), asyncio.Event()
        try:
            self.start(job, lambda: loop.call_soon_threadsafe(is_done.set))
            await is_done.wait()
            return job.result()
        finally:
            job.cancel()

    def job(self, work: Work) -> Job:
        if os.getpid() != self._pid:
            work.close()
            raise EngineStateError("a router does not work in a forked child; make one there")
        return Job(self._loop, work)

    def start(self, job: Job, when_done: Callable[[], Any] = lambda: None) -> None:
        """Call it within a `try` that cancels the job."""
        with self._lock:
            if self._is_closed:
                job.work.close()
                raise EngineStateError(SHUT_DOWN)
            self._loop.call_soon_threadsafe(job.begin, when_done)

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
