"""The engine's arguments. `docs/engine.md` explains each one."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

import msgspec

PAGE_SIZE = 16  # tokens in a page of KV
MAX_DRAFT_TOKENS = 64  # of one request in one step

_Positive = Annotated[int, msgspec.Meta(ge=1)]
_WITH_HEADS = ("EAGLE", "EAGLE3", "NEXTN")
_SPECULATIVE_ARGUMENTS = {
    "speculative_num_draft_tokens": ("NGRAM", *_WITH_HEADS),
    "disable_adaptive_speculation": ("NGRAM", *_WITH_HEADS),
    "speculative_ngram_capacity": ("NGRAM",),
    "speculative_draft_model_path": _WITH_HEADS,
    "speculative_draft_model_revision": _WITH_HEADS,
    "speculative_draft_load_format": _WITH_HEADS,
    "speculative_num_steps": _WITH_HEADS,
    "speculative_training_share": _WITH_HEADS,
}


class EngineConfig(msgspec.Struct, frozen=True, kw_only=True):
    """The arguments as they were given, checked. `ResolvedConfig` has what follows from them."""

    ALIASES: ClassVar = {
        "cuda_graph_max_bs_decode": "cuda_graph_max_bs",
        "disable_decode_cuda_graph": "disable_cuda_graph",
        "max_device_loras": "max_loras_per_batch",
    }

    model_path: Annotated[str, msgspec.Meta(min_length=1)]
    tokenizer_path: str | None = None
    revision: str | None = None
    trust_remote_code: bool = False
    json_model_override_args: str | dict[str, Any] = "{}"
    is_embedding: bool = False
    dtype: Literal["auto", "bfloat16", "float16", "half", "float32", "float"] = "auto"
    trainer_dtype: Literal["float32", "autocast", "bfloat16", "float16"] | None = None
    device: Annotated[str, msgspec.Meta(pattern=r"^(cpu|cuda(:\d+)?)$")] | None = None
    base_gpu_id: Annotated[int, msgspec.Meta(ge=0)] | None = None
    tp_size: Annotated[int, msgspec.Meta(ge=1, le=256)] = 1
    nnodes: _Positive = 1
    node_rank: Annotated[int, msgspec.Meta(ge=0)] = 0
    dist_init_addr: str | None = None
    dist_timeout: Annotated[float, msgspec.Meta(ge=1, le=7 * 86_400)] = 600
    gather_prompts: bool = False
    dp_size: Annotated[int, msgspec.Meta(ge=1, le=256)] = 1
    enable_dp_attention: bool = False  # makes `dp_size` stand for `attn_dp_size`
    attn_dp_size: Annotated[int, msgspec.Meta(ge=1, le=256)] = 1
    load_format: Literal["auto", "dummy", "gguf"] = "auto"
    model_impl: Literal["auto", "transformers", "unpaged"] = "auto"
    enable_multimodal: bool = False
    enable_fp32_lm_head: bool = False
    quantization: Literal["fp8", "w8a8_int8"] | None = None
    torchao_config: str | None = None
    kv_cache_dtype: Literal["auto", "fp8_e4m3", "fp8_e5m2"] = "auto"
    quantization_param_path: str | None = None
    enable_lora: bool = False
    lora_paths: list[str] | dict[str, str] = []
    max_lora_rank: Annotated[int, msgspec.Meta(ge=1, le=256)] | None = None
    max_loras_per_batch: Annotated[int, msgspec.Meta(ge=1, le=256)] | None = None
    lora_target_modules: list[str] = []
    enable_return_routed_experts: bool = False
    enable_return_hidden_states: bool = False
    skip_tokenizer_init: bool = False
    context_length: Annotated[int, msgspec.Meta(ge=2)] | None = None
    allow_auto_truncate: bool = False
    mem_fraction_static: Annotated[float, msgspec.Meta(gt=0, le=1)] | None = None
    max_total_tokens: Annotated[int, msgspec.Meta(ge=PAGE_SIZE)] | None = None
    max_running_requests: Annotated[int, msgspec.Meta(ge=1, le=16_384)] | None = None
    chunked_prefill_size: Annotated[int, msgspec.Meta(ge=-1)] | None = None
    enable_mixed_chunk: bool = True
    cuda_graph_max_bs: _Positive | None = None
    disable_cuda_graph: bool = False
    disable_prefill_cuda_graph: bool = False
    disable_radix_cache: bool = False
    attention_backend: Literal["triton", "flashinfer", "torch_native"] | None = None
    incremental_streaming_output: bool = False
    random_seed: int | None = None
    enable_deterministic_inference: bool = False
    speculative_algorithm: Literal["NGRAM", "EAGLE", "EAGLE3", "NEXTN"] | None = None
    speculative_num_draft_tokens: Annotated[int, msgspec.Meta(ge=2, le=MAX_DRAFT_TOKENS)] | None = (
        None
    )
    disable_adaptive_speculation: bool = False
    speculative_ngram_capacity: Annotated[int, msgspec.Meta(ge=0)] | None = None
    speculative_draft_model_path: str | None = None
    speculative_draft_model_revision: str | None = None
    speculative_draft_load_format: Literal["auto", "dummy"] | None = None
    speculative_num_steps: Annotated[int, msgspec.Meta(ge=1, lt=MAX_DRAFT_TOKENS)] | None = None
    speculative_training_share: Annotated[float, msgspec.Meta(ge=0, le=0.5)] | None = None
    custom_logit_processors: dict[str, str] = {}
    enable_memory_saver: bool = False
    enable_weights_cpu_backup: bool = False
    log_level: Literal["debug", "info", "warning", "error", "critical"] = "warning"

    def __post_init__(self) -> None:
        if self.chunked_prefill_size == 0:
            raise ValueError("chunked_prefill_size must be positive, or -1 for the context length")
        if self.tp_size % self.nnodes or self.node_rank >= self.nnodes:
            raise ValueError("nnodes must divide tp_size, and node_rank be less than nnodes")
        if self.tp_size % self.attn_dp_size:
            name = (
                "with enable_dp_attention, dp_size" if self.enable_dp_attention else "attn_dp_size"
            )
            raise ValueError(f"{name} must divide tp_size")
        if self.nnodes > 1:
            _ = self.init_address
        if self.quantization and self.torchao_config:
            raise ValueError("quantization does not go with torchao_config")
        if self.quantization_param_path and self.kv_cache_dtype == "auto":
            raise ValueError("quantization_param_path needs a kv_cache_dtype of 8 bits")
        for name in ("max_lora_rank", "max_loras_per_batch", "lora_target_modules"):
            if getattr(self, name) and not self.serves_lora:
                raise ValueError(f"{name} needs enable_lora")
        for name, algorithms in _SPECULATIVE_ARGUMENTS.items():
            value = getattr(self, name)
            if not (value is None or value is False or self.speculative_algorithm in algorithms):
                raise ValueError(f"{name} needs speculative_algorithm {' or '.join(algorithms)}")
        if not self.speculative_draft_model_path:
            if self.speculative_algorithm == "EAGLE3":
                raise ValueError("EAGLE3 needs speculative_draft_model_path")
            if self.speculative_draft_model_revision:
                raise ValueError("speculative_draft_model_revision needs its path")
        if len(self.adapter_paths) < len(self.lora_paths):
            raise ValueError("lora_paths has one name twice")
        try:
            _ = self.model_overrides
        except msgspec.DecodeError as problem:
            raise ValueError(f"json_model_override_args is no JSON object: {problem}") from None

    @property
    def init_address(self) -> tuple[str, int]:
        host, _, port = (self.dist_init_addr or "").rpartition(":")
        if not (host and port.isdecimal() and len(port) < 6 and 0 < int(port) < 2**16):
            raise ValueError("nnodes needs dist_init_addr, as the first machine's HOST:PORT")
        return host.strip("[]"), int(port)

    @property
    def serves_lora(self) -> bool:
        return self.enable_lora or bool(self.lora_paths)

    @property
    def adapter_paths(self) -> dict[str, str]:
        """By name. An entry of a list is `NAME=PATH`, or a path that is its own name."""
        if isinstance(self.lora_paths, dict):
            return self.lora_paths
        entries = [each.split("=", 1) for each in self.lora_paths]
        return {each[0]: each[-1] for each in entries}

    @property
    def model_overrides(self) -> dict[str, Any]:
        given = self.json_model_override_args
        return given if isinstance(given, dict) else msgspec.json.decode(given, type=dict)


def is_one_engine(arguments: Mapping[str, Any]) -> bool:
    """Whether these unparsed arguments ask for a single engine, and not for replicas."""
    return arguments.get("dp_size") in (None, 1) or bool(arguments.get("enable_dp_attention"))


def seed_of_rank(seed: int, rank: int) -> int:
    """Under one seed, ranks with the same prompt would draw the same samples."""
    return seed ^ (rank << 40)
