"""Checks the engine's arguments against the model and the machine, and fills in defaults."""

import os
from typing import cast

import torch

from sidecar.config import EngineConfig
from sidecar.errors import ConfigError, require_extra
from sidecar.kernels import chip
from sidecar.kv_cache.state_storage import state_bytes
from sidecar.memory.device import total_bytes
from sidecar.models.blocks.attention import Attention
from sidecar.models.blocks.latent_attention import LatentAttention
from sidecar.models.encoder import EncoderSpec
from sidecar.models.hf_config import Spec
from sidecar.models.sharding import Sharding
from sidecar.models.spec import DecoderShape, ModelSpec
from sidecar.models.transformers_spec import TransformersSpec
from sidecar.models.unpaged import UnpagedSpec
from sidecar.runner.draft_config import resolve_draft_config
from sidecar.runner.graphs import MAX_MIXED_ROWS
from sidecar.runner.precision import resolve_precision
from sidecar.runner.resolved_config import SLOTS_FOR_EACH_SNAPSHOT, ResolvedConfig
from sidecar.weights.lora.bank import LoraLimits, loaded_rounding

_ROWS_FOR_DRAFTS = {"cuda": 512, "cpu": 128}
# An unpaged model gains nothing from more requests, and attends to a whole prompt at once.
_UNPAGED_REQ_SLOTS, _UNPAGED_CONTEXT = 16, 8192
_SPLIT_DEVICE_BYTES = 80 * 2**30
_DTYPES_FOR_TRAINERS = {
    "autocast": (torch.bfloat16, torch.float16),
    "bfloat16": (torch.bfloat16,),
    "float16": (torch.float16,),
}


def resolve(
    config: EngineConfig, spec: Spec, max_lora_rank: int, rank: int | None
) -> ResolvedConfig:
    """`rank` is None for an engine that is not split."""
    device = choose_device(config)
    is_cuda = device.type == "cuda"
    dtype = _dtype(config, spec, is_cuda)
    backend = _backend(config, spec, dtype, is_cuda)
    is_latent = isinstance(spec, ModelSpec) and spec.architecture.blocks(LatentAttention)
    if is_latent and backend == "triton" and 0 < chip.of(device).capability < 80:
        raise ConfigError('latent attention needs Ampere or later; pass model_impl="transformers"')
    _check_features(config, spec, is_split=rank is not None)
    if config.enable_deterministic_inference:
        _check_determinism(config, spec, backend)
    lora = LoraLimits(
        config.max_loras_per_batch or 8, max_lora_rank, config.lora_target_modules,
        *loaded_rounding(config.trainer_dtype, dtype),
    )  # fmt: skip
    trained_length = min(spec.task.max_length or spec.max_positions, spec.max_positions)
    if isinstance(spec, UnpagedSpec):
        _check_unpaged(config, spec)
        trained_length = min(trained_length, _UNPAGED_CONTEXT)
    context_length = config.context_length or trained_length
    if context_length > spec.max_positions:
        is_sparse = isinstance(spec, TransformersSpec) and spec.ends_where_sparse
        hint = ', beyond which its attention is sparse; pass model_impl="unpaged"' * is_sparse
        raise ConfigError(
            f"context_length {context_length} exceeds the model's {spec.max_positions} positions"
            + hint
        )
    num_req_slots = config.max_running_requests or _default_req_slots(config, spec, device, dtype)
    speculation = resolve_draft_config(config, spec, backend, rank or 0)
    if speculation and speculation.head:
        _check_backend(backend, speculation.head, dtype, is_cuda)
    max_rows = num_req_slots * (1 + speculation.max_size if speculation else 1)
    max_rows = min(max_rows, max(num_req_slots, _ROWS_FOR_DRAFTS[device.type]))
    chunk_tokens = config.chunked_prefill_size or (8192 if is_cuda else 1024)
    has_graphs = is_cuda and not config.disable_cuda_graph and backend != "torch_native"
    has_graphs &= spec.task.kind == "generate"
    graph_rows = min(config.cuda_graph_max_bs or max_rows, max_rows) if has_graphs else 0
    sharding = None if rank is None else _sharding(cast(ModelSpec, spec), rank, config)
    return ResolvedConfig(
        spec=spec,
        device=device,
        dtype=dtype,
        trainer_dtype=config.trainer_dtype,
        backend=backend,
        context_length=context_length,
        num_req_slots=num_req_slots,
        max_rows=max_rows,
        chunk_tokens=context_length if chunk_tokens < 0 else chunk_tokens,
        max_graph_rows=graph_rows,
        max_mixed_rows=min(graph_rows, MAX_MIXED_ROWS) if config.enable_mixed_chunk else 0,
        has_prefill_graphs=backend == "triton" and not config.disable_prefill_cuda_graph,
        precision=resolve_precision(config, spec, device, dtype, rank or 0, sharding),
        lora=lora if config.serves_lora else None,
        records_routes=config.enable_return_routed_experts,
        keeps_hidden_states=config.enable_return_hidden_states,
        is_deterministic=config.enable_deterministic_inference,
        speculation=speculation,
        sharding=sharding,
    )


def _default_req_slots(
    config: EngineConfig, spec: Spec, device: torch.device, dtype: torch.dtype
) -> int:
    """Fewer than usual, if recurrent states would take over a quarter of the device's memory."""
    if isinstance(spec, UnpagedSpec):
        return _UNPAGED_REQ_SLOTS
    usual = 512 if device.type == "cuda" else 64
    if isinstance(spec, EncoderSpec) or not (each := state_bytes(spec.recurrent_specs, dtype)):
        return usual
    # The ranks of a split engine must agree, whatever their devices.
    total = total_bytes(device) if config.tp_size == 1 else _SPLIT_DEVICE_BYTES * config.tp_size
    return min(max(int(total / 4 / each / (1 + 1 / SLOTS_FOR_EACH_SNAPSHOT)), 1), usual)


def _sharding(spec: ModelSpec, rank: int, config: EngineConfig) -> Sharding:
    size, groups = config.tp_size, config.attn_dp_size
    obstacles = {
        "a model that generates": spec.task.kind != "generate",
        "a model without recurrent layers": spec.recurrent_specs,
        "a model without images whose tokens see ahead": _sees_ahead(spec),
        "an engine without speculative_algorithm": config.speculative_algorithm,
    }
    if groups > 1 and (need := next((x for x, is_missing in obstacles.items() if is_missing), "")):
        raise ConfigError(f"data-parallel attention needs {need}")
    spec.split(size, groups)  # first, as its errors name the head counts
    return Sharding(spec.layout, rank, size, groups, spec.attention_weights)


def _check_features(config: EngineConfig, spec: Spec, is_split: bool) -> None:
    names = ("quantization", "torchao_config", "enable_lora", "lora_paths")
    asked = [name for name in names if getattr(config, name)] + ["tp_size"] * is_split
    if asked and not isinstance(spec, ModelSpec):
        raise ConfigError(
            f"{asked[0]} needs our own layers, and this {spec.hf_config.model_type} runs on "
            "transformers'"
        )
    if config.serves_lora and spec.task.kind != "generate":
        raise ConfigError("LoRA adapters are served for a model that generates")
    is_ours = isinstance(spec, ModelSpec) and spec.task.kind == "generate"
    if config.enable_fp32_lm_head and not is_ours:
        raise ConfigError(
            "enable_fp32_lm_head needs a model that generates on our own layers; pass "
            'dtype="float32"'
        )
    if config.enable_return_routed_experts and not (is_ours and cast(ModelSpec, spec).experts):
        raise ConfigError(
            "enable_return_routed_experts needs experts that generate on our own layers"
        )


def _check_unpaged(config: EngineConfig, spec: UnpagedSpec) -> None:
    names = (
        "speculative_algorithm",
        "enable_deterministic_inference",
        "enable_return_hidden_states",
    )
    if asked := [name for name in names if getattr(config, name)]:
        why = spec.why_not_paged or 'model_impl is "unpaged"'
        raise ConfigError(f"{asked[0]} needs paged KV, and {why}")


def _check_determinism(config: EngineConfig, spec: Spec, backend: str) -> None:
    obstacles = {
        "a model that generates": spec.task.kind != "generate",
        "tp_size=1, as the order of a sum over ranks depends on its size": config.tp_size > 1,
        "another attention_backend than FlashInfer": backend == "flashinfer",
        "our own layers, or else attention_backend='torch_native'": backend == "triton"
        and not isinstance(spec, ModelSpec),
        "attention_backend='triton' for images whose tokens see ahead": backend != "triton"
        and _sees_ahead(spec),
    }
    for need, is_missing in obstacles.items():
        if is_missing:
            raise ConfigError(f"enable_deterministic_inference needs {need}")


def _sees_ahead(spec: Spec | DecoderShape) -> bool:
    return isinstance(spec, ModelSpec) and bool(spec.vision and spec.vision.longest_span)


def choose_device(config: EngineConfig) -> torch.device:
    """Call this on the caller's thread, whose current CUDA device is the default."""
    wants_gpu = torch.cuda.is_available() or config.base_gpu_id
    device = torch.device(config.device or ("cuda" if wants_gpu else "cpu"))
    if device.type == "cpu":
        if config.base_gpu_id:
            raise ConfigError(f"base_gpu_id={config.base_gpu_id} does not go with device='cpu'")
        return device
    if not torch.cuda.is_available():
        raise ConfigError("a GPU was asked for, but torch finds none; pass device='cpu'")
    indices = {device.index, config.base_gpu_id} - {None}
    if len(indices) > 1:
        raise ConfigError(f"device={config.device!r} and base_gpu_id={config.base_gpu_id} disagree")
    index = indices.pop() if indices else torch.cuda.current_device()
    if index is None or index >= torch.cuda.device_count():
        raise ConfigError(f"there is no GPU {index}; torch finds {torch.cuda.device_count()}")
    return torch.device("cuda", index)


def _dtype(config: EngineConfig, spec: Spec, is_cuda: bool) -> torch.dtype:
    named = None if config.dtype == "auto" else getattr(torch, config.dtype)
    if fitting := _DTYPES_FOR_TRAINERS.get(config.trainer_dtype or ""):
        if named and named not in fitting:
            raise ConfigError(
                f"trainer_dtype={config.trainer_dtype!r} needs an engine in the trainer's 16 bits, "
                f"not dtype={config.dtype!r}"
            )
        return named or fitting[0]
    if named:
        return named
    stored = spec.hf_config.dtype
    # Most CPUs are several times slower in half precision.
    return stored if is_cuda and stored in (torch.bfloat16, torch.float16) else torch.float32


def _backend(config: EngineConfig, spec: Spec, dtype: torch.dtype, is_cuda: bool) -> str:
    if isinstance(spec, EncoderSpec | UnpagedSpec):
        if config.attention_backend not in (None, "torch_native"):
            kind = "an encoder" if isinstance(spec, EncoderSpec) else "an unpaged decoder"
            raise ConfigError(f"{kind} runs through transformers, and has no attention_backend")
        return "torch_native"
    backend = config.attention_backend or ("triton" if is_cuda else "torch_native")
    _check_backend(backend, spec, dtype, is_cuda)
    return backend


def _check_backend(backend: str, spec: DecoderShape, dtype: torch.dtype, is_cuda: bool) -> None:
    is_interpreted = backend == "triton" and os.environ.get("TRITON_INTERPRET") == "1"
    if backend != "torch_native" and not (is_cuda or is_interpreted):
        raise ConfigError(f"attention_backend={backend!r} needs a GPU")
    for _, dim in spec.kv_shapes:
        if backend == "triton" and dim not in range(16, 513, 2):
            raise ConfigError(
                f"the Triton kernels take even head sizes from 16 to 512, not {dim}; "
                "pass attention_backend='torch_native'"
            )
    if backend == "flashinfer":
        layers = spec.architecture.blocks(Attention) if isinstance(spec, ModelSpec) else []
        if not layers or spec.kv_shapes[1:] or layers[0].score_softcap or layers[0].has_sinks:
            raise ConfigError(f"{spec.hf_config.model_type} needs attention_backend='triton'")
        if _sees_ahead(spec):
            raise ConfigError("images whose tokens see ahead need attention_backend='triton'")
        if dtype == torch.float32 or spec.head_dim not in (64, 128, 256):
            raise ConfigError(
                "FlashInfer takes bfloat16 or float16 and head sizes 64, 128 or 256, "
                f"not {dtype} and {spec.head_dim}; pass attention_backend='triton'"
            )
        require_extra("flashinfer", "flashinfer")
    if is_cuda:
        require_extra("gpu", "triton")
