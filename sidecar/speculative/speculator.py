"""Decides when to draft, and takes each draft through the scheduler and the runner."""

from collections.abc import Callable, Iterable, Sequence
from time import perf_counter
from typing import NamedTuple, Protocol

import numpy as np

from sidecar.runner.executor import Executor
from sidecar.runner.runner import Runner
from sidecar.runner.step import Step
from sidecar.scheduler.batch import Batch
from sidecar.scheduler.request import Request
from sidecar.scheduler.scheduler import Scheduler
from sidecar.speculative.draft_length import DraftLengthTuner
from sidecar.speculative.drafts import Draft
from sidecar.speculative.eagle import EagleDrafter
from sidecar.speculative.ngrams import NgramDrafter
from sidecar.speculative.verifier import Verification

_FREE_ROWS = {"cuda": 256, "cpu": 8}
_STEPS_AT_ONE_PLACE, _GOLDEN = 256, 0.618  # trials move over the batch in even jumps


class Drafter(Protocol):
    """Guesses the next tokens of running requests."""

    trial_steps: int  # so often it drafts for `trial_rows` requests, only to be measured
    trial_rows: int

    def join(self, request: Request) -> None: ...

    def leave(self, request: Request) -> None: ...

    def slots_needed(self, size: int) -> int:
        """Those after a request's last token, which it writes to while it drafts."""
        ...

    def propose(self, requests: Sequence[Request], pages: np.ndarray, size: int) -> list[Draft]:
        """At most `size` nodes for each request. `pages` is their page table."""
        ...


class _Launch(NamedTuple):
    """A decode step, which the next launch will time."""

    rows: int
    size: int
    time: float
    is_steady: bool  # whether the time until the next launch will be that of one such step


class Speculator:
    """Launches the core's steps, with drafts where they pay.

    Drafts never change what is sampled, so one can be judged, unverified, by the later tokens.
    """

    def __init__(self, executor: Executor) -> None:
        resolved = executor.resolved
        assert resolved.speculation
        self._settings, self._executor = resolved.speculation, executor
        self._max_rows = resolved.max_graph_rows or resolved.max_rows
        self.drafter: Drafter = NgramDrafter(self._settings.ngram_capacity)
        if executor.draft_head:
            self.drafter = EagleDrafter(executor.draft_head, self._settings)
        self._tuner = DraftLengthTuner(
            self._settings.max_nodes, self._max_rows, _FREE_ROWS[resolved.device.type]
        )
        self._size, self._num_steps, self._is_verifying = 0, 0, False
        self._next_trial = 0
        self._last: _Launch | None = None
        self._trials: list[tuple[Request, int, Draft]] = []  # each with where its draft starts

    def join(self, requests: Iterable[Request]) -> None:
        for each in requests:
            self.drafter.join(each)

    def leave(self, requests: Iterable[Request]) -> None:
        for each in requests:
            self.drafter.leave(each)

    def plan(self, rows: int) -> bool:
        """Before a step is scheduled. Return whether the one in flight must be collected first."""
        self._size = 0
        if 0 < rows < self._max_rows:
            is_adaptive = self._settings.is_adaptive
            self._size = self._tuner.choose(rows) if is_adaptive else self._settings.max_nodes
        return bool(self._size) or self._is_verifying

    def launch(
        self, batch: Batch, scheduler: Scheduler, collect_previous: Callable[[], None]
    ) -> Step:
        runner = self._executor.runner
        assert isinstance(runner, Runner)
        self._note_time(batch)
        if self._size and batch.is_decode_only:
            drafts = self._draft(batch.samplers, scheduler)
            if any(each.tokens for each in drafts):
                self._is_verifying = True
                return Verification(runner, scheduler, batch, drafts).launch()
        if self._is_verifying:
            runner.sampler.restore_last_tokens(scheduler.running.values())
            self._is_verifying = False
        return runner.launch(batch, collect_previous)

    def measure(self, batch: Batch | None, scheduler: Scheduler) -> None:
        """While `batch` is in flight, and all before it has been collected."""
        if not (self._settings.is_adaptive and batch and batch.is_decode_only):
            return
        if self._num_steps >= self._next_trial:  # more often at first, when little is known
            self._next_trial += min(self.drafter.trial_steps, 4 + self._num_steps // 16)
            self._judge_trials()
            # Adjacent rows are siblings, whose index or prompt is then read once.
            rows, count = len(batch.samplers), self.drafter.trial_rows
            first = int(self._num_steps // _STEPS_AT_ONE_PLACE * _GOLDEN % 1 * max(rows - count, 0))
            tried = [
                each for each in batch.samplers[first : first + count] if not each.finish_reason
            ]
            proposed = self._propose(tried, scheduler, self._settings.max_nodes)
            self._trials += [
                (each, len(each.tokens), proposed.get(each, Draft())) for each in tried
            ]
        self._num_steps += 1

    def _draft(self, requests: list[Request], scheduler: Scheduler) -> list[Draft]:
        """Cut to what each request may still add, and to the rows and slots that are left."""
        drafts, room = [], self._max_rows - len(requests)
        proposed = self._propose(requests, scheduler, self._size)
        for request in requests:
            wanted = request.max_len - len(request.tokens)
            if request.thinking:
                wanted = min(wanted, max(request.thinking.free_tokens, 1))
            draft = proposed.get(request, Draft()).cut(
                min(room, wanted - 1, scheduler.max_draft(request))
            )
            drafts.append(draft.cut(scheduler.reserve(request, len(draft.tokens))))
            room -= len(drafts[-1].tokens)
        return drafts

    def _propose(
        self, requests: list[Request], scheduler: Scheduler, size: int
    ) -> dict[Request, Draft]:
        """A grammar's or a processor's choice depends on the host having seen the token before."""
        slots = self.drafter.slots_needed(size)
        able = [
            each
            for each in requests
            if not each.is_guided and (not slots or scheduler.reserve(each, slots) == slots)
        ]
        if not able:
            return {}
        drafts = self.drafter.propose(able, scheduler.pages_of(able), size)
        return dict(zip(able, drafts, strict=True))

    def _judge_trials(self) -> None:
        trials, self._trials = self._trials, []
        for request, start, draft in trials:
            path = draft.path(request.tokens[start:])
            if start + len(path) < len(request.tokens) or request.finish_reason:
                self._tuner.acceptance.record(draft, path)
            else:
                self._trials.append((request, start, draft))
        del self._trials[: -8 * self.drafter.trial_rows]  # those of requests that were dropped

    def _note_time(self, batch: Batch) -> None:
        last, now, self._last = self._last, perf_counter(), None
        if not batch.is_decode_only:
            return
        # A plain step is launched while the one before runs, and a drafting one after it has ended.
        if last and last.is_steady and (last.size or not self._size):
            self._tuner.record(last.rows, last.size, now - last.time)
        is_steady = bool(self._size or (last and not last.size))
        self._last = _Launch(len(batch.samplers), self._size, now, is_steady)
