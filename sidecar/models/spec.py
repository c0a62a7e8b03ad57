"""What the decoder needs to know about a checkpoint. Families differ only here."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sidecar.errors import ConfigError
from sidecar.models.layout import Layout, Parameter
from sidecar.models.task import Task

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
CLASSIFIER = "score.weight"

_ROPE_TYPES = ("default", "llama3")


@dataclass(frozen=True)
class Traits:
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False


DECODER_FAMILIES: dict[str, Callable[[Any], Traits]] = {
    "llama": lambda config: Traits(config.attention_bias, config.attention_bias, config.mlp_bias),
    "ministral": lambda config: Traits(),
    "mistral": lambda config: Traits(),
    "qwen2": lambda config: Traits(qkv_bias=True),
    "qwen3": lambda config: Traits(config.attention_bias, config.attention_bias, qk_norm=True),
}


@dataclass(frozen=True)
class ModelSpec:
    hf_config: Any
    task: Task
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

    @property
    def activation_width(self) -> int:
        """An upper bound on the values that a token has alive at once."""
        return 6 * self.hidden_size + 3 * self.mlp_size + 5 * self.num_heads * self.head_dim

    def layout(self) -> Layout:
        parameters = [_plain(EMBEDDING, self.vocab_size, self.hidden_size)]
        for index in range(self.num_layers):
            parameters += self._layer_parameters(f"model.layers.{index}")
        parameters.append(_plain("model.norm.weight", self.hidden_size))
        if self.task.kind == "classify":
            parameters.append(_plain(CLASSIFIER, len(self.task.labels), self.hidden_size))
        if self.task.kind != "generate":
            return Layout(parameters, {}, "model", unused=(HEAD,))
        if not self.is_tied:
            parameters.append(_plain(HEAD, self.vocab_size, self.hidden_size))
        return Layout(parameters, {HEAD: EMBEDDING} if self.is_tied else {}, "model", unused=())

    def _layer_parameters(self, layer: str) -> list[Parameter]:
        hidden, mlp, traits = self.hidden_size, self.mlp_size, self.traits
        q, kv = self.num_heads * self.head_dim, self.num_kv_heads * self.head_dim
        attention, feed_forward = f"{layer}.self_attn", f"{layer}.mlp"
        head_norms = ["q_norm", "k_norm"] if traits.qk_norm else []
        return [
            _plain(f"{layer}.input_layernorm.weight", hidden),
            *_linear(
                attention, "qkv_proj", hidden, traits.qkv_bias, q_proj=q, k_proj=kv, v_proj=kv
            ),
            *(_plain(f"{attention}.{norm}.weight", self.head_dim) for norm in head_norms),
            *_linear(attention, "o_proj", q, traits.output_bias, o_proj=hidden),
            _plain(f"{layer}.post_attention_layernorm.weight", hidden),
            *_linear(
                feed_forward, "gate_up_proj", hidden, traits.mlp_bias, gate_proj=mlp, up_proj=mlp
            ),
            *_linear(feed_forward, "down_proj", mlp, traits.mlp_bias, down_proj=hidden),
        ]


def decoder_spec(config: Any, task: Task) -> ModelSpec:
    """Refuse by name whatever the decoder would not compute as transformers does."""
    if config.hidden_act not in ("silu", "swish"):
        raise ConfigError(f"activation {config.hidden_act!r} is not supported; use silu")
    if not getattr(config, "is_causal", True):
        raise ConfigError("a decoder with is_causal=false is not supported")
    rope = config.rope_parameters
    if rope["rope_type"] not in _ROPE_TYPES:
        raise ConfigError(f"rope type {rope['rope_type']!r} is not supported; use {_ROPE_TYPES}")
    if rope.get("partial_rotary_factor", 1) != 1:
        raise ConfigError("partial_rotary_factor is not supported")
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return ModelSpec(
        hf_config=config,
        task=task,
        traits=DECODER_FAMILIES[config.model_type](config),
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
    if config.model_type in ("ministral", "qwen2", "qwen3"):
        return tuple(
            config.sliding_window if kind == "sliding_attention" else None
            for kind in config.layer_types
        )
    window = config.sliding_window if config.model_type == "mistral" else None
    return (window,) * config.num_hidden_layers


def _plain(name: str, *shape: int) -> Parameter:
    return Parameter(name, {name: shape})


def _linear(block: str, name: str, inputs: int, has_bias: bool, **outputs: int) -> list[Parameter]:
    return [
        Parameter(
            f"{block}.{name}.{kind}",
            {f"{block}.{part}.{kind}": (width, *rest) for part, width in outputs.items()},
        )
        for kind, rest in [("weight", (inputs,)), ("bias", ())][: 1 + has_bias]
    ]
