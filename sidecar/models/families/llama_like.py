"""Llama's layer, of attention and then an MLP, and the families that differ little from it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from sidecar.errors import ConfigError
from sidecar.kernels.routing import Routing
from sidecar.models.architecture import Architecture, Layer, Sublayer
from sidecar.models.blocks.attention import Attention
from sidecar.models.blocks.block import Block
from sidecar.models.blocks.experts import Experts
from sidecar.models.blocks.mlp import MLP, activation_of
from sidecar.models.layout import NUMBERED_EXPERTS

_NORMS = "input_layernorm", "post_attention_layernorm"


def llama_like(
    config: Any,
    mixers: Block | Sequence[Block],
    feed_forwards: Block | Sequence[Block] | None = None,
    norms: tuple[str, str] = _NORMS,
    **traits: Any,
) -> Architecture:
    """It takes one block for all layers, or one for each."""
    given = mixers, feed_forwards or mlp_of(config)
    columns = ([x] * config.num_hidden_layers if isinstance(x, Block) else x for x in given)
    layers = (Layer((*map(Sublayer, norms, pair),)) for pair in zip(*columns, strict=True))
    eps = traits.pop("norm_eps") if "norm_eps" in traits else config.rms_norm_eps
    return Architecture((*layers,), eps, **traits)


def mlp_of(config: Any, width: int | None = None, **traits: Any) -> MLP:
    width = config.intermediate_size if width is None else width
    return MLP(config.hidden_size, width, activation_of(config.hidden_act), **traits)


def experts_of(config: Any, count: int, width: int, routing: Routing, **traits: Any) -> Experts:
    activation = activation_of(config.hidden_act)
    return Experts(config.hidden_size, count, width, routing, activation, **traits)


def sliding(config: Any, attention: Attention) -> list[Attention]:
    """With the config's window in the layers that `layer_types` names, or else in all."""
    kinds = config.layer_types if hasattr(type(config), "layer_types") else None
    kinds = kinds or ["sliding_attention"] * config.num_hidden_layers
    windowed = replace(attention, window=getattr(config, "sliding_window", None))
    return [windowed if kind == "sliding_attention" else attention for kind in kinds]


def by_type(kinds: Sequence[str], blocks: Mapping[str, Block]) -> list[Block]:
    """Each layer's block, by its entry in `layer_types`."""
    old_names = {"mamba": "linear_attention", "attention": "full_attention"}
    kinds = [old_names.get(kind, kind) for kind in kinds]
    if others := {*kinds} - blocks.keys():
        raise ConfigError(f"layer_types has {min(others)}, and this model has {[*blocks]}")
    return [blocks[kind] for kind in kinds]


def llama(config: Any) -> Architecture:
    attention = Attention.of(config, config.attention_bias)
    return llama_like(config, attention, mlp_of(config, has_bias=config.mlp_bias))


def mistral(config: Any) -> Architecture:
    return llama_like(config, sliding(config, Attention.of(config)))


def phi3(config: Any) -> Architecture:
    return replace(mistral(config), turns_part=True, fused_modules=("qkv_proj", "gate_up_proj"))


def mixtral(config: Any) -> Architecture:
    shape = config.num_local_experts, config.intermediate_size
    experts = experts_of(config, *shape, Routing(config.num_experts_per_tok, True))
    attention = sliding(config, Attention.of(config))
    return llama_like(config, attention, experts, renames=NUMBERED_EXPERTS)


def gpt_oss(config: Any) -> Architecture:
    # Older versions of transformers have these two in their code.
    clamp = getattr(config, "swiglu_alpha", 1.702), getattr(config, "swiglu_limit", 7.0)
    experts = experts_of(
        config, config.num_local_experts, config.intermediate_size,
        Routing(config.num_experts_per_tok, True), router="mlp.router", clamp=clamp,
    )  # fmt: skip
    attention = Attention.of(config, config.attention_bias, has_sinks=True)
    return llama_like(config, sliding(config, attention), experts)


def xverse(config: Any) -> Architecture:
    """The dense and the sparse models have one model type."""
    if not getattr(config, "num_experts", None):
        return llama_like(config, Attention.of(config))
    width, num_shared = config.intermediate_size, getattr(config, "num_shared_experts", None)
    shared = mlp_of(config, width * num_shared, name="mlp.shared_experts") if num_shared else None
    shape = config.num_experts, width, Routing(config.moe_top_k, True)
    experts = experts_of(config, *shape, router="mlp.router", shared=shared)
    return llama_like(config, Attention.of(config), experts)
