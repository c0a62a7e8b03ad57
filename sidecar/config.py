"""The engine's arguments. `docs/engine.md` explains each one."""

from typing import Annotated, Any, Literal

import msgspec

PAGE_SIZE = 16  # tokens in a page of KV

_Positive = Annotated[int, msgspec.Meta(ge=1)]


class EngineConfig(msgspec.Struct, frozen=True, kw_only=True):
    model_path: Annotated[str, msgspec.Meta(min_length=1)]
    tokenizer_path: str | None = None
    revision: str | None = None
    trust_remote_code: bool = False
    json_model_override_args: str | dict[str, Any] = "{}"
    is_embedding: bool = False
    dtype: Literal["auto", "bfloat16", "float16", "half", "float32", "float"] = "auto"
    device: Annotated[str, msgspec.Meta(pattern=r"^(cpu|cuda(:\d+)?)$")] | None = None
    base_gpu_id: Annotated[int, msgspec.Meta(ge=0)] | None = None
    tp_size: Annotated[int, msgspec.Meta(ge=1, le=1)] = 1
    load_format: Literal["auto", "dummy", "gguf"] = "auto"
    skip_tokenizer_init: bool = False
    context_length: Annotated[int, msgspec.Meta(ge=2)] | None = None
    allow_auto_truncate: bool = False
    mem_fraction_static: Annotated[float, msgspec.Meta(gt=0, le=1)] | None = None
    max_total_tokens: Annotated[int, msgspec.Meta(ge=PAGE_SIZE)] | None = None
    max_running_requests: Annotated[int, msgspec.Meta(ge=1, le=16_384)] | None = None
    chunked_prefill_size: Annotated[int, msgspec.Meta(ge=-1)] | None = None
    cuda_graph_max_bs: _Positive | None = None
    disable_cuda_graph: bool = False
    disable_radix_cache: bool = False
    attention_backend: Literal["triton", "flashinfer", "torch_native"] | None = None
    incremental_streaming_output: bool = False
    random_seed: int | None = None
    custom_logit_processors: dict[str, str] = {}
    enable_memory_saver: bool = False
    enable_weights_cpu_backup: bool = False
    log_level: Literal["debug", "info", "warning", "error", "critical"] = "warning"

    def __post_init__(self) -> None:
        if self.chunked_prefill_size == 0:
            raise ValueError("chunked_prefill_size must be positive, or -1 for the context length")
        try:
            _ = self.model_overrides
        except msgspec.DecodeError as problem:
            raise ValueError(f"json_model_override_args is no JSON object: {problem}") from None

    @property
    def model_overrides(self) -> dict[str, Any]:
        given = self.json_model_override_args
        return given if isinstance(given, dict) else msgspec.json.decode(given, type=dict)
