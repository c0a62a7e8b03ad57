"""The public engine. Its front checks and shapes; its backend does the work."""

import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import msgspec
import torch

from sidecar.config import seed_of_rank
from sidecar.core.backend import Backend
from sidecar.errors import ConfigError, EngineStateError
from sidecar.frontend.frontend import Frontend, generate_fields
from sidecar.frontend.input_processor import GenerateArguments
from sidecar.frontend.pending_call import PendingCall
from sidecar.frontend.scoring import Job, ScoreResult, Scoring
from sidecar.protocol.parsing import parse_engine_config
from sidecar.tensor_parallel.lockstep.backend import LockstepBackend
from sidecar.tensor_parallel.lockstep.joining import group_size
from sidecar.tensor_parallel.processes import serve_as_other_node
from sidecar.weights.checkpoint.model_files import ModelFiles
from sidecar.weights.named_tensors import NamedTensors
from sidecar.weights.trainer.module import resume_weights
from sidecar.weights.trainer.shards import BUCKET_BYTES

_Params = Mapping[str, Any] | Sequence[Mapping[str, Any]] | None


class FlushResult(NamedTuple):
    success: bool
    message: str

    def __bool__(self) -> bool:
        return self.success


class LoRAUpdateResult(NamedTuple):
    """As SGLang's. A failure raises, so the first two fields never vary."""

    success: bool
    error_message: str | None
    loaded_adapters: dict[str, str]  # each name, and its path or "tensors"


class Engine:
    """A rollout engine in this process, with SGLang's interface. Any thread may call it.

    `model_path` is a folder or a name on the Hugging Face Hub. `docs/engine.md` lists the other
    arguments.
    """

    def __new__(cls, *given: Any, **arguments: Any) -> Any:
        if cls is not Engine or arguments.get("dp_size") in (None, 1):
            return super().__new__(cls)
        from sidecar.router.launch import LaunchedRouter

        return LaunchedRouter(*given, **arguments)

    def __init__(
        self, model_path: str | os.PathLike[str], *, process_group: Any = None, **arguments: Any
    ) -> None:
        if process_group is not None:
            size = group_size(process_group)
            arguments["tp_size"] = arguments.get("tp_size") or size
        config = parse_engine_config({"model_path": model_path, **arguments})
        if config.dp_size > 1:
            raise ConfigError(
                "dp_size gives a Router, and so does not go with a subclass of Engine"
            )
        if config.node_rank and process_group is None:
            serve_as_other_node(config)
            raise SystemExit  # the program after this line is the first machine's
        files = ModelFiles(config)
        self._tokenizer = files.tokenizer
        self._backend: Backend | LockstepBackend = (
            Backend(config, files)
            if process_group is None
            else LockstepBackend(config, files, process_group)
        )
        length = self._backend.resolved.context_length
        if config.gather_prompts:
            seed = seed_of_rank(config.random_seed or 0, torch.distributed.get_rank())
            config = msgspec.structs.replace(config, random_seed=seed)
        self._frontend = Frontend(config, files, self._backend, length, allows_paths=True)
        self._holds = self._frontend.holds
        weakref.finalize(self._frontend, self._backend.stop)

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
        input_embeds: Any = None,
        custom_logit_processor: Any = None,
        session_params: _Params = None,
        lora_path: str | Sequence[str | None] | None = None,
        image_data: Any = None,
        video_data: Any = None,
        return_routed_experts: bool | Sequence[bool] = False,
        routed_experts_start_len: int | Sequence[int] | None = None,
        verbatim: bool = False,
        **unsupported: Any,
    ) -> Any:
        """Sample from one prompt or a batch, given as text or as `input_ids`.

        One sample returns `{text, prompt_ids, output_ids, meta_info}`. A batch or `n > 1` returns
        a flat list, prompt by prompt. With `stream`, an iterator yields replies as they grow.
        """
        call = self._generating(locals())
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
        input_embeds: Any = None,
        custom_logit_processor: Any = None,
        session_params: _Params = None,
        lora_path: str | Sequence[str | None] | None = None,
        image_data: Any = None,
        video_data: Any = None,
        return_routed_experts: bool | Sequence[bool] = False,
        routed_experts_start_len: int | Sequence[int] | None = None,
        verbatim: bool = False,
        **unsupported: Any,
    ) -> Any:
        """`generate` for asyncio. With `stream`, await it and then iterate with `async for`."""
        call = self._generating(locals())
        return await (call.async_stream() if stream else call.async_gather())

    def open_session(
        self, capacity_of_str_len: int | None = None, session_id: str | None = None
    ) -> str | None:
        """The id for `session_params`, or None if it is taken. As in SGLang, no capacity binds."""
        return self._frontend.sessions.open(session_id)

    def close_session(self, session_id: str) -> None:
        self._frontend.sessions.close(session_id)

    def pause_generation(self, mode: str = "abort") -> None:
        """Generate nothing until `continue_generation`. New requests wait.

        "abort" ends all requests with what they have. "retract" frees their KV, to compute it
        again later. "in_place" lets them keep it, even across an update.
        """
        with self._holds.taking("continue_generation", self._backend.info):
            self._backend.pause(mode)

    def continue_generation(self) -> None:
        self._backend.go_on()
        self._holds.drop("continue_generation")

    def abort_request(self, rid: str | None = None, abort_all: bool = False) -> int:
        """End the samples of `rid`, or all, and return how many. Each replies with what it has."""
        return self._backend.abort(rid, abort_all)

    def encode(self, prompt: Any = None, *, input_ids: Any = None, verbatim: bool = False) -> Any:
        """`{embedding, meta_info}`, or a list of them. A classifier's embedding is its logits."""
        return self._scoring(Scoring.encode, verbatim, prompt=prompt, input_ids=input_ids).gather()

    async def async_encode(
        self, prompt: Any = None, *, input_ids: Any = None, verbatim: bool = False
    ) -> Any:
        call = self._scoring(Scoring.encode, verbatim, prompt=prompt, input_ids=input_ids)
        return await call.async_gather()

    def reward(
        self,
        texts: Any = None,
        *,
        conversations: Any = None,
        input_ids: Any = None,
        label: int | str | None = None,
        verbatim: bool = False,
    ) -> Any:
        """A classifier's logit for each sequence. With several labels, `label` picks one."""
        arguments = (texts, conversations, input_ids, label)
        return self._scoring(Scoring.reward, verbatim, *arguments).gather()

    def score(
        self,
        query: str | Sequence[int],
        items: Any,
        label_token_ids: Sequence[int] | None = None,
        apply_softmax: bool = False,
        item_first: bool = False,
        *,
        verbatim: bool = False,
    ) -> ScoreResult:
        """For each item, the probability of each label as the token after query and item."""
        arguments = (query, items, label_token_ids, apply_softmax, item_first)
        return self._scoring(Scoring.score, verbatim, *arguments).gather()

    def logprobs(
        self,
        input_ids: Any,
        start: int | Sequence[int] = 1,
        temperature: float | Sequence[float] = 1.0,
        *,
        lora_path: str | Sequence[str | None] | None = None,
        image_data: Any = None,
        video_data: Any = None,
        verbatim: bool = False,
    ) -> Any:
        """The logprob of each token of `input_ids[start:]`, for one sequence or a batch.

        Given a rollout's prompt and output, and the prompt's length, they align with `output_ids`.
        """
        arguments = (input_ids, start, temperature, lora_path, image_data, video_data)
        return self._scoring(Scoring.logprobs, verbatim, *arguments).gather()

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
        return True, self._backend.updater.from_tensors(
            named_tensors, load_format, partial, weight_version
        )

    def update_weights_from_model(
        self,
        model: torch.nn.Module,
        *,
        weight_version: str | None = None,
        bucket_bytes: int = BUCKET_BYTES,
    ) -> tuple[bool, str]:
        """Take all weights from the trainer's module, as its forward pass computes with them.

        For a sharded model, every rank must call it. ZeRO-3 gathers `bucket_bytes` at a time.
        """
        return True, self._backend.updater.from_model(model, weight_version, bucket_bytes)

    def update_weights_from_disk(
        self,
        model_path: str | os.PathLike[str],
        load_format: str | None = None,
        *,
        weight_version: str | None = None,
    ) -> tuple[bool, str, int]:
        """Take all weights from a checkpoint. The number is that of the requests left waiting."""
        message, count = self._backend.update_from_disk(model_path, load_format, weight_version)
        return True, message, count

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
        options = {
            "master_address": master_address,
            "master_port": master_port,
            "rank_offset": rank_offset,
            "world_size": world_size,
            "group_name": group_name,
            "backend": backend,
            "timeout": timeout,
        }
        return True, self._backend.updater.join_group(options)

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
        return True, self._backend.updater.from_peer(
            (names, dtypes, shapes), group_name, load_format, partial, weight_version
        )

    def destroy_weights_update_group(
        self, group_name: str = "weight_update_group"
    ) -> tuple[bool, str]:
        return True, self._backend.updater.leave_group(group_name)

    def begin_weight_update(self, selector: str = "all") -> tuple[bool, str]:
        """Generate nothing until `end_weight_update`, so an update may take many calls."""
        with self._holds.taking("end_weight_update", self._backend.info):
            return True, self._backend.begin_update(selector)

    def end_weight_update(self, *, partial: bool = False) -> tuple[bool, str]:
        """If tensors were left out, it raises, and the update stays open."""
        message = self._backend.end_update(partial)
        self._holds.drop("end_weight_update")
        return True, message

    def load_lora_adapter(
        self,
        lora_name: str,
        lora_path: str | os.PathLike[str],
        pinned: bool = False,
        *,
        weight_version: str | None = None,
    ) -> LoRAUpdateResult:
        """Serve a PEFT adapter under a name. One that has the name already is replaced.

        No adapter is ever evicted, whatever `pinned` says.
        """
        loaded = self._backend.adapters.from_disk(lora_name, lora_path, weight_version)
        return LoRAUpdateResult(True, None, loaded)

    def load_lora_adapter_from_tensors(
        self,
        lora_name: str,
        tensors: NamedTensors,
        config_dict: Mapping[str, Any],
        *,
        weight_version: str | None = None,
    ) -> LoRAUpdateResult:
        """The same, from `get_peft_model_state_dict` and the `to_dict()` of its `LoraConfig`."""
        loaded = self._backend.adapters.from_tensors(
            lora_name, tensors, config_dict, weight_version
        )
        return LoRAUpdateResult(True, None, loaded)

    def unload_lora_adapter(self, lora_name: str) -> LoRAUpdateResult:
        """It waits for earlier requests. Those that still name the adapter then are aborted."""
        return LoRAUpdateResult(True, None, self._backend.adapters.unload(lora_name))

    def update_draft_weights(
        self, named_tensors: NamedTensors | torch.nn.Module
    ) -> tuple[bool, str]:
        """Copy tensors into the EAGLE head, by the names of its checkpoint."""
        return True, self._backend.updater.draft_head(named_tensors)

    def verify_weights(self, model: torch.nn.Module) -> list[str]:
        """The names of the tensors that `update_weights_from_model` would change."""
        return self._backend.updater.differences(model)

    def get_weights_by_name(self, name: str, truncate_size: int = 100) -> list[Any] | None:
        """A tensor's first rows as lists of floats, or None if the engine has no such tensor."""
        return self._backend.updater.first_rows(name, truncate_size)

    def release_memory_occupation(self, tags: Iterable[str] | None = None) -> None:
        """Give back "weights", "kv_cache" and "cuda_graph" memory, or just the tags named.

        Without `enable_weights_cpu_backup`, released weights must all be sent again.
        """
        self._backend.release(tags)

    def resume_memory_occupation(self, tags: Iterable[str] | None = None) -> None:
        """Take released memory again. If the KV pool no longer fits, it shrinks, with a warning."""
        self._backend.resume(tags)

    @contextmanager
    def handover(self, model: torch.nn.Module) -> Iterator[None]:
        """Lend the memory to a training step, and then take `model`'s weights.

        If the step raises, the engine stays released.
        """
        self._backend.updater.check_fit(model)  # so that an unfit model fails before the step
        with handing_over(self, model):
            yield

    def flush_cache(self) -> FlushResult:
        """Empty the radix cache. This fails, and says so, while requests are under way."""
        return FlushResult(*self._backend.flush_cache())

    def start_profile(
        self, output_dir: str | os.PathLike[str] | None = None, **options: Any
    ) -> None:
        """Record the engine's steps with torch's profiler. `docs/engine.md` lists the options."""
        self._backend.start_profile({"output_dir": output_dir, **options})

    def stop_profile(self) -> str:
        """Write the trace, and return its path."""
        return self._backend.stop_profile()

    def get_server_info(self) -> dict[str, Any]:
        """The arguments as they were settled, the version, and the engine's current state."""
        return self._backend.info()

    def get_tokenizer(self) -> Any:
        """The transformers tokenizer. Callers share one copy, and the engine keeps its own."""
        if self._tokenizer is None:
            raise EngineStateError("the engine has no tokenizer (skip_tokenizer_init)")
        return self._tokenizer.for_callers

    def shutdown(self) -> None:
        """Fail unfinished calls and give all memory back. It may be called again."""
        self._backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def _generating(self, arguments: Mapping[str, Any]) -> PendingCall:
        with self._backend.attending():
            return self._frontend.generate(GenerateArguments(**generate_fields(arguments)))

    def _scoring(
        self, make_job: Callable[..., Job], verbatim: bool, *arguments: Any, **named: Any
    ) -> PendingCall:
        with self._backend.attending():
            return self._frontend.score(
                make_job(self._frontend.scoring, *arguments, **named), verbatim
            )


@contextmanager
def handing_over(engine: Any, model: torch.nn.Module) -> Iterator[None]:
    engine.release_memory_occupation()
    yield
    resume_weights(engine, model)
    engine.update_weights_from_model(model)
    engine.resume_memory_occupation()
