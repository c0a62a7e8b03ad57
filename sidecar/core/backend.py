"""The half of an engine that has the device: in the caller's process, or in a server's worker."""

import os
import pkgutil
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec

from sidecar.config import PAGE_SIZE, EngineConfig
from sidecar.core.adapter_loader import AdapterLoader, max_lora_rank
from sidecar.core.core_thread import CoreThread
from sidecar.core.engine_core import EngineCore
from sidecar.core.weight_updater import WeightUpdater
from sidecar.distributed.group import Group
from sidecar.distributed.links import Links
from sidecar.distributed.orders import ORDERS
from sidecar.errors import ConfigError, EngineStateError, RequestError, suggest
from sidecar.memory.residency import parse_tags
from sidecar.notices import engine_logger, warn
from sidecar.protocol.generate import EngineRequest, Sink
from sidecar.protocol.parsing import parse_options
from sidecar.runner.profiler import ProfileOptions
from sidecar.runner.resolve import resolve
from sidecar.runner.resolved_config import ResolvedConfig
from sidecar.scheduler.request import Request
from sidecar.tensor_parallel.processes import start_ranks
from sidecar.text.grammar import GrammarCompiler
from sidecar.text.stop_strings import StopChecker
from sidecar.version import __version__
from sidecar.weights.checkpoint.model_files import ModelFiles

_PAUSE_MODES = ("abort", "retract", "in_place")


class Backend:
    """Any thread may call it. Apart from `submit` and `cancel`, it takes and gives plain data."""

    def __init__(self, config: EngineConfig, files: ModelFiles, links: Links | None = None) -> None:
        """With `links`, the other ranks are there already."""
        started = time.perf_counter()
        self._config, self._tokenizer = config, files.tokenizer
        self._processors = _import_processors(config.custom_logit_processors)
        self._grammars = GrammarCompiler(files.tokenizer, files.spec.vocab_size, files.eos_ids)
        self.log = engine_logger(config.log_level)
        self.resolved = resolved = _lead(config, files, links)
        try:
            self.core = CoreThread(partial(EngineCore, config, resolved, files.checkpoint))
        except BaseException as problem:
            resolved.ranks.close(f"rank 0 could not start: {problem}")
            raise
        resolved.ranks.when_failed(self._fail_waiting_calls)
        self.updater = WeightUpdater(self.core, config, resolved, self.log)
        self.adapters = AdapterLoader(self.core)
        self._model_path = config.model_path

        try:
            self.adapters.load_at_start(config)
            self._has_graphs = self.core.call(lambda core: core.executor.runner.has_graphs)
            if resolved.max_graph_rows and not self._has_graphs:
                warn(
                    "the model's layers make the host wait for the GPU, so it runs without CUDA "
                    "graphs, and slowly; disable_cuda_graph=True silences this"
                )
            capacity = self.state()["max_total_num_tokens"]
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

    def attending(self) -> AbstractContextManager[None]:
        """The scope in which a call is checked. Here, no other rank waits to hear of a refusal."""
        return nullcontext()

    def submit(self, engine_requests: list[EngineRequest], sink: Sink) -> Future[threading.Thread]:
        self.log.debug("taking %d samples", len(engine_requests))
        requests = [self._new_request(each, sink) for each in engine_requests]

        def take(core: EngineCore) -> threading.Thread:
            core.submit(requests)
            return threading.current_thread()

        return self.core.post(take)

    def cancel(self, sink: Sink) -> None:
        self.core.tell(lambda core: core.cancel(sink))

    def pause(self, mode: str) -> None:
        if mode not in _PAUSE_MODES:
            raise RequestError(f"pause mode {mode!r} is not one of {_PAUSE_MODES}")
        self.core.call(partial(EngineCore.pause, mode=mode))

    def go_on(self) -> None:
        self.core.call(EngineCore.go_on)

    def abort(self, rid: str | None, abort_all: bool) -> int:
        if not (abort_all or (isinstance(rid, str) and rid)):
            raise RequestError("pass a rid as a string, or abort_all=True")
        return self.core.call(partial(EngineCore.abort, rid=None if abort_all else rid))

    def begin_update(self, selector: str) -> str:
        if selector != "all":
            raise RequestError(f"selector must be 'all', not {selector!r}")
        with self.core.borrow() as core:
            core.weight_manager.begin_update()
        return "the weight update is open"

    def end_update(self, is_partial: bool) -> str:
        version = self.core.call(lambda core: core.weight_manager.end_update(is_partial))
        return f"weight version {version} is complete"

    def update_from_disk(self, path: Any, load_format: Any, version: Any) -> tuple[str, int]:
        message = self.updater.from_disk(path, load_format, version)
        self._model_path = os.fspath(path)
        state = self.state()
        return message, state["num_running_reqs"] + state["num_waiting_reqs"]

    def relabel(self, version: str) -> None:
        self.core.call(lambda core: core.weights.versions.label(version))

    def release(self, tags: Iterable[str] | None) -> None:
        self.core.call(partial(EngineCore.release, tags=parse_tags(tags)))

    def resume(self, tags: Iterable[str] | None) -> None:
        if warning := self.core.call(partial(EngineCore.resume, tags=parse_tags(tags))):
            warn(warning)

    def flush_cache(self) -> tuple[bool, str]:
        return self.core.call(EngineCore.flush_cache)

    def start_profile(self, arguments: dict[str, Any]) -> None:
        options = parse_options(arguments, ProfileOptions, "argument", RequestError)
        self.core.call(lambda core: core.profiler.start(options))

    def stop_profile(self) -> str:
        return self.core.call(lambda core: core.profiler.stop())

    def probe(self) -> bool:
        return self.core.call(EngineCore.probe)

    def state(self) -> dict[str, Any]:
        return self.core.call(EngineCore.state)

    def info(self) -> dict[str, Any]:
        resolved, state = self.resolved, self.state()
        return msgspec.structs.asdict(self._config) | {
            "model_path": self._model_path,
            "is_embedding": not resolved.generates,
            "tokenizer_path": self._config.tokenizer_path or self._config.model_path,
            "device": str(resolved.device),
            "dtype": str(resolved.dtype).removeprefix("torch."),
            "attention_backend": resolved.backend,
            "context_length": resolved.context_length,
            "max_running_requests": resolved.num_req_slots,
            "chunked_prefill_size": resolved.chunk_tokens,
            "cuda_graph_max_bs": resolved.max_graph_rows * self._has_graphs,
            "max_lora_rank": resolved.lora and resolved.lora.max_rank,
            "max_loras_per_batch": resolved.lora and resolved.lora.num_slots,
            "max_total_num_tokens": state["max_total_num_tokens"],
            "weight_version": state["weight_version"],
            "internal_states": [state],
            "version": __version__,
        }

    def stop(self) -> None:
        """Safe from a finalizer, on any thread and in a forked child."""
        self.core.stop()

    def close(self) -> None:
        self.core.require_other_thread()
        self.stop()
        self.updater.leave_all_groups()

    def _fail_waiting_calls(self) -> None:
        with suppress(EngineStateError):
            self.core.tell(EngineCore.fail_if_a_rank_is_lost)

    def _new_request(self, engine_request: EngineRequest, sink: Sink) -> Request:
        params, watcher = engine_request.params, None
        if params.stop and self._tokenizer:
            decode = self._tokenizer.decoder_for_stops(params.stop, params.skip_special_tokens)
            watcher = StopChecker(decode, engine_request.prompt_ids, params.stop)
        matcher = self._grammars.matcher(*grammar) if (grammar := params.grammar) else None
        return Request(
            engine_request, sink, watcher, matcher, self._processor(engine_request.processor)
        )

    def _processor(self, given: Any) -> Callable[..., Any] | None:
        if not isinstance(given, str):
            return given
        if given not in self._processors:
            raise RequestError(
                f"custom_logit_processor {given!r:.60} is not among the names registered at start "
                f"in custom_logit_processors{suggest(given, self._processors)}"
            )
        return self._processors[given]


def _lead(config: EngineConfig, files: ModelFiles, links: Links | None) -> ResolvedConfig:
    """Settle the arguments, and bring the other ranks so far that they can load."""
    if config.gather_prompts and not links:
        raise ConfigError("gather_prompts needs a process_group")
    is_split, lora_rank = links or config.tp_size > 1, max_lora_rank(config)
    resolved = resolve(config, files.spec, lora_rank, 0 if is_split else None)
    if not is_split:
        return resolved
    links, processes = (links, None) if links else start_ranks(config)
    if processes:
        links.when_failed(processes.end)
    links.send(ORDERS, [config, files.spec_sources, lora_rank])
    return replace(resolved, ranks=Group(links, resolved.device))


def _import_processors(paths: dict[str, str]) -> dict[str, Callable[..., Any]]:
    processors = {}
    for name, path in paths.items():
        try:
            found = pkgutil.resolve_name(path)
            processors[name] = found() if isinstance(found, type) else found
        except Exception as problem:
            raise ConfigError(f"cannot load the logit processor {path!r}: {problem!r}") from problem
        if not callable(processors[name]):
            raise ConfigError(f"the logit processor {path!r} is not callable")
    return processors
