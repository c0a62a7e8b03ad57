"""What the decoder needs to know about a checkpoint. Families differ only here."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sidecar.errors import ConfigError

_ROPE_TYPES = ("default", "llama3")


@dataclass(frozen=True)
class Traits:
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False


_FAMILIES: dict[str, Callable[[Any], Traits]] = {
    "llama": lambda config: Traits(config.attention_bias, config.attention_bias, config.mlp_bias),
    "mistral": lambda config: Traits(),
    "qwen2": lambda config: Traits(qkv_bias=True),
    "qwen3": lambda config: Traits(config.attention_bias, config.attention_bias, qk_norm=True),
}


@dataclass(frozen=True)
class ModelSpec:
    hf_config: Any
    traits: Traits
    vocab_size: int
    hidden_size: int
    mlp_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    windows: tuple[int | None, ...]  # for each layer, how many tokens a query sees
    norm_eps: float
    is_tied: bool
    max_positions: int

    @property
    def num_layers(self) -> int:
        return len(self.windows)


def read_spec(config_json: dict[str, Any]) -> ModelSpec:
    """Refuse by name whatever the decoder would not compute as transformers does."""
    from transformers import CONFIG_MAPPING

    family = config_json.get("model_type")
    if not isinstance(family, str) or family not in _FAMILIES:
        raise ConfigError(f"model type {family!r} is not supported; use {', '.join(_FAMILIES)}")
    if config_json.get("quantization_config"):
        raise ConfigError("quantized checkpoints (quantization_config) are not supported")
    if "AutoModelForCausalLM" in config_json.get("auto_map", {}):
        raise ConfigError("the checkpoint brings its own model code (auto_map), which is not run")
    try:
        config: Any = CONFIG_MAPPING[family].from_dict(dict(config_json))
    except Exception as problem:
        raise ConfigError(f"config.json is not valid: {problem}") from problem
    for architecture in config.architectures or ():
        if not architecture.endswith("ForCausalLM"):
            raise ConfigError(f"{architecture} is not supported: it has no language model head")
    if config.hidden_act not in ("silu", "swish"):
        raise ConfigError(f"activation {config.hidden_act!r} is not supported; use silu")
    rope = config.rope_parameters
    if rope["rope_type"] not in _ROPE_TYPES:
        raise ConfigError(f"rope type {rope['rope_type']!r} is not supported; use {_ROPE_TYPES}")
    if rope.get("partial_rotary_factor", 1) != 1:
        raise ConfigError("partial_rotary_factor is not supported")
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return ModelSpec(
        hf_config=config,
        traits=_FAMILIES[family](config),
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        windows=_windows(config),
        norm_eps=config.rms_norm_eps,
        is_tied=config.tie_word_embeddings,
        max_positions=config.max_position_embeddings,
    )


def _windows(config: Any) -> tuple[int | None, ...]:
    if config.model_type in ("qwen2", "qwen3"):
        return tuple(
            config.sliding_window if kind == "sliding_attention" else None
            for kind in config.layer_types
        )
    window = config.sliding_window if config.model_type == "mistral" else None
    return (window,) * config.num_hidden_layers
