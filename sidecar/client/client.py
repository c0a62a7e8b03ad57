"""The public client of a server."""

import os
from base64 import b64decode
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self

import torch

from sidecar.client.images import with_images_as_text
from sidecar.engine import FlushResult, LoRAUpdateResult, handing_over
from sidecar.errors import NotFlushed, require_extra
from sidecar.frontend.frontend import generate_fields
from sidecar.frontend.pause_tracker import PauseTracker
from sidecar.frontend.scoring import ScoreResult
from sidecar.memory.residency import parse_tags
from sidecar.text.tokenizer import load_from_files
from sidecar.weights.named_tensors import NamedTensors
from sidecar.weights.trainer.shards import BUCKET_BYTES

_Params = Mapping[str, Any] | Sequence[Mapping[str, Any]] | None


class Client:
    """`Engine`'s methods, errors and warnings, for the server at `url`. Any thread may call it.

    A call that hears nothing for `timeout` seconds raises `EngineStateError`, and its requests end.
    """

    def __init__(
        self,
        url: str,
        *,
        api_key: str | None = None,
        timeout: float | None = 3600,
        weights_transport: str = "auto",
    ) -> None:
        require_extra("client", "aiohttp", "httpx")
        from sidecar.client.connection import Connection
        from sidecar.client.weights import WeightSender

        self._http = Connection(url, api_key, timeout)
        self._weights = WeightSender(self._http, weights_transport)
        self._tokenizer: Any = None
        self._holds = PauseTracker()

    @property
    def url(self) -> str:
        return self._http.url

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
        fields = with_images_as_text(generate_fields(locals()))
        if not stream:
            return self._wait_for("/generate", **fields)
        events = self._http.events("/generate", **fields)
        next(events)
        return events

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
        fields = with_images_as_text(generate_fields(locals()))
        if not stream:
            return await self._http.async_post("/generate", **fields)
        events = self._http.async_events("/generate", **fields)
        await anext(events)
        return events

    def open_session(
        self, capacity_of_str_len: int | None = None, session_id: str | None = None
    ) -> str | None:
        return self._http.post("/open_session", session_id=session_id)

    def close_session(self, session_id: str) -> None:
        self._http.post("/close_session", session_id=session_id)

    def pause_generation(self, mode: str = "abort") -> None:
        with self._holds.taking("continue_generation", self.get_server_info):
            self._http.post("/pause_generation", mode=mode)

    def continue_generation(self) -> None:
        self._http.post("/continue_generation")
        self._holds.drop("continue_generation")

    def abort_request(self, rid: str | None = None, abort_all: bool = False) -> int:
        return self._http.abort(rid=rid, abort_all=abort_all)

    def encode(self, prompt: Any = None, *, input_ids: Any = None, verbatim: bool = False) -> Any:
        return self._wait_for("/encode", text=prompt, input_ids=input_ids, verbatim=verbatim)

    async def async_encode(
        self, prompt: Any = None, *, input_ids: Any = None, verbatim: bool = False
    ) -> Any:
        return await self._http.async_post(
            "/encode", text=prompt, input_ids=input_ids, verbatim=verbatim
        )

    def reward(
        self,
        texts: Any = None,
        *,
        conversations: Any = None,
        input_ids: Any = None,
        label: int | str | None = None,
        verbatim: bool = False,
    ) -> Any:
        return self._wait_for(
            "/reward", texts=texts, conversations=conversations, input_ids=input_ids, label=label,
            verbatim=verbatim,
        )  # fmt: skip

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
        reply = self._wait_for(
            "/v1/score", query=query, items=items, label_token_ids=label_token_ids,
            apply_softmax=apply_softmax, item_first=item_first, verbatim=verbatim,
        )  # fmt: skip
        return ScoreResult(reply["scores"], reply["usage"]["prompt_tokens"])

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
        images = with_images_as_text({"image_data": image_data, "video_data": video_data})
        return self._wait_for(
            "/logprobs", input_ids=input_ids, start=start, temperature=temperature,
            lora_path=lora_path, verbatim=verbatim, **images,
        )  # fmt: skip

    def update_weights_from_tensor(
        self,
        named_tensors: NamedTensors | torch.nn.Module,
        load_format: str | None = None,
        flush_cache: bool = True,
        *,
        partial: bool = False,
        weight_version: str | None = None,
    ) -> tuple[bool, str]:
        return True, self._weights.from_tensors(named_tensors, load_format, partial, weight_version)

    def update_weights_from_model(
        self,
        model: torch.nn.Module,
        *,
        weight_version: str | None = None,
        bucket_bytes: int = BUCKET_BYTES,
    ) -> tuple[bool, str]:
        return True, self._weights.from_model(model, weight_version, bucket_bytes)

    def update_weights_from_disk(
        self,
        model_path: str | os.PathLike[str],
        load_format: str | None = None,
        *,
        weight_version: str | None = None,
    ) -> tuple[bool, str, int]:
        """`model_path` is read by the server."""
        reply = self._http.post(
            "/update_weights_from_disk", model_path=model_path, load_format=load_format,
            weight_version=weight_version,
        )  # fmt: skip
        return True, reply["message"], reply["num_paused_requests"]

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
        return self._status(
            "/init_weights_update_group", master_address=master_address, master_port=master_port,
            rank_offset=rank_offset, world_size=world_size, group_name=group_name, backend=backend,
            timeout=timeout,
        )  # fmt: skip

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
        return self._status(
            "/update_weights_from_distributed", names=names, dtypes=dtypes,
            shapes=shapes, group_name=group_name, load_format=load_format, partial=partial,
            weight_version=weight_version,
        )  # fmt: skip

    def destroy_weights_update_group(
        self, group_name: str = "weight_update_group"
    ) -> tuple[bool, str]:
        return self._status("/destroy_weights_update_group", group_name=group_name)

    def begin_weight_update(self, selector: str = "all") -> tuple[bool, str]:
        with self._holds.taking("end_weight_update", self.get_server_info):
            return self._status("/begin_weight_update", selector=selector)

    def end_weight_update(self, *, partial: bool = False) -> tuple[bool, str]:
        status = self._status("/end_weight_update", partial=partial)
        self._holds.drop("end_weight_update")
        return status

    def load_lora_adapter(
        self,
        lora_name: str,
        lora_path: str | os.PathLike[str],
        pinned: bool = False,
        *,
        weight_version: str | None = None,
    ) -> LoRAUpdateResult:
        """`lora_path` is read by the server."""
        reply = self._http.post(
            "/load_lora_adapter", lora_name=lora_name, lora_path=lora_path,
            weight_version=weight_version,
        )  # fmt: skip
        return LoRAUpdateResult(True, None, reply["loaded_adapters"])

    def load_lora_adapter_from_tensors(
        self,
        lora_name: str,
        tensors: NamedTensors,
        config_dict: Mapping[str, Any],
        *,
        weight_version: str | None = None,
    ) -> LoRAUpdateResult:
        loaded = self._weights.adapter(lora_name, tensors, config_dict, weight_version)
        return LoRAUpdateResult(True, None, loaded)

    def unload_lora_adapter(self, lora_name: str) -> LoRAUpdateResult:
        reply = self._http.post("/unload_lora_adapter", lora_name=lora_name)
        return LoRAUpdateResult(True, None, reply["loaded_adapters"])

    def update_draft_weights(
        self, named_tensors: NamedTensors | torch.nn.Module
    ) -> tuple[bool, str]:
        return True, self._weights.draft_head(named_tensors)

    def verify_weights(self, model: torch.nn.Module) -> list[str]:
        return self._weights.differences(model)

    def get_weights_by_name(self, name: str, truncate_size: int = 100) -> list[Any] | None:
        return self._http.post("/get_weights_by_name", name=name, truncate_size=truncate_size)

    def release_memory_occupation(self, tags: Iterable[str] | None = None) -> None:
        self._http.post("/release_memory_occupation", tags=parse_tags(tags))

    def resume_memory_occupation(self, tags: Iterable[str] | None = None) -> None:
        self._http.post("/resume_memory_occupation", tags=parse_tags(tags))

    @contextmanager
    def handover(self, model: torch.nn.Module) -> Iterator[None]:
        self._weights.check_fit(model)
        with handing_over(self, model):
            yield

    def flush_cache(self) -> FlushResult:
        try:
            return FlushResult(True, self._http.flush())
        except NotFlushed as problem:
            return FlushResult(False, str(problem))

    def start_profile(
        self, output_dir: str | os.PathLike[str] | None = None, **options: Any
    ) -> None:
        """`output_dir` lies within the server's `profile_dir`."""
        self._http.post("/start_profile", output_dir=output_dir, **options)

    def stop_profile(self) -> str:
        return self._http.post("/stop_profile")["trace"]

    def get_server_info(self) -> dict[str, Any]:
        return self._http.get("/get_server_info")

    def get_tokenizer(self) -> Any:
        if self._tokenizer is None:
            files = self._http.get("/get_tokenizer_files")
            self._tokenizer = load_from_files({name: b64decode(files[name]) for name in files})
        return self._tokenizer

    def shutdown(self) -> None:
        """Refuse later calls. The server goes on."""
        self._http.is_closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def _wait_for(self, path: str, **fields: Any) -> Any:
        self._holds.before_waiting()
        return self._http.post(path, **fields)

    def _status(self, path: str, **fields: Any) -> tuple[bool, str]:
        return True, self._http.post(path, **fields)["message"]
