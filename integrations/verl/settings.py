"""From verl's configuration to a server's arguments."""

from typing import Any

from omegaconf import DictConfig, OmegaConf

from sidecar.errors import ConfigError
from verl.utils.torch_dtypes import PrecisionType

# verl knows two tags. Our graphs go with the KV pool, which they point into.
TAGS = {"weights": ["weights"], "kv_cache": ["kv_cache", "cuda_graph"]}
ADAPTER = "policy"
_WITH_MASTER_WEIGHTS = ("fsdp", "fsdp2", "veomni")  # they send fp32, whatever they compute in


def actor_name(replica_rank: int, role: str = "") -> str:
    """The name by which a worker finds its replica's server."""
    return f"sidecar_server_{replica_rank}{role}"


def serves_adapter(model_config: Any) -> bool:
    """Whether verl sends the base model once, and then only a LoRA adapter."""
    has_adapter = model_config.lora_rank or model_config.lora_adapter_path
    return bool(has_adapter) and not model_config.lora.get("merge")


def drafts_with_mtp(config: Any) -> bool:
    return bool(config.mtp and config.mtp.enable and config.mtp.enable_rollout)


def trainer_dtype(model_section: Any, rollout_dtype: str) -> str | None:
    """The dtype of the actor's forward pass, read from beside the config's `model` section."""
    if not isinstance(model_section, DictConfig):
        return None
    actor = OmegaConf.select(model_section, "..actor") if model_section._get_parent() else None
    if actor is None or actor.get("strategy") not in _WITH_MASTER_WEIGHTS:
        return None
    if OmegaConf.select(model_section, "lora.merge"):
        return "float32"  # the actor never rounds the sum of a weight and its adapter
    name = OmegaConf.select(actor, "fsdp_config.mixed_precision.param_dtype", default="bf16")
    dtype = str(PrecisionType.to_dtype(name)).removeprefix("torch.")
    return dtype if dtype == rollout_dtype else "float32"  # then it follows the master weights


def check_supported(config: Any, model_config: Any) -> None:
    lora = model_config.lora
    unsupported = {
        "rollout.data_parallel_size above 1": config.data_parallel_size > 1,
        "rollout.pipeline_model_parallel_size above 1": config.pipeline_model_parallel_size > 1,
        "rollout.expert_parallel_size above 1": (config.expert_parallel_size or 1) > 1,
        "rollout.enable_rollout_routing_replay": config.enable_rollout_routing_replay,
        "rollout.full_determinism": config.full_determinism,
        "Megatron's LoRA without model.lora.merge=True": lora.get("rank") and not lora.get("merge"),
    }
    for what, is_set in unsupported.items():
        if is_set:
            raise ConfigError(f"sidecar's rollout does not support {what}")


def server_arguments(
    config: Any, model_config: Any, replica_rank: int, is_synced: bool, **defaults: Any
) -> dict[str, Any]:
    """A server's arguments. `is_synced` says that a trainer sends all weights after each sleep."""
    overrides = _as_dict(model_config.override_config)
    overrides = overrides.get("model_config", overrides)
    overrides.pop("attn_implementation", None)
    chunk_tokens = config.max_num_batched_tokens if config.enable_chunked_prefill else -1
    if serves_adapter(model_config):
        defaults |= {
            "enable_lora": True, "max_loras_per_batch": 1,
            "max_lora_rank": model_config.lora_rank or None,
        }  # fmt: skip
        is_synced = False
    if drafts_with_mtp(config):
        algorithm = config.mtp.speculative_algorithm
        defaults |= {
            # verl means the model's own layer, and for one without, our EAGLE makes a new head.
            "speculative_algorithm": "NEXTN" if algorithm == "EAGLE" else algorithm,
            "speculative_num_steps": config.mtp.speculative_num_steps,
            "speculative_num_draft_tokens": config.mtp.speculative_num_draft_tokens,
        }
    return {
        **defaults,
        "model_path": model_config.local_path,
        "tokenizer_path": model_config.local_tokenizer_path,
        "trust_remote_code": model_config.trust_remote_code,
        "json_model_override_args": overrides,
        "dtype": config.dtype,
        "quantization": config.quantization,
        "tp_size": config.tensor_model_parallel_size,
        "context_length": config.max_model_len,
        "mem_fraction_static": config.gpu_memory_utilization,
        "max_running_requests": config.max_num_seqs,
        "chunked_prefill_size": chunk_tokens,
        "disable_cuda_graph": config.enforce_eager,
        "disable_radix_cache": not config.enable_prefix_caching,
        "enable_memory_saver": config.free_cache_engine,
        "enable_weights_cpu_backup": config.free_cache_engine and not is_synced,
        "random_seed": (config.seed or 0) * 2**20 + replica_rank,  # replicas must share no noise
    } | _as_dict(config.engine_kwargs.get("sidecar") or {})


def _as_dict(given: Any) -> dict[str, Any]:
    plain: Any = OmegaConf.to_container(OmegaConf.create(given), resolve=True)
    return plain
