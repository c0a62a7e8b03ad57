"""One call of `generate`, from its submission to its last reply."""

import asyncio
import sys
from collections.abc import AsyncGenerator, Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from queue import SimpleQueue
from typing import Any

from tqdm import tqdm

from sidecar.errors import EngineStateError
from sidecar.messages import Progress, Sink, Submission
from sidecar.notices import warn
from sidecar.replies import Reply, ReplyBuilder
from sidecar.text.tokenizer import Tokenizer
from sidecar.transport import CoreThread

_PROGRESS_BAR_DELAY_S = 2


class Call:
    """`replies` and `async_replies` first yield None, once the core has taken the requests.

    Whatever ends them early (an error, Ctrl-C, a cancelled task, a dropped stream) also ends the
    requests that are left.
    """

    def __init__(
        self,
        core: CoreThread,
        submissions: list[Submission],
        tokenizer: Tokenizer | None,
        *,
        is_batch: bool,
        is_incremental: bool,
        owner: object,
    ) -> None:
        self._core = core
        self._submissions = submissions
        self._is_batch = is_batch
        self._owner = owner  # a stream keeps its engine from being collected
        self._unfinished = {
            each.rid: (index, ReplyBuilder(each, tokenizer, is_incremental))
            for index, each in enumerate(submissions)
        }

    def replies(self) -> Generator[Any, None, None]:
        reports: SimpleQueue[Progress | Exception] = SimpleQueue()
        with self._cancelling(reports.put) as sink:
            self._core.call(lambda core: core.submit(self._submissions, sink))
            yield None
            while self._unfinished:
                if reply := self._shape(reports.get()):
                    yield reply

    async def async_replies(self) -> AsyncGenerator[Any, None]:
        reports: asyncio.Queue[Progress | Exception] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def forward(report: Progress | Exception) -> None:
            with suppress(RuntimeError):  # the loop was closed
                loop.call_soon_threadsafe(reports.put_nowait, report)

        with self._cancelling(forward) as sink:
            submitted = self._core.post(lambda core: core.submit(self._submissions, sink))
            await asyncio.wrap_future(submitted)
            yield None
            while self._unfinished:
                if reply := self._shape(await reports.get()):
                    yield reply

    def in_order(self, replies: Iterable[Reply]) -> Reply | list[Reply]:
        if not self._is_batch:
            (reply,) = replies
            return reply
        by_index = {reply.pop("index"): reply for reply in replies}
        return [by_index[index] for index in range(len(by_index))]

    def with_progress_bar(self, replies: Iterable[Reply]) -> Iterable[Reply]:
        if not (self._is_batch and sys.stderr and sys.stderr.isatty()):
            return replies
        total = len(self._submissions)
        return tqdm(
            replies, "Generating", total, leave=False, unit="sample", delay=_PROGRESS_BAR_DELAY_S
        )

    @contextmanager
    def _cancelling(self, sink: Sink) -> Iterator[Sink]:
        try:
            yield sink
        finally:
            if self._unfinished:
                with suppress(EngineStateError):
                    self._core.post(lambda core: core.cancel(sink))

    def _shape(self, report: Progress | Exception) -> Reply | None:
        if isinstance(report, Warning):
            warn(str(report))
            return None
        if isinstance(report, Exception):
            raise report
        index, builder = self._unfinished[report.rid]
        if report.finish_reason:
            del self._unfinished[report.rid]
        reply = builder.add(report)
        return reply | {"index": index} if self._is_batch else reply
