"""The engine's loop: schedule a step, launch it, and collect the one before."""

from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from time import perf_counter_ns
from typing import Any, cast

from sidecar.config import PAGE_SIZE, EngineConfig
from sidecar.core.totals import Totals
from sidecar.core.weight_manager import WeightManager
from sidecar.errors import EngineStateError, NotFlushed, RequestError, StepFault
from sidecar.kv_cache.page_pool import pages_for
from sidecar.memory.residency import CUDA_GRAPH, KV_CACHE, WEIGHTS
from sidecar.notices import engine_logger
from sidecar.protocol.control import DraftTraining
from sidecar.protocol.generate import EngineRequest
from sidecar.protocol.outputs import EngineOutput, FinishReason, Sink
from sidecar.protocol.sampling_params import SamplingParams
from sidecar.runner.executor import Executor
from sidecar.runner.profiler import Profiler
from sidecar.runner.resolved_config import ResolvedConfig
from sidecar.runner.step import Step
from sidecar.scheduler.attention_groups import GroupSchedulers
from sidecar.scheduler.request import Request
from sidecar.scheduler.scheduler import Scheduler, SchedulerConfig
from sidecar.scheduler.unfinished import UnfinishedRequests
from sidecar.speculative.speculator import Speculator
from sidecar.speculative.training.trainer import HeadTrainer
from sidecar.weights.checkpoint.reader import Checkpoint
from sidecar.weights.store import WeightStore


class EngineCore:
    """Owns the requests, the scheduler and the device. One thread at a time may call it."""

    def __init__(
        self, config: EngineConfig, resolved: ResolvedConfig, checkpoint: Checkpoint
    ) -> None:
        self._config, self._resolved, self._ranks = config, resolved, resolved.ranks
        load = partial(checkpoint.load_into, resolved.rounding)
        is_dummy = config.load_format == "dummy"
        self._speculator = speculator = Speculator(resolved) if resolved.speculation else None
        self.executor = Executor(
            config,
            resolved,
            WeightStore.fill_randomly if is_dummy else load,
            speculator.make_runner if speculator else None,
        )
        self.weights = self.executor.weights
        self.scheduler = self._new_scheduler()
        self._trainer = None
        if speculator and (head := self.executor.draft_head):
            self._trainer = HeadTrainer(config, resolved, head, speculator.try_again)
        self._requests = UnfinishedRequests()
        self._arrivals: dict[Request, None] = {}  # gathered between steps, to be ordered together
        self._in_flight: Step | None = None
        self._is_paused = False
        self._eos_ids: frozenset[int] = frozenset()  # of the last checkpoint sent as an update
        self.weight_manager = WeightManager(
            self.executor, self._ranks, self._forget_old_weights, self._end_users_of_lost_adapters
        )
        self._totals = Totals()
        self.profiler = Profiler(resolved.device)

    @property
    def has_work(self) -> bool:
        return bool(self._in_flight or (self._requests and not self._is_held))

    @property
    def is_drained(self) -> bool:
        """Whether no queued request is under way, so that the weights may change."""
        is_busy = self.scheduler.running or self.scheduler.waiting
        return not self._in_flight and (self._is_held or not is_busy)

    @property
    def head_trainer(self) -> HeadTrainer:
        if not self._trainer:
            raise RequestError('there is no draft head without speculative_algorithm="EAGLE"')
        return self._trainer

    @property
    def _is_held(self) -> bool:
        return self._is_paused or self.weight_manager.is_update_open

    def submit(self, requests: list[Request]) -> None:
        """Take all of a call's samples or none. While paused, they wait whatever the state."""
        self._ranks.require_alive()
        if not self._is_paused:
            self._require_runnable()
        for each in requests:
            if each.rid in self._requests:
                raise RequestError(f"rid {each.rid!r} is in use by a running request", "rid")
            if each.prompt_len > self.scheduler.capacity:
                raise RequestError(self._too_long(each.prompt_len), "prompt")
            if each.embeds is not None and self.executor.unpaged:  # a server's frontend cannot know
                raise RequestError("an unpaged decoder needs token ids, not input_embeds")
            if each.adapter:
                each.adapter_slot = self.weight_manager.adapters(RequestError).slot_of(each.adapter)
        for each in requests:
            each.add_eos_ids(self._eos_ids)
            self._requests.add(each)
            self._arrivals[each] = None
        if self._speculator:
            self._speculator.join(requests)

    def queue_arrivals(self) -> None:
        if self._arrivals:
            self.scheduler.add(self._arrivals)
            self._arrivals = {}

    def step(self) -> None:
        """Launch the next batch, and then collect the one before, while the device works."""
        started = perf_counter_ns()
        if self.executor.is_runner_lost:  # the trainer's adapter needs other graphs
            self._drop_all_kv()
            self.executor.release({KV_CACHE, CUDA_GRAPH})
            self.resume({KV_CACHE})
        if self.executor.catch_up_with_weights():
            self._drop_all_kv()
        speculator, scheduler = self._speculator, cast(Scheduler, self.scheduler)  # if it has one
        if speculator and speculator.plan(scheduler):
            self._collect()
        batch = self.scheduler.schedule(can_preempt=not self._in_flight)
        launched = None
        if batch:
            self.executor.require_ready()
            if not self._map_pages():
                return
            if self.weights.versions.is_open:
                self.weights.versions.close()
            self.profiler.before_step()
            with self._ranks.in_step():
                if speculator:
                    launched = speculator.launch(batch, scheduler, self._collect)
                else:
                    launched = self.executor.runner.launch(batch, self._collect)
        self._collect()
        self._in_flight = launched
        self.profiler.after_step()
        self._count_time_since(started)

    def probe(self) -> bool:
        """Show that a step works. An engine that is busy, held or being updated is left alone."""
        self._ranks.require_alive()
        self._collect()
        is_changing = self.weights.versions.is_open or self.weights.invalid
        if self._requests or self._is_held or self.executor.memory.released or is_changing:
            return False
        reports: list[EngineOutput | Exception] = []
        params = SamplingParams(max_new_tokens=int(self._resolved.generates), temperature=0.0)
        self.submit([Request(EngineRequest("health", array("i", [0]), params, 0), reports.append)])
        self.queue_arrivals()
        totals, self._totals = self._totals, Totals()
        try:
            while self.has_work:
                self.step()
        except Exception as problem:
            self.fail(fault(problem))
        self._totals = totals
        if isinstance(reports[0], Exception):
            raise StepFault(str(reports[0]))
        return True

    def cancel(self, sink: Sink) -> None:
        """End the requests of a call that no longer listens."""
        self._end(self._requests.find(sink), _aborted("the caller left"))

    def abort(self, rid: str | None) -> int:
        """End the requests that `rid` stands for, or all, and return how many they were."""
        chosen = self._requests if rid is None else self._requests.find(rid)
        return self._end(chosen, _aborted("aborted by abort_request"))

    def fail(self, error: Exception) -> None:
        """End every call with `error`, and start again from an empty cache."""
        for sink in dict.fromkeys(request.sink for request in self._requests):
            sink(error)
        if self._speculator:
            self._speculator.leave(self._requests)
        for request in self._requests:
            self._totals.add_request(request, is_last=True)
        self._requests, self._arrivals, self._in_flight = UnfinishedRequests(), {}, None
        self.scheduler = self._new_scheduler()

    def take_back(self) -> None:
        """Tidy up after another thread borrowed the core, as Ctrl-C may have cut its update."""
        if self.weights.versions.is_open:
            self._forget_old_weights()
            self._end_users_of_lost_adapters()

    def pause(self, mode: str) -> None:
        self._collect()
        self._is_paused = True
        if mode == "abort":
            self._end(self._requests, _aborted("aborted by pause_generation"))
        elif mode == "retract":
            self.scheduler.retract()

    def continue_generation(self) -> None:
        """End a pause, unless the waiting requests could not run and would be lost."""
        if self._requests:
            self._require_runnable()
        self._is_paused = False

    def add_eos_ids(self, ids: frozenset[int]) -> None:
        """Stop at these ids too, also in the requests that are already here."""
        changed = [each for each in self._requests if each.add_eos_ids(ids)]
        if changed:
            self.scheduler.retract()  # the sampler has a copy of each running request's stops
        self._eos_ids = ids

    def flush_cache(self) -> None:
        self._collect()
        if (count := len(self._requests)) and not self._is_held:
            raise NotFlushed(f"the cache was not flushed: {count} requests are unfinished")
        self.train_head_in_share()
        self.scheduler.flush_cache()

    def train_head(self, seconds: float) -> DraftTraining:
        self._collect()
        return self.head_trainer.train(self.scheduler.pools[0], seconds)

    def train_head_in_share(self) -> None:
        """Before the cache is emptied, which has the rollouts' hidden states."""
        if self._trainer:
            self._trainer.train_in_share(self.scheduler.pools[0])

    def release(self, tags: set[str]) -> None:
        self._collect()
        if self._requests and not self._is_paused:
            raise EngineStateError(
                f"cannot release memory while {len(self._requests)} requests are unfinished; "
                "wait for them, or call pause_generation() first"
            )
        if KV_CACHE in tags:
            self.scheduler.retract()
        if tags & {WEIGHTS, KV_CACHE}:
            self.train_head_in_share()
            self.scheduler.flush_cache()
        if KV_CACHE in tags:
            self.scheduler.resize(self.executor.num_pages)  # so it fills from its start again
        self.executor.release(tags)

    def resume(self, tags: set[str]) -> str | None:
        if self.executor.is_runner_lost:  # the new one has a new pool, whichever tags come back
            self._drop_all_kv()
        had = self.executor.num_pages
        try:
            return self.executor.resume(tags)
        finally:
            if self.executor.num_pages != had:
                self.scheduler.resize(self.executor.num_pages)
                most = self.scheduler.capacity
                too_long = [each for each in self._requests if len(each.tokens) > most]
                self._end(too_long, self._outgrown)

    def state(self) -> dict[str, Any]:
        if self._in_flight:  # the wait for it is part of its time
            started = perf_counter_ns()
            self._collect()
            self._count_time_since(started)
        pools, running = self.scheduler.pools, len(self.scheduler.running)
        return {
            "weight_version": self.weights.version,
            "precision": self.executor.current_precision(),
            "released_tags": self.executor.memory.released,
            "is_paused": self._is_paused,
            "is_update_open": self.weight_manager.is_update_open,
            "num_running_reqs": running,
            "num_waiting_reqs": len(self._requests) - running,
            "max_total_num_tokens": sum(x.num_pages for x in pools) * PAGE_SIZE,
            "num_used_tokens": sum(x.num_pages - x.num_available for x in pools) * PAGE_SIZE,
            "num_cached_tokens": sum(x.num_cached for x in pools) * PAGE_SIZE,
            "lora_adapters": self.weight_manager.loaded_adapters(),
            "draft_training": self._trainer and self._trainer.state(),
            "totals": self._totals.read(self._requests),
        }

    def close(self) -> None:
        self.fail(EngineStateError("the engine was shut down"))
        self.profiler.close()
        self.executor.close()

    def _map_pages(self) -> bool:
        """Give the scheduled pages memory. If someone took it, start again with a smaller pool."""
        growth, resolved = self.executor.growth, self._resolved
        for_drafts = resolved.max_rows if self._speculator else 0  # they take theirs later
        peak = max(each.peak for each in self.scheduler.pools) + for_drafts
        try:
            growth.cover(min(peak, self.scheduler.config.num_pages))
            return True
        except EngineStateError as problem:
            taken = f"memory was taken since the resume, before the KV pool had filled ({problem})"
        self._drop_all_kv()
        if growth.num_mapped < pages_for(resolved.context_length):  # samples would be cut short
            self.fail(EngineStateError(f"{taken}. Free it, and call again"))
            return False
        self.scheduler.resize(growth.num_mapped)
        engine_logger(self._config.log_level).warning(
            "%s. Until the next release it has %d tokens", taken, growth.num_mapped * PAGE_SIZE
        )
        return False

    def _count_time_since(self, started: int) -> None:
        counts = len(self.scheduler.running), len(self._requests)
        self._totals.add_step(perf_counter_ns() - started, *counts)

    def _drop_all_kv(self) -> None:
        self._collect()
        self.scheduler.retract()
        self.scheduler.flush_cache()

    def _forget_old_weights(self) -> None:
        self.scheduler.flush_cache()
        for request in self._requests:
            request.forget_partial_prompt_scores()

    def _end_users_of_lost_adapters(self) -> None:
        known = {None, *self.weight_manager.loaded_adapters()}
        if lost := [request for request in self._requests if request.adapter not in known]:
            self._end(lost, _aborted("its adapter was unloaded"))

    def _require_runnable(self) -> None:
        """An open update cannot end before the weights are complete."""
        if self.weight_manager.is_update_open:
            self.executor.require_resident()
        else:
            self.executor.require_ready()

    def _new_scheduler(self) -> Scheduler | GroupSchedulers:
        resolved = self._resolved
        config = SchedulerConfig(
            num_pages=self.executor.num_pages,
            num_req_slots=resolved.num_req_slots,
            context_length=resolved.context_length,
            chunk_tokens=resolved.chunk_tokens,
            shares_prefixes=not (self._config.disable_radix_cache or resolved.needs_whole_prompts),
            splits_prompts=not resolved.needs_whole_prompts,
            mixes_chunks=self._config.enable_mixed_chunk,
            layout=resolved.cache_layout,
            num_states=resolved.num_states,
            longest_span=resolved.longest_span,
        )
        on_leave = self.executor.collect_routes if resolved.records_routes else None
        if (groups := resolved.attention_groups) > 1:
            return GroupSchedulers(config, groups, on_leave)
        return Scheduler(config, on_leave)

    def _too_long(self, num_tokens: int) -> str:
        return (
            f"a prompt has {num_tokens} tokens, and the whole KV pool holds "
            f"{self.scheduler.capacity}; raise max_total_tokens or mem_fraction_static"
        )

    def _outgrown(self, request: Request) -> FinishReason:
        if request.num_generated:
            return request.length_reason()
        return {"type": "abort", "message": self._too_long(request.prompt_len)}

    def _end(self, chosen: Iterable[Request], reason: Callable[[Request], FinishReason]) -> int:
        self._collect()
        reasons = {each: reason(each) for each in chosen if not each.finish_reason}
        with self._failing_all_on_error():
            self.scheduler.abort(reasons)
            for request in reasons:
                self._arrivals.pop(request, None)
                self._report(request)
        return len(reasons)

    def _collect(self) -> None:
        """Wait for the step in flight, and give its results to their requests."""
        step, self._in_flight = self._in_flight, None
        if step is None:
            return
        with self._failing_all_on_error():
            with self._ranks.in_step():
                outcomes = step.collect(self.weights.version)
            for request, reason in outcomes:
                if reason:
                    self.scheduler.finish(request, reason)
                self._report(request)

    @contextmanager
    def _failing_all_on_error(self) -> Iterator[None]:
        """Otherwise a request that is half ended would leave its call waiting for ever."""
        try:
            yield
        except Exception as problem:
            self.fail(fault(problem))
            raise

    def _report(self, request: Request) -> None:
        # First, so that if it raises, its call is failed.
        request.report(self.weights.version, self.executor.precision)
        if request.finish_reason:
            self._requests.remove(request)
            if self._speculator:
                self._speculator.leave([request])
            if self._trainer:
                self._trainer.note(request)
            self._totals.add_request(request, is_last=not self._requests)


def fault(cause: Exception) -> StepFault:
    if isinstance(cause, StepFault):
        return cause
    error = StepFault(f"the engine failed in a step: {type(cause).__name__}: {cause}")
    error.__cause__ = cause
    return error


def _aborted(message: str) -> Callable[[Request], FinishReason]:
    return lambda request: {"type": "abort", "message": message}
