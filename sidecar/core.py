"""The owner of the scheduler and the device. One thread at a time may call it."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from sidecar.config import PAGE_SIZE, EngineConfig
from sidecar.errors import ConfigError, EngineStateError, RequestError, WeightUpdateError
from sidecar.memory.residency import KV_CACHE, WEIGHTS
from sidecar.messages import Sink, Submission
from sidecar.runner.logprobs import PromptScores
from sidecar.runner.replica import Replica
from sidecar.runner.runner import Step
from sidecar.runner.setup import Setup
from sidecar.scheduler.request import Request
from sidecar.scheduler.scheduler import Limits, Scheduler
from sidecar.text.detokenizer import StopWatcher
from sidecar.text.tokenizer import Tokenizer
from sidecar.weights.checkpoint import Checkpoint
from sidecar.weights.store import WeightStore
from sidecar.weights.update import NamedTensors, Update


class Core:
    def __init__(
        self,
        config: EngineConfig,
        setup: Setup,
        checkpoint: Checkpoint,
        tokenizer: Tokenizer | None,
    ) -> None:
        self._config, self._setup, self._tokenizer = config, setup, tokenizer
        is_dummy = config.load_format == "dummy"
        load = WeightStore.fill_randomly if is_dummy else partial(_load, checkpoint)
        self.replica = Replica(config, setup, load)
        self.weights = self.replica.weights
        self.scheduler = self._new_scheduler()
        self._requests: dict[str, Request] = {}  # all unfinished ones
        self._arrivals: list[Request] = []  # gathered between steps, to be ordered together
        self._in_flight: Step | None = None

    @property
    def has_work(self) -> bool:
        return bool(self._requests or self._in_flight)

    @property
    def is_drained(self) -> bool:
        """No request is under way, so the weights may change."""
        if self._in_flight or self.scheduler.running:
            return False
        return not (self.scheduler.waiting and self.scheduler.waiting.head[0].has_started)

    def submit(self, submissions: list[Submission], sink: Sink) -> None:
        """Take all of a call's samples or none."""
        self.replica.require_ready()
        for each in submissions:
            if each.rid in self._requests:
                raise RequestError(f"rid {each.rid!r} is in use by a running request")
            if len(each.prompt) > self.scheduler.capacity:
                raise RequestError(
                    f"a prompt has {len(each.prompt)} tokens, and the whole KV pool holds "
                    f"{self.scheduler.capacity}; raise max_total_tokens or mem_fraction_static"
                )
        requests = [Request(each, sink, self._stop_watcher(each)) for each in submissions]
        self._requests |= {request.rid: request for request in requests}
        self._arrivals += requests

    def step(self, admits_new: bool) -> None:
        """Launch the next batch, and then collect the one before, while the device works."""
        self._queue_arrivals()
        batch = self.scheduler.schedule(is_settled=not self._in_flight, admits_new=admits_new)
        launched = None
        if batch:
            self.replica.require_ready()
            if self.weights.round and (warning := self.weights.close_round()):
                self._tell_callers(UserWarning(warning))
            launched = self.replica.runner.launch(batch)
        self._settle()
        self._in_flight = launched

    def cancel(self, sink: Sink) -> None:
        """End the requests of a call that no longer listens."""
        self._abort(lambda request: request.sink is sink, "the caller left")

    def fail(self, error: Exception) -> None:
        """End every call with `error`, and start again from an empty cache."""
        self._tell_callers(error)
        self._requests, self._arrivals, self._in_flight = {}, [], None
        self.scheduler = self._new_scheduler()

    def flush_cache(self) -> tuple[bool, str]:
        self._settle()
        if self._requests:
            return (
                False,
                f"the cache was not flushed: {len(self._requests)} requests are unfinished",
            )
        self.scheduler.flush_cache()
        return True, "the cache was flushed"

    def release(self, tags: set[str]) -> None:
        self._settle()
        if self._requests:
            raise EngineStateError(
                f"cannot release memory while {len(self._requests)} requests are unfinished"
            )
        if tags & {WEIGHTS, KV_CACHE}:
            self.scheduler.flush_cache()
        self.replica.release(tags)

    def resume(self, tags: set[str]) -> str | None:
        try:
            return self.replica.resume(tags)
        finally:
            if self.replica.num_pages != self.scheduler.limits.num_pages:
                self.scheduler = self._new_scheduler()

    def update_weights(
        self, named_tensors: NamedTensors, is_partial: bool, version: str | None
    ) -> int:
        """Write on the calling thread and its stream, and return how many tensors changed."""
        if WEIGHTS in self.replica.memory.released:
            raise EngineStateError(
                'the weights are released; call resume_memory_occupation(["weights"]) first'
            )
        update = Update(self.weights)
        try:
            update.apply(named_tensors)
        finally:
            if update.written:
                self.scheduler.flush_cache()
                self.weights.wait_for_writes()
        if is_partial:
            self.weights.allow_gaps()
        if version is not None:
            self.weights.version = version
        return len(update.written)

    def state(self) -> dict[str, Any]:
        self._settle()
        pool, running = self.scheduler.pool, len(self.scheduler.running)
        return {
            "weight_version": self.weights.version,
            "released_tags": self.replica.memory.released,
            "num_running_reqs": running,
            "num_waiting_reqs": len(self._requests) - running,
            "max_total_num_tokens": self.scheduler.capacity,
            "num_used_tokens": (pool.num_pages - pool.num_available) * PAGE_SIZE,
            "num_cached_tokens": pool.num_cached * PAGE_SIZE,
        }

    def close(self) -> None:
        self.fail(EngineStateError("the engine was shut down"))
        self.replica.close()

    def _new_scheduler(self) -> Scheduler:
        setup = self._setup
        return Scheduler(
            Limits(
                num_pages=self.replica.num_pages,
                num_seats=setup.num_seats,
                context_length=setup.context_length,
                chunk_tokens=setup.chunk_tokens,
                shares_prefixes=not self._config.disable_radix_cache,
            )
        )

    def _stop_watcher(self, submission: Submission) -> StopWatcher | None:
        if not (submission.params.stop and self._tokenizer):
            return None
        # A stop string may name a special token, even if the reply's text skips those.
        decode = partial(self._tokenizer.decode, skip_special=False, space_special=False)
        return StopWatcher(decode, submission.prompt, submission.params.stop)

    def _queue_arrivals(self) -> None:
        if self._arrivals:
            self.scheduler.add(self._arrivals)
            self._arrivals = []

    def _abort(self, is_chosen: Callable[[Request], bool], message: str) -> None:
        self._settle()
        self._queue_arrivals()
        if chosen := [request for request in self._requests.values() if is_chosen(request)]:
            self.scheduler.abort(chosen, {"type": "abort", "message": message})
            for request in chosen:
                self._report(request)

    def _settle(self) -> None:
        """Wait for the step in flight, and give its results to their requests."""
        step, self._in_flight = self._in_flight, None
        if step is None:
            return
        try:
            self._collect(step)
        except Exception as problem:
            self.fail(fault(problem))
            raise

    def _collect(self, step: Step) -> None:
        step.wait()
        for scores in step.prompt_scores:
            self._collect_prompt_scores(scores)
        for requests, block in step.alternatives:
            for request, row in zip(requests, block.read(), strict=True):
                request.alternatives.append(row)
        version = self.weights.version
        for request, (token, logprob) in zip(step.samplers, step.samples.tolist(), strict=True):
            if request.finish_reason:
                continue  # it met a stop token while this step was already on its way
            if math.isfinite(logprob):
                reason = request.append(int(token), logprob, version)
            else:
                request.sink(_not_finite(request))
                reason = {"type": "abort", "message": "the logits were not finite"}
            if reason:
                self.scheduler.finish(request, reason)
                self._report(request)
            elif request.stream and request.num_generated % request.params.stream_interval == 0:
                self._report(request)

    def _collect_prompt_scores(self, scores: PromptScores) -> None:
        logprobs = scores.logprobs.tolist()
        alternatives = scores.block.read() if scores.block else []
        for request in scores.requests:
            request.prompt_logprobs += logprobs
            request.prompt_alternatives += alternatives
            if not math.isfinite(sum(logprobs)):
                request.sink(_not_finite(request))

    def _report(self, request: Request) -> None:
        if request.finish_reason:
            del self._requests[request.rid]
        request.report(self.weights.version)

    def _tell_callers(self, problem: Exception) -> None:
        for sink in _unique(request.sink for request in self._requests.values()):
            sink(problem)


def fault(cause: Exception) -> EngineStateError:
    error = EngineStateError(f"the engine failed in a step: {type(cause).__name__}: {cause}")
    error.__cause__ = cause
    return error


def _unique(sinks: Iterable[Sink]) -> Iterable[Sink]:
    return {id(sink): sink for sink in sinks}.values()


def _not_finite(request: Request) -> RequestError:
    return RequestError(
        f"the model's logits for request {request.rid!r} are NaN or infinite; "
        "its weights have diverged, or its activations overflow this dtype"
    )


def _load(checkpoint: Checkpoint, weights: WeightStore) -> None:
    try:
        Update(weights).apply(checkpoint.tensors())
    except WeightUpdateError as problem:
        raise ConfigError(f"{checkpoint.path!r} does not fit its config: {problem}") from None
    if weights.invalid:
        raise ConfigError(f"{checkpoint.path!r} lacks tensors. {weights.name_invalid()}")
    weights.mark_as_initial()
