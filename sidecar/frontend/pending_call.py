"""One call of the engine, from the submission of its requests to its last reply."""

import asyncio
import sys
import threading
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Iterator, Sequence
from contextlib import aclosing, closing, contextmanager, suppress
from queue import Empty, SimpleQueue
from typing import Any

from tqdm import tqdm

from sidecar.errors import EngineStateError
from sidecar.frontend.pause_tracker import PauseTracker
from sidecar.protocol.channel import CoreLink
from sidecar.protocol.generate import EngineRequest
from sidecar.protocol.outputs import EngineOutput, Sink
from sidecar.protocol.replies import Reply

_PROGRESS_BAR_DELAY_S = 2
_PROGRESS_BAR_TICK_S = 0.5

_Report = EngineOutput | Exception


class PendingCall:
    """Submits a call's requests, and waits for their outputs: blocking, streamed or on asyncio.

    Whatever ends it early (an error, Ctrl-C, a cancelled task, a dropped stream) also ends the
    requests that are left.
    """

    def __init__(
        self,
        link: CoreLink,
        pauses: PauseTracker,
        requests: list[EngineRequest],
        shapers: Sequence[Callable[[EngineOutput], Any]],  # each makes one request's replies
        *,
        is_batch: bool,
        finish: Callable[[Any], Any] = lambda replies: replies,
    ) -> None:
        self._link, self._pauses = link, pauses
        self._finish = finish  # makes the result of `gather` from the replies
        self._requests, self.num_samples = requests, len(requests)
        self._is_batch = is_batch
        self._unfinished = {each.rid: (i, shapers[i]) for i, each in enumerate(requests)}

    def stream(self) -> Iterator[Reply]:
        replies = self._replies(tick_s=None)
        next(replies)
        return replies

    def gather(self) -> Any:
        shows_bar = self._is_batch and sys.stderr and sys.stderr.isatty()
        with closing(self._replies(_PROGRESS_BAR_TICK_S if shows_bar else None)) as replies:
            next(replies)
            return self._in_order(self._with_progress_bar(replies) if shows_bar else replies)

    async def async_stream(
        self, is_hurried: Callable[[], bool] = lambda: False
    ) -> AsyncGenerator[Reply, None]:
        """Once `is_hurried`, each sample has only its last reply, which lacks nothing."""
        replies = self._async_replies(is_hurried)
        await anext(replies)
        return replies

    async def async_gather(self) -> Any:
        async with aclosing(await self.async_stream()) as replies:
            return self._in_order([reply async for reply in replies])

    def _replies(self, tick_s: float | None) -> Generator[Any, None, None]:
        """It yields None once the core has taken the requests, and after each idle tick."""
        reports: SimpleQueue[_Report] = SimpleQueue()
        with self._cancelling(reports.put) as sink:
            core_thread = self._link.submit(self._requests, sink).result()
            yield None
            while self._unfinished:
                if reports.empty():
                    if core_thread is threading.current_thread():
                        raise EngineStateError("a logit processor cannot wait for its own engine")
                    self._pauses.before_waiting()
                try:
                    report = reports.get(timeout=tick_s)
                except Empty:
                    yield None
                    continue
                yield self._shape(report)

    async def _async_replies(self, is_hurried: Callable[[], bool]) -> AsyncGenerator[Any, None]:
        reports: asyncio.Queue[_Report] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def forward(report: _Report) -> None:
            with suppress(RuntimeError):  # the loop was closed
                loop.call_soon_threadsafe(reports.put_nowait, report)

        with self._cancelling(forward) as sink:
            await asyncio.wrap_future(self._link.submit(self._requests, sink))
            yield None
            skipped: dict[str, list[EngineOutput]] = defaultdict(list)
            while self._unfinished:
                report = await reports.get()
                if is_hurried() and isinstance(report, EngineOutput):
                    skipped[report.rid].append(report)
                    if not report.finish_reason:
                        continue
                    report = EngineOutput.joined(skipped.pop(report.rid))
                yield self._shape(report)

    def _in_order(self, replies: Iterable[Reply]) -> Any:
        if not self._is_batch:
            (reply,) = replies
            return self._finish(reply)
        by_index = {reply.pop("index"): reply for reply in replies}
        return self._finish([by_index[index] for index in range(len(by_index))])

    def _with_progress_bar(self, replies: Iterable[Reply | None]) -> Iterator[Reply]:
        with tqdm(
            desc="sidecar", total=self.num_samples, leave=False, unit="sample",
            delay=_PROGRESS_BAR_DELAY_S, miniters=0, smoothing=0,
        ) as bar:  # fmt: skip
            for reply in replies:
                bar.update(int(reply is not None))
                if reply:
                    yield reply

    @contextmanager
    def _cancelling(self, sink: Sink) -> Iterator[Sink]:
        try:
            yield sink
        finally:
            if self._unfinished:
                with suppress(EngineStateError):
                    self._link.cancel(sink)

    def _shape(self, report: _Report) -> Reply:
        if isinstance(report, Exception):
            raise report
        index, shape = self._unfinished[report.rid]
        if report.finish_reason:
            del self._unfinished[report.rid]
        reply = shape(report)
        return reply | {"index": index} if self._is_batch else reply
