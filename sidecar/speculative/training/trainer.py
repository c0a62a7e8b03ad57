"""Trains the engine's draft head on its latest rollouts."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

import numpy as np
import torch

from sidecar.config import EngineConfig
from sidecar.errors import EngineStateError, RequestError
from sidecar.kv_cache.page_pool import PagePool
from sidecar.memory.device import empty_cache
from sidecar.notices import engine_logger
from sidecar.protocol.control import DraftTraining
from sidecar.runner.draft_head import DraftHead
from sidecar.runner.draft_training import BATCH_TOKENS, TRAINED_DEPTH, is_ours, why_untrainable
from sidecar.runner.resolved_config import ResolvedConfig
from sidecar.runner.transfer import upload
from sidecar.scheduler.request import Request
from sidecar.speculative.training.budget import TrainingBudget
from sidecar.speculative.training.examples import Example, RolloutLog, batch_arrays, packed
from sidecar.speculative.training.folder import SavedHead, config_to_save, saved_steps
from sidecar.speculative.training.lesson import Lesson

_MOST_PASSES = 4  # over a lesson's rollouts; it would learn them by heart
_LEAST_STEPS = 8  # fewer would not repay a lesson's copies of the weights
_FIRST_SECONDS = 1.0  # the first lesson also compiles and loads kernels
_WARMUP_STEPS = 4
_DECAY_SHARE = 0.7  # of a lesson, over which its learning rate falls to 0
_YOUNG_STEPS, _LEAST_RATE = 250, 0.1  # then the rate falls with the root of the head's age
_SHALLOW_STEPS = 2000  # until then few drafts get far, so it trains at one depth less
_JUDGED_BATCHES = 16


class HeadTrainer:
    """Gives the head lessons, between two steps on the core's thread, while the cache is valid."""

    def __init__(
        self,
        config: EngineConfig,
        resolved: ResolvedConfig,
        head: DraftHead,
        on_learnt: Callable[[], None],
    ) -> None:
        drafts = resolved.speculation
        assert drafts
        self._head, self._depth, self._device = head, drafts.max_size, resolved.device
        self._size, self._on_learnt = BATCH_TOKENS[self._device.type], on_learnt
        self._obstacle = why_untrainable(config, head.spec)
        self._config_json = config_to_save(config, head.spec, head.target.model.spec)
        self._logger = engine_logger(config.log_level)
        self._rollouts, self._budget = RolloutLog(), TrainingBudget(drafts.training_share)
        self._random = np.random.default_rng(0)
        self.age = saved_steps(drafts.checkpoint) if drafts.checkpoint else 0  # in steps
        self._is_published = bool(drafts.checkpoint) and not is_ours(head.spec)
        self._total = _nothing()
        self._least_seconds = _FIRST_SECONDS  # of a lesson at a handover; less is saved up

    def note(self, request: Request) -> None:
        """One that has finished."""
        if not self._obstacle:
            self._rollouts.add(request)
            self._budget.note_sample(request.num_generated, request.draft_counts.accepted)

    def train_in_share(self, pool: PagePool) -> None:
        """Before the cache is emptied. A failure is only logged."""
        if self._rollouts and (seconds := self._budget.seconds_due()) > self._least_seconds:
            try:
                result = self._lesson(pool, seconds)
            except EngineStateError as problem:
                self._logger.warning("%s", problem)
                result = _nothing()
            self._budget.charge(result["agreement"] or 0.0)
        self._rollouts.clear()

    def train(self, pool: PagePool, seconds: float) -> DraftTraining:
        if self._obstacle:
            raise RequestError(self._obstacle)
        with self._budget.standing_still():
            result = self._lesson(pool, seconds)
        if not result["steps"]:
            raise EngineStateError(
                "no rollout is cached for the head to learn from; generate first, and train before "
                "the next release, update or flush"
            )
        return result

    def snapshot(self) -> SavedHead:
        """From the copy on the host, which is there during a release too."""
        self._head.back_up()
        store, backup = self._head.store, self._head.backup
        tensors = {name: backup.read(store.tensors[name]) for name in store.names.parts}
        return SavedHead(self._config_json, tensors, self.age)

    def state(self) -> dict[str, Any]:
        return {**self._total, "share": self._budget.share}

    def _lesson(self, pool: PagePool, seconds: float) -> DraftTraining:
        started, result, failure = perf_counter(), _nothing(), None
        if not (examples := self._rollouts.examples(pool, self._size)):
            return result
        try:
            # Autograd's own thread may be busy with the trainer's backward pass.
            with torch.autograd.set_multithreading_enabled(False):
                self._learn(examples, started + seconds, result)
        except Exception as problem:  # its traceback would keep the lesson's memory
            failure = f"{type(problem).__name__}: {problem}"
        empty_cache(self._device)
        result["seconds"] = perf_counter() - started
        self._total["seconds"] += result["seconds"]
        if failure:
            raise EngineStateError(f"the draft head stays as it was, as training failed: {failure}")
        self.age += result["steps"]
        self._total["steps"] += result["steps"]
        self._total["tokens"] += result["tokens"]
        self._total["agreement"] = result["agreement"] or self._total["agreement"]
        self._on_learnt()
        self._logger.info("trained the draft head: %s", result)
        return result

    def _learn(self, examples: list[Example], deadline: float, result: DraftTraining) -> None:
        is_shallow = self.age < _SHALLOW_STEPS and not self._is_published
        lesson = Lesson(self._head, min(self._depth, TRAINED_DEPTH - is_shallow))
        most_tokens = _MOST_PASSES * sum(each.num_scored for each in examples)
        judged: deque[tuple[float, int]] = deque(maxlen=_JUDGED_BATCHES)
        started = now = perf_counter()
        progress, fastest = 0.0, math.inf  # the first step may also load kernels
        for batch, is_fresh in self._batches(examples):
            inputs = upload(batch_arrays(batch, self._size), self._device)
            agreement = lesson.step(inputs, self._rate(result["steps"], progress))
            count = sum(each.num_scored for each in batch)
            result["steps"] += 1
            result["tokens"] += count
            if is_fresh:
                judged.append((agreement, count))
            before, now = now, perf_counter()
            fastest = min(fastest, now - before)
            if result["steps"] > 1 and now + fastest > deadline:
                break
            passed = (now - started) / (deadline - started) if now < deadline else 1
            progress = max(passed, result["tokens"] / most_tokens)
        self._least_seconds = _LEAST_STEPS * fastest
        self._head.update(lesson.weights().items())
        if judged:
            agreement, count = map(sum, zip(*judged, strict=True))
            result["agreement"] = agreement / count

    def _batches(self, examples: list[Example]) -> Iterator[tuple[list[Example], bool]]:
        """Shuffled, with the fresh ones first. Each comes with whether all of it is fresh."""
        for _ in range(_MOST_PASSES):
            order = [examples[each] for each in self._random.permutation(len(examples))]
            order.sort(key=lambda each: each.start in each.rollout.learnt)
            for batch in packed(order, self._size):
                yield batch, not any(each.start in each.rollout.learnt for each in batch)
                for each in batch:
                    each.rollout.learnt.add(each.start)

    def _rate(self, step: int, progress: float) -> float:
        """As a share of the optimizers' own."""
        age = max((self.age + step) / _YOUNG_STEPS, 1)
        peak = _LEAST_RATE if self._is_published else max(age**-0.5, _LEAST_RATE)
        return peak * min((step + 1) / _WARMUP_STEPS, 1, (1 - progress) / _DECAY_SHARE)


def _nothing() -> DraftTraining:
    return DraftTraining(steps=0, tokens=0, seconds=0.0, agreement=None)
