"""Decides when to draft, and takes each draft through the scheduler and the runner."""

from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from time import perf_counter
from typing import NamedTuple

import numpy as np

from sidecar.memory.region import Region
from sidecar.runner.draft_head import DraftHead
from sidecar.runner.paged_decoder import PagedDecoder
from sidecar.runner.resolved_config import ResolvedConfig
from sidecar.runner.step import Step
from sidecar.scheduler.batch import Batch
from sidecar.scheduler.request import Request
from sidecar.scheduler.scheduler import Scheduler
from sidecar.speculative.common_tokens import TokenCounts
from sidecar.speculative.draft_length import DraftLengthTuner
from sidecar.speculative.drafting_runner import DraftingRunner
from sidecar.speculative.ngram_corpus import NgramCorpus

_FREE_ROWS = {"cuda": 256, "cpu": 8}
_QUIET_STEPS = 4  # without a prefill, before drafts start; that costs about a step each time


class _Launch(NamedTuple):
    rows: int
    size: int
    time: float


class Speculator:
    """Launches the core's steps, with drafts where they pay."""

    def __init__(self, resolved: ResolvedConfig) -> None:
        assert resolved.speculation
        self._settings = settings = resolved.speculation
        self._max_rows = resolved.max_graph_rows or resolved.max_rows
        self._texts: NgramCorpus | TokenCounts | None = None  # it outlives runners and releases
        if not settings.head:
            self._texts = NgramCorpus(settings.ngram_capacity)
        elif resolved.num_common_tokens:
            self._texts = TokenCounts(resolved.spec.vocab_size, resolved.num_common_tokens)
        self._tuner = DraftLengthTuner(
            settings.max_size, self._max_rows, _FREE_ROWS[resolved.device.type]
        )
        self._size, self._planned = 0, 0.0
        self._decodes: deque[_Launch] = deque(maxlen=_QUIET_STEPS)  # since the last prefill

    def make_runner(
        self, head: DraftHead | None, decoder: PagedDecoder, *regions: Region
    ) -> DraftingRunner:
        self.runner = DraftingRunner(self._texts, head, decoder, *regions)
        return self.runner

    def join(self, requests: Iterable[Request]) -> None:
        if self._texts:
            for each in requests:
                self._texts.join(each)

    def leave(self, requests: Iterable[Request]) -> None:
        if self._texts:
            for each in requests:
                self._texts.leave(each)

    def try_again(self) -> None:
        """The head has learnt, so its record no longer counts."""
        self._tuner.acceptance.hope()

    def plan(self, scheduler: Scheduler) -> bool:
        """Before a step is scheduled. Return whether the one in flight must be collected first."""
        rows, runner, self._size = scheduler.num_decoding, self.runner, 0
        if not scheduler.running:
            self._tuner.start_rollout()
        if all(each.is_guided for each in scheduler.running.values()):
            rows = 0  # none would get a draft, and the tuner would take drafts to be free
        if 0 < rows < self._max_rows and not self._settings.is_adaptive:
            self._size = self._settings.max_size
        elif 0 < 2 * rows <= self._max_rows and len(self._decodes) == _QUIET_STEPS:
            *_, before, last = self._decodes
            if before.size == last.size:  # launches lie a step's time apart, but one step late
                self._tuner.record(last.rows, last.size, perf_counter() - last.time)
            self._size = self._tuner.choose(rows, runner.drafter.cost)
        self._planned = perf_counter()
        if self._size:
            return not (runner.has_chains and runner.takes_bounds)
        return scheduler.has_drafts_in_flight

    def launch(
        self, batch: Batch, scheduler: Scheduler, collect_previous: Callable[[], None]
    ) -> Step:
        if batch.is_decode_only:
            self._decodes.append(_Launch(len(batch.samplers), self._size, self._planned))
        else:
            self._decodes.clear()
        if not (self._size and batch.is_decode_only):
            return self.runner.launch(batch, collect_previous)
        slack = scheduler.slack(batch)
        sizes = scheduler.reserve_drafts(batch, self._wanted(batch.samplers, slack))
        on_accepted = partial(self._on_accepted, batch, sizes, scheduler)
        return self.runner.launch_with_drafts(batch, sizes, slack, collect_previous, on_accepted)

    def _wanted(self, requests: list[Request], slack: np.ndarray) -> np.ndarray:
        """A grammar, a processor or a budget that ends needs the host to see the token before."""
        sizes = np.full(len(requests), self._size)
        for row, request in enumerate(requests):
            if request.is_guided:
                sizes[row] = 0
            elif request.thinking:  # less those in flight, this step's own, and the next step's
                sizes[row] = max(min(self._size, request.thinking.free_tokens - slack[row] - 3), 0)
        room = self._max_rows - len(requests) - (sizes.cumsum() - sizes)
        return np.minimum(sizes, room.clip(0))

    def _on_accepted(
        self, batch: Batch, sizes: np.ndarray, scheduler: Scheduler, accepted: np.ndarray
    ) -> None:
        # The others met a stop token while this step was already on its way.
        rows = [row for row, request in enumerate(batch.samplers) if not request.finish_reason]
        sizes, accepted = sizes[rows], accepted[rows]
        scheduler.accept_drafts(batch.req_slots[rows], sizes, accepted)
        self._tuner.acceptance.record(sizes, accepted)
        for row, size in zip(rows, sizes.tolist(), strict=True):
            if size:
                request = batch.samplers[row]
                request.draft_counts = request.draft_counts.after_step(size)
