"""The half of an engine that has the device: in the caller's process, or in a server's worker."""

import os
import threading
import time
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any, get_args

import msgspec

from sidecar.config import PAGE_SIZE, EngineConfig
from sidecar.core.adapter_loader import AdapterLoader
from sidecar.core.core_thread import CoreThread
from sidecar.core.engine_core import EngineCore
from sidecar.core.request_factory import RequestFactory
from sidecar.core.weight_updater import WeightUpdater
from sidecar.errors import EngineStateError, RequestError
from sidecar.memory.residency import parse_tags
from sidecar.models.unpaged import UnpagedSpec
from sidecar.notices import engine_logger, warn
from sidecar.protocol import control, weights
from sidecar.protocol.call import Call
from sidecar.protocol.generate import EngineRequest
from sidecar.protocol.outputs import Sink
from sidecar.protocol.replicas import Relabel
from sidecar.runner.resolved_config import ResolvedConfig
from sidecar.version import __version__
from sidecar.weights.checkpoint.model_files import ModelFiles


class Backend:
    """Takes requests and calls from any thread, and has the core's thread serve them."""

    def __init__(
        self,
        config: EngineConfig,
        files: ModelFiles,
        resolved: ResolvedConfig,
        requests: RequestFactory,
    ) -> None:
        started = time.perf_counter()
        self._config, self.resolved, self.requests = config, resolved, requests
        self.log = engine_logger(config.log_level)
        try:
            self.core = CoreThread(partial(EngineCore, config, resolved, files.checkpoint))
        except BaseException as problem:
            resolved.ranks.close(f"rank 0 could not start: {problem}")
            raise
        self._updater = WeightUpdater(self.core, config, resolved, self.log)
        self._adapters = AdapterLoader(self.core)
        self._model_path = config.model_path

        try:
            self._adapters.load_at_start(config)
            self._has_graphs = self.core.call(lambda core: bool(core.executor.runner.graphs))
            if resolved.max_graph_rows and not self._has_graphs:
                warn(
                    "the model's layers make the host wait for the GPU, so it runs without CUDA "
                    "graphs, and slowly; disable_cuda_graph=True silences this"
                )
            self._warn_if_unpaged()
            capacity = self._state()["max_total_num_tokens"]
            seconds = time.perf_counter() - started
            self.log.info(
                "%s is ready on %s in %s, with %d tokens of KV, after %.1f s",
                config.model_path, resolved.device, resolved.dtype, capacity, seconds,
            )  # fmt: skip
            if config.max_total_tokens and capacity + PAGE_SIZE <= config.max_total_tokens:
                warn(f"max_total_tokens is {config.max_total_tokens}, but only {capacity} fit")
        except BaseException:
            self.close()
            raise

    def _warn_if_unpaged(self) -> None:
        spec, tried = self.resolved.spec, self.core.call(lambda core: core.executor.unpaged)
        if tried and isinstance(spec, UnpagedSpec) and spec.why_not_paged:
            again = "" if tried.decoder.has_cache else ", all of it again for each token"
            warn(
                f"{spec.why_not_paged}. So it runs slowly: one sequence at a time{again}, with no "
                f"prefix cache and context_length={self.resolved.context_length}. "
                'model_impl="unpaged" silences this'
            )

    def checking(self) -> AbstractContextManager[None]:
        """Here, no other rank waits to hear of a refusal."""
        return nullcontext()

    def submit(self, requests: list[EngineRequest], sink: Sink) -> Future[threading.Thread]:
        self.log.debug("taking %d samples", len(requests))
        made = [self.requests.make(each, sink) for each in requests]

        def take(core: EngineCore) -> threading.Thread:
            core.submit(made)
            return threading.current_thread()

        return self.core.post(take)

    def cancel(self, sink: Sink) -> None:
        self.core.tell(lambda core: core.cancel(sink))

    def call(self, call: Call[Any]) -> Any:
        match call:
            case control.GetServerInfo():
                return self._info()
            case control.ResumeMemoryOccupation():
                warning = self.core.call(lambda core: core.resume(parse_tags(call.tags)))
                return warn(warning) if warning else None
            case control.Shutdown():
                return self.close()
            case control.SaveDraftHead(folder):
                return self.core.call(lambda core: core.head_trainer.snapshot()).write(folder)
            case weights.AdapterCall():
                return self._adapters.call(call)
            case weights.UpdateWeightsFromDisk():
                message = self._updater.from_disk(call)
                self._model_path, state = os.fspath(call.model_path), self._state()
                count = state["num_running_reqs"] + state["num_waiting_reqs"]
                return weights.DiskStatus(success=True, message=message, num_paused_requests=count)
        if isinstance(call, weights.WeightCall | weights.ModelCall | Relabel):
            return self._updater.call(call)
        return self.core.call(partial(_steer, call))

    def _state(self) -> dict[str, Any]:
        return self.core.call(EngineCore.state)

    def _info(self) -> dict[str, Any]:
        resolved, state = self.resolved, self._state()
        return msgspec.structs.asdict(self._config) | {
            "model_path": self._model_path,
            "is_embedding": not resolved.generates,
            "tokenizer_path": self._config.tokenizer_path or self._config.model_path,
            "device": str(resolved.device),
            "dtype": str(resolved.dtype).removeprefix("torch."),
            "attention_backend": resolved.backend,
            "context_length": resolved.context_length,
            "page_size": PAGE_SIZE,
            "max_running_requests": resolved.num_req_slots,
            "chunked_prefill_size": resolved.chunk_tokens,
            "cuda_graph_max_bs": resolved.max_graph_rows * self._has_graphs,
            "max_lora_rank": resolved.lora and resolved.lora.max_rank,
            "max_loras_per_batch": resolved.lora and resolved.lora.num_slots,
            "max_total_num_tokens": state["max_total_num_tokens"],
            "weight_version": state["weight_version"],
            "precision": state["precision"],
            "internal_states": [state],
            "version": __version__,
        }

    def stop(self) -> None:
        """Safe from a finalizer, on any thread and in a forked child."""
        self.core.stop()

    def close(self) -> None:
        self.core.require_other_thread()
        self.stop()
        self._updater.leave_all_groups()

    def fail_waiting_calls(self, error: Exception) -> None:
        with suppress(EngineStateError):
            self.core.tell(lambda core: core.fail(error))


def _steer(call: Call[Any], core: EngineCore) -> Any:
    """Serve a call that needs nothing but the core, between two of its steps."""
    match call:
        case control.PauseGeneration(mode):
            if mode not in (modes := get_args(control.PauseMode)):
                raise RequestError(f"pause mode {mode!r} is not one of {modes}")
            return core.pause(mode)
        case control.ContinueGeneration():
            return core.continue_generation()
        case control.AbortRequest(rid, abort_all):
            if not (abort_all or (isinstance(rid, str) and rid)):
                raise RequestError("pass a rid as a string, or abort_all=True")
            return core.abort(None if abort_all else rid)
        case control.FlushCache():
            core.flush_cache()
            return "the cache was flushed"
        case control.ReleaseMemoryOccupation(tags):
            return core.release(parse_tags(tags))
        case control.StartProfile():
            return core.profiler.start(call)
        case control.StopProfile():
            return core.profiler.stop()
        case control.TrainDraftHead(seconds):
            return core.train_head(seconds)
        case control.Probe():
            return core.probe()
        case control.GetState():
            return core.state()
    raise TypeError(f"a backend does not serve {call.path()}")
