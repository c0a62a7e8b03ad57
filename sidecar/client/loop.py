"""An event loop in a thread of its own, for callers that block or have another loop."""

import asyncio
import os
import threading
import weakref
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from contextlib import aclosing, closing, suppress
from queue import SimpleQueue
from typing import Any

from sidecar.errors import EngineStateError
from sidecar.notices import collecting_warnings, warn

Work = Coroutine[Any, Any, Any]

_EVENTS_AHEAD = 64  # of a stream's reader
_DONE = object()


class _Loop:
    """A running loop, and the tasks on it whose callers have left."""

    def __init__(self) -> None:
        self.pid, self.is_closed = os.getpid(), False
        self.leaving: set[asyncio.Task[Any]] = set()
        self._loop, self._lock = asyncio.new_event_loop(), threading.RLock()
        threading.Thread(target=self._run, name="sidecar-http", daemon=True).start()

    def post(self, action: Callable[[], Any]) -> bool:
        """Whether the loop will run it."""
        with self._lock:
            if is_open := not self.is_closed:
                self._loop.call_soon_threadsafe(action)
            return is_open

    def close(self) -> None:
        if os.getpid() == self.pid:  # a forked child must not stop its parent's
            with self._lock:
                self.post(self._loop.stop)
                self.is_closed = True

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:  # it cancels what is left
            runner.get_loop().run_forever()


class Job:
    """A coroutine on the loop, as another thread sees it.

    They share no future, since Ctrl-C can leave its lock taken, which would stop the loop.
    """

    def __init__(self, loop: _Loop, work: Work) -> None:
        self.loop, self._work = loop, work
        self._task: asyncio.Task[Any] | None = None
        self._ended: SimpleQueue[asyncio.Task[Any]] = SimpleQueue()
        self._warnings: list[str] = []
        self._num_told = 0

    def start(self, when_done: Callable[[], Any] = lambda: None) -> None:
        """Call it within `closing(job)`, so that Ctrl-C cannot leave the work running."""

        async def run() -> Any:
            if self.loop.leaving:  # so that no call overtakes the end of one that was given up
                await asyncio.wait(self.loop.leaving)
            with collecting_warnings(self._warnings):
                return await self._work

        def end(task: asyncio.Task[Any]) -> None:
            self._work.close()  # if it was cancelled before its start
            self.loop.leaving.discard(task)
            if not task.cancelled():
                task.exception()  # its caller may have left
            self._ended.put(task)
            when_done()

        def begin() -> None:
            self._task = asyncio.create_task(run())
            self._task.add_done_callback(end)

        if not self.loop.post(begin):
            self._work.close()
            raise _shut_down()

    def close(self) -> None:
        """Cancel the work, unless it has ended."""

        def cancel() -> None:
            if self._task and self._task.cancel():
                self.loop.leaving.add(self._task)

        self.loop.post(cancel)

    def result(self) -> Any:
        task = self._ended.get()
        try:
            self.tell_warnings()
            if task.cancelled():
                raise _shut_down()
            return task.result()
        finally:  # or the loop could reach an error's traceback, and so the caller's tensors
            self._task = None
            del task

    def tell_warnings(self) -> None:
        """On the caller's thread, and once, however many replicas gave each."""
        for message in list(dict.fromkeys(self._warnings[:]))[self._num_told :]:
            self._num_told += 1
            warn(message)


class LoopThread:
    """Runs coroutines for other threads. Whatever ends a wait, such as Ctrl-C, ends the work too.

    A forked child gets a loop of its own, unless the work has state that lives on the loop.
    """

    def __init__(self, survives_forks: bool) -> None:
        self._survives_forks = survives_forks
        self._start()

    def run(self, work: Work) -> Any:
        with closing(self.job(work)) as job:
            job.start()
            return job.result()

    async def async_run(self, work: Work) -> Any:
        is_done = asyncio.Event()
        with closing(self.job(work)) as job:
            job.start(from_any_thread(is_done.set))
            await is_done.wait()
            return job.result()

    def iterate(self, events: AsyncGenerator[Any, None]) -> Generator[Any, None, None]:
        queue, room = SimpleQueue[Any](), asyncio.Semaphore(_EVENTS_AHEAD)
        with closing(self.job(_pump(events, queue.put, room))) as job:
            job.start(lambda: queue.put(_DONE))
            while (event := queue.get()) is not _DONE:
                job.loop.post(room.release)
                job.tell_warnings()
                yield event
            job.result()

    async def async_iterate(self, events: AsyncGenerator[Any, None]) -> AsyncGenerator[Any, None]:
        queue, room = asyncio.Queue[Any](), asyncio.Semaphore(_EVENTS_AHEAD)
        put = from_any_thread(queue.put_nowait)
        with closing(self.job(_pump(events, put, room))) as job:
            job.start(lambda: put(_DONE))
            while (event := await queue.get()) is not _DONE:
                job.loop.post(room.release)
                job.tell_warnings()
                yield event
            job.result()

    def job(self, work: Work) -> Job:
        if os.getpid() != self._loop.pid:
            if not self._survives_forks:
                work.close()
                raise EngineStateError("a router does not work in a forked child; make one there")
            self._start()
        return Job(self._loop, work)

    def close(self) -> None:
        """Unfinished jobs fail."""
        self._loop.close()

    def _start(self) -> None:
        self._loop = _Loop()
        weakref.finalize(self, self._loop.close).atexit = False


async def _pump(
    events: AsyncGenerator[Any, None], put: Callable[[Any], None], room: asyncio.Semaphore
) -> None:
    async with aclosing(events):
        async for event in events:
            put(event)
            await room.acquire()


def from_any_thread(action: Callable[..., None]) -> Callable[..., None]:
    """`action`, run on the loop that is running now."""
    loop = asyncio.get_running_loop()

    def post(*arguments: Any) -> None:
        with suppress(RuntimeError):  # the loop was closed
            loop.call_soon_threadsafe(action, *arguments)

    return post


def _shut_down() -> EngineStateError:
    return EngineStateError("the router was shut down")
