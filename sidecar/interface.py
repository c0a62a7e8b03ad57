"""The engine's public methods. Each builds its call, and hands that to a channel."""

import os
from collections import Counter
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal, Self, Unpack, cast, overload

import torch
from msgspec.structs import replace

from sidecar.errors import NotFlushed, RequestError
from sidecar.memory.residency import parse_tags
from sidecar.protocol import control, scoring, weights
from sidecar.protocol.channel import Channel
from sidecar.protocol.generate import Generate, GenerateOptions
from sidecar.protocol.idle import idle_fields
from sidecar.protocol.parsing import only_known, parse_options
from sidecar.protocol.replies import FlushResult, LoRAUpdateResult, Replies, Reply
from sidecar.protocol.stats import Stats, stats_of
from sidecar.weights.named_tensors import NamedTensors, check_format
from sidecar.weights.trainer.module import resume_weights
from sidecar.weights.trainer.shards import BUCKET_BYTES
from sidecar.weights.transfer.bucket import FLATTENED

Prompts = str | Sequence[str] | None
Params = Mapping[str, Any] | Sequence[Mapping[str, Any]] | None


class EngineInterface:
    """SGLang's engine API, which `Engine`, `Client` and `Router` share. Any thread may call it.

    Paths of checkpoints, adapters, draft heads and profiles are read by the engine's machine.
    """

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._totals: Counter[str] = Counter()  # at the last call of `stats`

    @overload
    def generate(
        self, prompt: Prompts = None, sampling_params: Params = None, input_ids: Any = None,
        *logprob_options: Any, stream: Literal[True], **options: Unpack[GenerateOptions],
    ) -> Iterator[Reply]: ...  # fmt: skip
    @overload
    def generate(
        self, prompt: Prompts = None, sampling_params: Params = None, input_ids: Any = None,
        *logprob_options: Any, stream: bool = False, **options: Unpack[GenerateOptions],
    ) -> Replies: ...  # fmt: skip
    def generate(
        self,
        prompt: Prompts = None,
        sampling_params: Params = None,
        input_ids: Any = None,
        *logprob_options: Any,
        stream: bool = False,
        **options: Unpack[GenerateOptions],
    ) -> Any:
        """Sample from one prompt or a batch, given as text or as `input_ids`.

        One sample returns `{text, prompt_ids, output_ids, meta_info}`. A batch or `n > 1` returns
        a flat list, prompt by prompt. With `stream`, an iterator yields replies as they grow.
        `return_logprob`, `logprob_start_len` and `top_logprobs_num` may also come by position.
        """
        options = _by_name(logprob_options, options)
        call = self._generate_call(prompt, sampling_params, input_ids, stream, **options)
        return self._channel.stream(call) if stream else self._channel.call(call)

    @overload
    async def async_generate(
        self, prompt: Prompts = None, sampling_params: Params = None, input_ids: Any = None,
        *logprob_options: Any, stream: Literal[True], **options: Unpack[GenerateOptions],
    ) -> AsyncIterator[Reply]: ...  # fmt: skip
    @overload
    async def async_generate(
        self, prompt: Prompts = None, sampling_params: Params = None, input_ids: Any = None,
        *logprob_options: Any, stream: bool = False, **options: Unpack[GenerateOptions],
    ) -> Replies: ...  # fmt: skip
    async def async_generate(
        self,
        prompt: Prompts = None,
        sampling_params: Params = None,
        input_ids: Any = None,
        *logprob_options: Any,
        stream: bool = False,
        **options: Unpack[GenerateOptions],
    ) -> Any:
        """`generate` for asyncio. With `stream`, await it and then iterate with `async for`."""
        options = _by_name(logprob_options, options)
        call = self._generate_call(prompt, sampling_params, input_ids, stream, **options)
        if stream:
            return await self._channel.async_stream(call)
        return await self._channel.async_call(call)

    def open_session(
        self, capacity_of_str_len: int | None = None, session_id: str | None = None, **idle: Any
    ) -> str | None:
        """Start a session and return its id, or None if that id is taken. No capacity applies."""
        self._only_known(control.OpenSession, idle)
        return self._channel.call(control.OpenSession(session_id))

    def close_session(self, session_id: str) -> None:
        """Forget a session's turns."""
        self._channel.call(control.CloseSession(session_id))

    def pause_generation(self, mode: str = "abort") -> None:
        """Generate nothing until `continue_generation`. New requests wait.

        "abort" ends all requests with what they have. "retract" frees their KV, to compute it
        again later. "in_place" lets them keep it, even across an update.
        """
        self._channel.call(control.PauseGeneration(mode))

    def continue_generation(self) -> None:
        """End a pause."""
        self._channel.call(control.ContinueGeneration())

    def abort_request(self, rid: str | None = None, abort_all: bool = False) -> int:
        """End the samples of `rid`, or all, and return how many. Each replies with what it has."""
        return self._channel.call(control.AbortRequest(rid, abort_all))

    def encode(
        self, prompt: Any = None, *, input_ids: Any = None, verbatim: bool = False, **idle: Any
    ) -> Any:
        """`{embedding, meta_info}`, or a list of them. A classifier's embedding is its logits."""
        self._only_known(scoring.Encode, idle)
        return self._channel.call(scoring.Encode(prompt, input_ids, verbatim))

    async def async_encode(
        self, prompt: Any = None, *, input_ids: Any = None, verbatim: bool = False, **idle: Any
    ) -> Any:
        """`encode` for asyncio."""
        self._only_known(scoring.Encode, idle)
        return await self._channel.async_call(scoring.Encode(prompt, input_ids, verbatim))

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
        return self._channel.call(scoring.Reward(texts, conversations, input_ids, label, verbatim))

    def score(
        self,
        query: str | Sequence[int],
        items: Any,
        label_token_ids: Sequence[int] | None = None,
        apply_softmax: bool = False,
        item_first: bool = False,
        *,
        verbatim: bool = False,
        **idle: Any,
    ) -> scoring.ScoreResult:
        """For each item, the probability of each label as the token after query and item."""
        self._only_known(scoring.Score, idle)
        return self._channel.call(
            scoring.Score(query, items, label_token_ids, apply_softmax, item_first, verbatim)
        )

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
        arguments = (input_ids, start, temperature, lora_path, image_data, video_data, verbatim)
        return self._channel.call(scoring.Logprobs(*arguments))

    def values(
        self, input_ids: Any, start: int | Sequence[int] = 1, *, verbatim: bool = False
    ) -> Any:
        """A critic's value before each token of `input_ids[start:]`, aligned as `logprobs` are."""
        return self._channel.call(scoring.Values(input_ids, start, verbatim))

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
        with self._channel.checking():
            check_format(load_format, "direct", FLATTENED)
        if isinstance(named_tensors, torch.nn.Module):
            return self.update_weights_from_model(named_tensors, weight_version=weight_version)
        call = weights.UpdateWeightsFromTensor(
            named_tensors, bool(partial), load_format=load_format, **_labelled(weight_version)
        )
        return True, self._channel.call(call)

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
        call = weights.UpdateWeightsFromModel(model, bucket_bytes, **_labelled(weight_version))
        return True, self._channel.call(call)

    def update_weights_from_disk(
        self,
        model_path: str | os.PathLike[str],
        load_format: str | None = None,
        *,
        weight_version: str | None = None,
    ) -> tuple[bool, str, int]:
        """Load a checkpoint's weights. Return `(True, message, requests left waiting)`."""
        call = weights.UpdateWeightsFromDisk(model_path, load_format, **_labelled(weight_version))
        status = self._channel.call(call)
        return True, status["message"], status["num_paused_requests"]

    def init_weights_update_group(
        self,
        master_address: str,
        master_port: int,
        rank_offset: int,
        world_size: int,
        group_name: str = weights.GROUP_NAME,
        backend: str = "nccl",
        *,
        timeout: float = 600,
    ) -> tuple[bool, str]:
        """Join the trainer's group as rank `rank_offset`. `timeout` bounds each wait for it."""
        place = (master_address, master_port, rank_offset, world_size, group_name)
        call = weights.InitWeightsUpdateGroup(*place, cast(Any, backend), timeout)
        return True, self._channel.call(call)

    def update_weights_from_distributed(
        self,
        names: Sequence[str],
        dtypes: Sequence[str | torch.dtype],
        shapes: Sequence[Sequence[int]],
        group_name: str = weights.GROUP_NAME,
        flush_cache: bool = True,
        load_format: str | None = None,
        *,
        partial: bool = False,
        weight_version: str | None = None,
    ) -> tuple[bool, str]:
        """Take the tensors that rank 0 of the group broadcasts, in this order."""
        fields: Any = (names, dtypes, shapes, group_name, partial)
        call = weights.UpdateWeightsFromDistributed(
            *fields, load_format=load_format, **_labelled(weight_version)
        )
        return True, self._channel.call(call)

    def destroy_weights_update_group(
        self, group_name: str = weights.GROUP_NAME
    ) -> tuple[bool, str]:
        """Leave the trainer's group."""
        return True, self._channel.call(weights.DestroyWeightsUpdateGroup(group_name))

    def begin_weight_update(self, selector: str = "all") -> tuple[bool, str]:
        """Generate nothing until `end_weight_update`, so an update may take many calls."""
        return True, self._channel.call(weights.BeginWeightUpdate(selector))

    def end_weight_update(self, *, partial: bool = False) -> tuple[bool, str]:
        """Let generation go on. If tensors were left out, it raises, and the update stays open."""
        return True, self._channel.call(weights.EndWeightUpdate(partial))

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
        call = weights.LoadLoraAdapter(lora_path, lora_name=lora_name, **_labelled(weight_version))
        return LoRAUpdateResult(True, None, self._channel.call(call))

    def load_lora_adapter_from_tensors(
        self,
        lora_name: str,
        tensors: NamedTensors,
        config_dict: Mapping[str, Any],
        *,
        weight_version: str | None = None,
    ) -> LoRAUpdateResult:
        """Serve an adapter from `get_peft_model_state_dict` and its `LoraConfig`'s `to_dict()`."""
        call = weights.LoadLoraAdapterFromTensors(
            tensors, config_dict, lora_name=lora_name, **_labelled(weight_version)
        )
        return LoRAUpdateResult(True, None, self._channel.call(call))

    def unload_lora_adapter(self, lora_name: str) -> LoRAUpdateResult:
        """Drop an adapter after earlier requests. Those that still name it then are aborted."""
        call = weights.UnloadLoraAdapter(lora_name=lora_name)
        return LoRAUpdateResult(True, None, self._channel.call(call))

    def update_draft_weights(
        self, named_tensors: NamedTensors | torch.nn.Module, *, training_steps: int | None = None
    ) -> tuple[bool, str]:
        """Copy tensors into the draft head, by the names of its checkpoint.

        `training_steps` is how long they have been trained, which sets the learning rate.
        """
        given = {"training_steps": training_steps}
        with self._channel.checking():
            call = parse_options(given, weights.UpdateDraftWeights, "argument", RequestError)
            return True, self._channel.call(replace(call, named_tensors=named_tensors))

    def train_draft_head(self, seconds: float) -> control.DraftTraining:
        """Train the draft head on the rollouts that are still cached, for about `seconds`.

        Return `{steps, tokens, seconds, agreement}`. Running requests wait meanwhile.
        """
        return self._call_checked(control.TrainDraftHead, seconds=seconds)

    def save_draft_head(self, folder: str | os.PathLike[str]) -> str:
        """Write the draft head for `speculative_draft_model_path`, and return the folder's path.

        The folder must be new, empty or an earlier save. The engine may be released.
        """
        return self._call_checked(control.SaveDraftHead, folder=folder)

    def verify_weights(self, model: torch.nn.Module) -> list[str]:
        """The names of the tensors that `update_weights_from_model` would change."""
        return self._channel.call(weights.VerifyModel(model))

    def get_weights_by_name(self, name: str, truncate_size: int = 100) -> list[Any] | None:
        """A tensor's first rows as lists of floats, or None if the engine has no such tensor."""
        return self._channel.call(weights.GetWeightsByName(name, truncate_size))

    def release_memory_occupation(self, tags: Iterable[str] | None = None) -> None:
        """Give back "weights", "kv_cache" and "cuda_graph" memory, or just the tags named.

        Without `enable_weights_cpu_backup`, released weights must all be sent again.
        """
        with self._channel.checking():
            self._channel.call(control.ReleaseMemoryOccupation(parse_tags(tags)))

    def resume_memory_occupation(self, tags: Iterable[str] | None = None) -> None:
        """Take released memory again. If the KV pool no longer fits, it shrinks, with a warning."""
        with self._channel.checking():
            self._channel.call(control.ResumeMemoryOccupation(parse_tags(tags)))

    @contextmanager
    def handover(self, model: torch.nn.Module) -> Iterator[None]:
        """Lend the memory to a training step, and then take `model`'s weights.

        If the step raises, the engine stays released.
        """
        self._channel.call(weights.CheckModel(model))  # so an unfit model fails before the step
        self.release_memory_occupation()
        yield
        resume_weights(self, model)
        self.update_weights_from_model(model)
        self.resume_memory_occupation()

    def flush_cache(self) -> FlushResult:
        """Empty the radix cache. This fails, and says so, while requests are under way."""
        try:
            return FlushResult(True, self._channel.call(control.FlushCache()))
        except NotFlushed as problem:
            return FlushResult(False, problem.reason)

    def start_profile(
        self, output_dir: str | os.PathLike[str] | None = None, **options: Any
    ) -> None:
        """Record the engine's steps with torch's profiler. See `docs/troubleshooting.md`."""
        self._call_checked(control.StartProfile, output_dir=output_dir, **options)

    def stop_profile(self) -> str:
        """Write the trace, and return its path."""
        return self._channel.call(control.StopProfile())

    def get_server_info(self) -> dict[str, Any]:
        """The arguments as they were resolved, the version, and the engine's current state."""
        return self._channel.call(control.GetServerInfo())

    def stats(self) -> Stats:
        """The figures to log, for all of the engine's work since this object last asked."""
        info = self.get_server_info()
        totals = Counter(info["internal_states"][0]["totals"])
        new, self._totals = totals - self._totals, totals
        return stats_of(new, info["dp_size"])

    def get_tokenizer(self) -> Any:
        """The transformers tokenizer. Callers share one copy, and the engine keeps its own."""
        return self._channel.tokenizer()

    def shutdown(self) -> None:
        """Refuse later calls, and end what this object started. It may be called again.

        An engine fails its unfinished calls and gives all memory back. Others' servers go on.
        """
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def _call_checked(self, kind: Any, /, **given: Any) -> Any:
        with self._channel.checking():
            return self._channel.call(parse_options(given, kind, "argument", RequestError))

    def _generate_call(self, *arguments: Any, **options: Any) -> Generate:
        return Generate(*arguments, **self._only_known(Generate, options))

    def _only_known(self, kind: Any, options: dict[str, Any]) -> dict[str, Any]:
        """Without those of SGLang's keywords that ask for nothing. Other strangers are refused."""
        known, idle = kind.__struct_fields__, idle_fields(kind)
        with self._channel.checking():
            return only_known(options, known, idle, "argument", RequestError)


def _by_name(logprob_options: tuple[Any, ...], options: GenerateOptions) -> Any:
    """In SGLang 0.4's order. In 1.0's an image comes first, which `return_logprob` refuses."""
    names = "return_logprob", "logprob_start_len", "top_logprobs_num"
    if len(logprob_options) > len(names):
        raise TypeError(f"the arguments after {names[-1]} must be passed by name")
    return dict(**dict(zip(names, logprob_options, strict=False)), **options)


def _labelled(version: Any) -> dict[str, Any]:
    return {"weight_version": None if version is None else str(version)}
