"""The public engine. It checks and shapes; the core does the work."""

import dataclasses
import os
import secrets
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, Self

import msgspec
import torch

from sidecar.call import Call
from sidecar.config import PAGE_SIZE, EngineConfig
from sidecar.core import Core
from sidecar.errors import ConfigError, EngineStateError, RequestError, suggest
from sidecar.holds import Holds
from sidecar.intake import GenerateArguments, Intake
from sidecar.memory.residency import WEIGHTS, parse_tags
from sidecar.messages import Progress, Submission
from sidecar.models.family import read_spec
from sidecar.notices import engine_logger, warn
from sidecar.options import parse_options
from sidecar.prompts import PromptReader
from sidecar.replies import Reply, ReplyBuilder
from sidecar.runner.setup import settle
from sidecar.scoring import ScoreResult, Scoring, require_task
from sidecar.text.tokenizer import Tokenizer
from sidecar.transport import CoreThread
from sidecar.updater import Updater
from sidecar.version import __version__
from sidecar.weights.checkpoint import Checkpoint
from sidecar.weights.shards import BUCKET_BYTES
from sidecar.weights.update import NamedTensors

_Params = Mapping[str, Any] | Sequence[Mapping[str, Any]] | None

# SGLang's callers often pass these as None, which asks for nothing.
_UNSUPPORTED_KEYWORDS = ("lora_path", "session_params", "image_data", "custom_logit_processor")
_PAUSE_MODES = ("abort", "retract", "in_place")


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
        stored_config = checkpoint.config()
        config_json = stored_config | config.model_overrides
        spec = read_spec(config_json, checkpoint.read_json, config.is_embedding)
        self._setup = setup = settle(config, spec)
        self._tokenizer = _load_tokenizer(config)
        self._random_seed = (
            secrets.randbits(63) if config.random_seed is None else config.random_seed
        )
        tokenizer_eos = self._tokenizer.eos_id if self._tokenizer else None
        eos_ids = checkpoint.eos_ids(stored_config) | {tokenizer_eos}
        reader = PromptReader(
            self._tokenizer, spec.hf_config, setup.context_length, config.allow_auto_truncate
        )
        stop_ids = frozenset(i for i in eos_ids if i is not None and 0 <= i < spec.vocab_size)
        self._intake = Intake(reader, stop_ids, self._random_seed)
        self._core = CoreThread(partial(Core, config, setup, checkpoint, self._tokenizer))
        self._holds = Holds()
        self._scoring = Scoring(spec, reader, partial(_last_reports, self._core, self._holds))
        self._updater = Updater(self._core, config, setup, self._log)
        self._model_path = config.model_path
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
        return call.stream() if stream else call.gather()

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
        return await (call.async_stream() if stream else call.async_gather())

    def pause_generation(self, mode: str = "abort") -> None:
        """Generate nothing until `continue_generation`. New requests wait.

        "abort" ends all requests with what they have. "retract" frees their KV, to compute it
        again later. "in_place" lets them keep it, even across an update.
        """
        if mode not in _PAUSE_MODES:
            raise RequestError(f"pause mode {mode!r} is not one of {_PAUSE_MODES}")
        with self._holds.taking("continue_generation"):
            self._core.call(partial(Core.pause, mode=mode))

    def continue_generation(self) -> None:
        self._core.call(Core.go_on)
        self._holds.drop("continue_generation")

    def abort_request(self, rid: str | None = None, abort_all: bool = False) -> int:
        """End the samples of `rid`, or all, and return how many. Each replies with what it has."""
        if not (abort_all or (isinstance(rid, str) and rid)):
            raise RequestError("pass a rid as a string, or abort_all=True")
        return self._core.call(partial(Core.abort, rid=None if abort_all else rid))

    def encode(self, prompt: Any = None, *, input_ids: Any = None) -> Any:
        """`{embedding, meta_info}`, or a list of them. A classifier's embedding is its logits."""
        return self._scoring.encode(prompt, input_ids)

    def reward(
        self,
        texts: Any = None,
        *,
        conversations: Any = None,
        input_ids: Any = None,
        label: int | str | None = None,
    ) -> Any:
        """A classifier's logit for each sequence. With several labels, `label` picks one."""
        return self._scoring.reward(texts, conversations, input_ids, label)

    def score(
        self,
        query: str | Sequence[int],
        items: Any,
        label_token_ids: Sequence[int] | None = None,
        apply_softmax: bool = False,
        item_first: bool = False,
    ) -> ScoreResult:
        """For each item, the probability of each label as the token after query and item."""
        return self._scoring.score(query, items, label_token_ids, apply_softmax, item_first)

    def logprobs(
        self,
        input_ids: Any,
        start: int | Sequence[int] = 1,
        temperature: float | Sequence[float] = 1.0,
    ) -> Any:
        """The logprob of each token of `input_ids[start:]`, for one sequence or a batch.

        Given a rollout's prompt and output, and the prompt's length, they align with `output_ids`.
        """
        return self._scoring.logprobs(input_ids, start, temperature)

    def update_weights_from_tensor(
        self,
        named_tensors: NamedTensors | torch.nn.Module,
        load_format: str | None = None,
        flush_cache: bool = True,
        *,
        partial: bool = False,
        weight_version: str | None = None,
    ) -> tuple[bool, str]:
        """Copy tensors into the engine's weights, by their Hugging Face names.

        Unless the engine is paused, it waits for earlier requests. KV from older weights is never
        hit, whatever `flush_cache` says. `partial` says that leaving tensors out is meant.
        """
        return True, self._updater.from_tensors(named_tensors, load_format, partial, weight_version)

    def update_weights_from_model(
        self,
        model: torch.nn.Module,
        *,
        weight_version: str | None = None,
        bucket_bytes: int = BUCKET_BYTES,
    ) -> tuple[bool, str]:
        """Take all weights from the trainer's module, with LoRA merged into our copy alone.

        For a sharded model, every rank must call it. ZeRO-3 gathers `bucket_bytes` at a time.
        """
        return True, self._updater.from_model(model, weight_version, bucket_bytes)

    def update_weights_from_disk(
        self,
        model_path: str | os.PathLike[str],
        load_format: str | None = None,
        *,
        weight_version: str | None = None,
    ) -> tuple[bool, str, int]:
        """Take all weights from a checkpoint. The number is that of the requests left waiting."""
        message = self._updater.from_disk(model_path, load_format, weight_version)
        self._model_path = os.fspath(model_path)
        state = self._core.call(Core.state)
        return True, message, state["num_running_reqs"] + state["num_waiting_reqs"]

    def init_weights_update_group(
        self,
        master_address: str,
        master_port: int,
        rank_offset: int,
        world_size: int,
        group_name: str = "weight_update_group",
        backend: str = "nccl",
        *,
        timeout: float = 600,
    ) -> tuple[bool, str]:
        """Join the trainer's group as rank `rank_offset`. `timeout` bounds each wait for it."""
        self._updater.join_group(
            master_address=master_address, master_port=master_port, rank_offset=rank_offset,
            world_size=world_size, group_name=group_name, backend=backend, timeout=timeout,
        )  # fmt: skip
        return True, f"joined the group {group_name!r}"

    def update_weights_from_distributed(
        self,
        names: Sequence[str],
        dtypes: Sequence[str | torch.dtype],
        shapes: Sequence[Sequence[int]],
        group_name: str = "weight_update_group",
        flush_cache: bool = True,
        load_format: str | None = None,
        *,
        partial: bool = False,
        weight_version: str | None = None,
    ) -> tuple[bool, str]:
        """Take the tensors that rank 0 of the group broadcasts, in this order."""
        return True, self._updater.from_peer(
            (names, dtypes, shapes), group_name, load_format, partial, weight_version
        )

    def destroy_weights_update_group(
        self, group_name: str = "weight_update_group"
    ) -> tuple[bool, str]:
        self._updater.leave_group(group_name)
        return True, f"left the group {group_name!r}"

    def begin_weight_update(self, selector: str = "all") -> tuple[bool, str]:
        """Generate nothing until `end_weight_update`, so an update may take many calls."""
        if selector != "all":
            raise RequestError(f"selector must be 'all', not {selector!r}")
        with self._holds.taking("end_weight_update"), self._core.borrow() as core:
            warning = core.begin_update()
        if warning:
            warn(warning)
        return True, "the weight update is open"

    def end_weight_update(self, *, partial: bool = False) -> tuple[bool, str]:
        """If tensors were left out, it raises, and the update stays open."""
        version = self._core.call(lambda core: core.end_update(partial))
        self._holds.drop("end_weight_update")
        return True, f"weight version {version} is complete"

    def verify_weights(self, model: torch.nn.Module) -> list[str]:
        """The names of the tensors that `update_weights_from_model` would change."""
        return self._updater.differences(model)

    def get_weights_by_name(self, name: str, truncate_size: int = 100) -> list[Any] | None:
        """A tensor's first rows as lists of floats, or None if the engine has no such tensor."""
        return self._updater.first_rows(name, truncate_size)

    def release_memory_occupation(self, tags: Iterable[str] | None = None) -> None:
        """Give back "weights", "kv_cache" and "cuda_graph" memory, or just the tags named.

        Without `enable_weights_cpu_backup`, released weights must all be sent again.
        """
        self._core.call(partial(Core.release, tags=parse_tags(tags)))

    def resume_memory_occupation(self, tags: Iterable[str] | None = None) -> None:
        """Take released memory again. If the KV pool no longer fits, it shrinks, with a warning."""
        if warning := self._core.call(partial(Core.resume, tags=parse_tags(tags))):
            warn(warning)

    @contextmanager
    def handover(self, model: torch.nn.Module) -> Iterator[None]:
        """Lend the memory to a training step, and then take `model`'s weights.

        If the step raises, the engine stays released.
        """
        self._updater.check_fit(model)  # so that an unfit model fails before the step
        self.release_memory_occupation()
        yield
        self.resume_memory_occupation([WEIGHTS])
        self.update_weights_from_model(model)
        self.resume_memory_occupation()

    def flush_cache(self) -> FlushResult:
        """Empty the radix cache. This fails, and says so, while requests are under way."""
        return FlushResult(*self._core.call(Core.flush_cache))

    def get_server_info(self) -> dict[str, Any]:
        """The arguments as they were settled, the version, and the engine's current state."""
        setup, state = self._setup, self._core.call(Core.state)
        return msgspec.structs.asdict(self._config) | {
            "model_path": self._model_path,
            "is_embedding": not setup.generates,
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
        self._updater.leave_all_groups()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def _new_call(self, given: GenerateArguments, unsupported: dict[str, Any]) -> Call:
        require_task(self._setup.spec.task, "generate", "generate")
        for name, value in unsupported.items():
            if value is not None or name not in _UNSUPPORTED_KEYWORDS:
                known = [field.name for field in dataclasses.fields(given)]
                raise RequestError(f"unsupported argument {name!r}{suggest(name, known)}")
        submissions, is_batch = self._intake.accept(given)
        self._log.debug("generating %d samples", len(submissions))
        return Call(self._core, self._holds, submissions, self._new_shaper, is_batch=is_batch)

    def _new_shaper(self, submission: Submission) -> Callable[[Progress], Reply]:
        is_incremental = self._config.incremental_streaming_output
        return ReplyBuilder(submission, self._tokenizer, is_incremental).add


def _last_reports(core: CoreThread, holds: Holds, submissions: list[Submission]) -> list[Progress]:
    call = Call(core, holds, submissions, lambda _: lambda report: {"last": report}, is_batch=True)
    return [reply["last"] for reply in call.gather()]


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
