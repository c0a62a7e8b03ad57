"""The public engine. It checks and shapes; the core does the work."""

import dataclasses
import os
import secrets
import time
import weakref
from collections.abc import Iterable, Mapping, Sequence
from contextlib import aclosing, closing
from functools import partial
from typing import Any, NamedTuple, Self

import msgspec
import torch

from sidecar.call import Call
from sidecar.config import PAGE_SIZE, EngineConfig
from sidecar.core import Core
from sidecar.errors import ConfigError, EngineStateError, RequestError, WeightUpdateError, suggest
from sidecar.intake import GenerateArguments, Intake
from sidecar.memory.residency import parse_tags
from sidecar.models.spec import read_spec
from sidecar.notices import engine_logger, warn
from sidecar.options import parse_options
from sidecar.runner.setup import settle
from sidecar.text.tokenizer import Tokenizer
from sidecar.transport import CoreThread
from sidecar.version import __version__
from sidecar.weights.checkpoint import Checkpoint
from sidecar.weights.update import NamedTensors

_Params = Mapping[str, Any] | Sequence[Mapping[str, Any]] | None

# SGLang's callers often pass these as None, which asks for nothing.
_UNSUPPORTED_KEYWORDS = ("lora_path", "session_params", "image_data", "custom_logit_processor")


class FlushResult(NamedTuple):
    success: bool
    message: str

    def __bool__(self) -> bool:
        return self.success


class Engine:
    """A rollout engine in this process, with SGLang's interface. Any thread may call it.

    `model_path` is a folder or a name on the Hugging Face Hub. `docs/engine.md` lists the other
    arguments.
    """

    def __init__(self, model_path: str | os.PathLike[str], **arguments: Any) -> None:
        started = time.perf_counter()
        self._config = config = _parse_config({"model_path": model_path, **arguments})
        self._log = engine_logger(config.log_level)
        checkpoint = Checkpoint(config.model_path, config.revision)
        self._setup = setup = settle(config, read_spec(checkpoint.config()))
        self._tokenizer = _load_tokenizer(config)
        self._random_seed = (
            secrets.randbits(63) if config.random_seed is None else config.random_seed
        )
        eos_ids = checkpoint.eos_ids() | {self._tokenizer.eos_id if self._tokenizer else None}
        self._intake = Intake(
            self._tokenizer,
            setup.spec.vocab_size,
            frozenset(i for i in eos_ids if i is not None and 0 <= i < setup.spec.vocab_size),
            setup.context_length,
            config.allow_auto_truncate,
            self._random_seed,
        )
        self._core = CoreThread(partial(Core, config, setup, checkpoint, self._tokenizer))
        weakref.finalize(self, self._core.stop)

        capacity = self._core.call(Core.state)["max_total_num_tokens"]
        self._log.info(
            "%s is ready on %s in %s, with %d tokens of KV, after %.1f s",
            config.model_path, setup.device, setup.dtype, capacity, time.perf_counter() - started,
        )  # fmt: skip
        if config.max_total_tokens and capacity + PAGE_SIZE <= config.max_total_tokens:
            warn(f"max_total_tokens is {config.max_total_tokens}, but only {capacity} fit")

    def generate(
        self,
        prompt: str | Sequence[str] | None = None,
        sampling_params: _Params = None,
        input_ids: Any = None,
        *,
        return_logprob: bool | Sequence[bool] = False,
        logprob_start_len: int | Sequence[int] | None = None,
        top_logprobs_num: int | Sequence[int] | None = None,
        token_ids_logprob: Sequence[int] | Sequence[Sequence[int]] | None = None,
        stream: bool = False,
        rid: str | Sequence[str] | None = None,
        **unsupported: Any,
    ) -> Any:
        """Sample from one prompt or a batch, given as text or as `input_ids`.

        One sample returns `{text, prompt_ids, output_ids, meta_info}`. A batch or `n > 1` returns
        a flat list, prompt by prompt. With `stream`, an iterator yields replies as they grow.
        """
        given = GenerateArguments(
            prompt, sampling_params, input_ids, return_logprob, logprob_start_len,
            top_logprobs_num, token_ids_logprob, rid, stream,
        )  # fmt: skip
        call = self._new_call(given, unsupported)
        replies = call.replies()
        next(replies)
        if stream:
            return replies
        with closing(replies):
            return call.in_order(call.with_progress_bar(replies))

    async def async_generate(
        self,
        prompt: str | Sequence[str] | None = None,
        sampling_params: _Params = None,
        input_ids: Any = None,
        *,
        return_logprob: bool | Sequence[bool] = False,
        logprob_start_len: int | Sequence[int] | None = None,
        top_logprobs_num: int | Sequence[int] | None = None,
        token_ids_logprob: Sequence[int] | Sequence[Sequence[int]] | None = None,
        stream: bool = False,
        rid: str | Sequence[str] | None = None,
        **unsupported: Any,
    ) -> Any:
        """`generate` for asyncio. With `stream`, await it and then iterate with `async for`."""
        given = GenerateArguments(
            prompt, sampling_params, input_ids, return_logprob, logprob_start_len,
            top_logprobs_num, token_ids_logprob, rid, stream,
        )  # fmt: skip
        call = self._new_call(given, unsupported)
        replies = call.async_replies()
        await anext(replies)
        if stream:
            return replies
        async with aclosing(replies):
            return call.in_order([reply async for reply in replies])

    def update_weights_from_tensor(
        self,
        named_tensors: NamedTensors,
        load_format: str | None = None,
        flush_cache: bool = True,
        *,
        partial: bool = False,
        weight_version: str | None = None,
    ) -> tuple[bool, str]:
        """Copy tensors into the engine's weights, by their Hugging Face names.

        It waits for the requests that have started. KV from older weights is always dropped,
        whatever `flush_cache` says. `partial` says that leaving tensors out is meant.
        """
        if load_format is not None:
            raise WeightUpdateError(f"unsupported load_format {load_format!r}")
        version = None if weight_version is None else str(weight_version)
        with self._core.borrow() as core:
            count = core.update_weights(named_tensors, partial, version)
            message = f"updated {count} tensors for weight version {core.weights.version}"
        self._log.info(message)
        return True, message

    def release_memory_occupation(self, tags: Iterable[str] | None = None) -> None:
        """Give back "weights", "kv_cache" and "cuda_graph" memory, or just the tags named.

        Released weights lose their values: after a resume, send them all again.
        """
        self._core.call(partial(Core.release, tags=parse_tags(tags)))

    def resume_memory_occupation(self, tags: Iterable[str] | None = None) -> None:
        """Take released memory again. If the KV pool no longer fits, it shrinks, with a warning."""
        if warning := self._core.call(partial(Core.resume, tags=parse_tags(tags))):
            warn(warning)

    def flush_cache(self) -> FlushResult:
        """Empty the radix cache. This fails, and says so, while requests are unfinished."""
        return FlushResult(*self._core.call(Core.flush_cache))

    def get_server_info(self) -> dict[str, Any]:
        """The arguments as they were settled, the version, and the engine's current state."""
        setup, state = self._setup, self._core.call(Core.state)
        return msgspec.structs.asdict(self._config) | {
            "tokenizer_path": self._config.tokenizer_path or self._config.model_path,
            "device": str(setup.device),
            "dtype": str(setup.dtype).removeprefix("torch."),
            "attention_backend": setup.backend,
            "context_length": setup.context_length,
            "max_running_requests": setup.num_seats,
            "chunked_prefill_size": setup.chunk_tokens,
            "cuda_graph_max_bs": setup.max_graph_rows,
            "random_seed": self._random_seed,
            "max_total_num_tokens": state["max_total_num_tokens"],
            "weight_version": state["weight_version"],
            "internal_states": [state],
            "version": __version__,
        }

    def get_tokenizer(self) -> Any:
        """A copy of the engine's transformers tokenizer."""
        if self._tokenizer is None:
            raise EngineStateError("the engine has no tokenizer (skip_tokenizer_init)")
        return self._tokenizer.for_callers

    def shutdown(self) -> None:
        """Fail unfinished calls and give all memory back. It may be called again."""
        self._core.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def _new_call(self, given: GenerateArguments, unsupported: dict[str, Any]) -> Call:
        for name, value in unsupported.items():
            if value is not None or name not in _UNSUPPORTED_KEYWORDS:
                known = [field.name for field in dataclasses.fields(given)]
                raise RequestError(f"unsupported argument {name!r}{suggest(name, known)}")
        submissions, is_batch = self._intake.accept(given)
        self._log.debug("generating %d samples", len(submissions))
        return Call(
            self._core,
            submissions,
            self._tokenizer,
            is_batch=is_batch,
            is_incremental=self._config.incremental_streaming_output,
            owner=self,
        )


def _parse_config(arguments: dict[str, Any]) -> EngineConfig:
    for name in ("dtype", "device", "log_level"):
        if isinstance(arguments.get(name), str | torch.dtype | torch.device):
            arguments[name] = str(arguments[name]).lower().removeprefix("torch.")
    return parse_options(arguments, EngineConfig, "engine argument", ConfigError)


def _load_tokenizer(config: EngineConfig) -> Tokenizer | None:
    if config.skip_tokenizer_init:
        return None
    path = config.tokenizer_path or config.model_path
    revision = config.revision if path == config.model_path else None
    return Tokenizer(os.path.expanduser(path), revision, config.trust_remote_code)
