"""The architectures that our own decoder runs, each as its differences from Llama."""

from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from typing import Any

from sidecar.models.gated_delta import GatedDelta
from sidecar.models.layout import NUMBERED_EXPERTS, Renames


@dataclass(frozen=True)
class Experts:
    """The shape and the routing of a mixture of experts."""

    count: int
    choices: int
    width: int
    normalizes: bool
    layers: Container[int]  # the others are dense
    router: str = "gate"
    shared: str = "shared_expert"  # an expert that every token takes
    shared_width: int = 0
    gates_shared: bool = False


@dataclass(frozen=True)
class Traits:
    """How one architecture differs from Llama, whose values are the defaults."""

    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    gates_attention: bool = False  # by a sigmoid of more outputs of `q_proj`
    turns_part: bool = False  # whether rope follows `partial_rotary_factor`
    slides: bool = False  # in the layers that `layer_types` names, or else in all
    norms_outputs: bool = False  # of attention and the MLP, before they join the residual
    norm_offset: float = 0.0
    embedding_scale: float = 1.0
    score_scale: float | None = None
    score_softcap: float | None = None
    logit_softcap: float | None = None
    experts: Experts | None = None
    recurrence: GatedDelta | None = None
    renames: Renames = ()


def _gemma(config: Any, **more: Any) -> Traits:
    return Traits(
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        slides=True,
        norms_outputs=True,
        norm_offset=1.0,
        embedding_scale=config.hidden_size**0.5,
        score_scale=config.query_pre_attn_scalar**-0.5,
        logit_softcap=config.final_logit_softcapping,
        **more,
    )


def _qwen3(config: Any, **more: Any) -> Traits:
    return Traits(config.attention_bias, config.attention_bias, qk_norm=True, slides=True, **more)


def _qwen_experts(config: Any, **more: Any) -> Experts | None:
    step = config.decoder_sparse_step
    layers = {*range(step - 1, config.num_hidden_layers, step)} - {*config.mlp_only_layers}
    shape = (config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size)
    return Experts(*shape, config.norm_topk_prob, layers, **more) if config.num_experts else None


def _qwen2_moe(config: Any) -> Traits:
    width = config.shared_expert_intermediate_size
    experts = _qwen_experts(config, shared_width=width, gates_shared=True)
    return Traits(config.qkv_bias, slides=True, experts=experts)


def _qwen_hybrid(config: Any, recurrence: GatedDelta, experts: Experts | None = None) -> Traits:
    return Traits(
        config.attention_bias, config.attention_bias, qk_norm=True, gates_attention=True,
        turns_part=True, norm_offset=1.0, experts=experts, recurrence=recurrence,
    )  # fmt: skip


def _qwen3_5_moe(config: Any) -> Traits:
    experts = Experts(
        config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size, True,
        range(config.num_hidden_layers), shared_width=config.shared_expert_intermediate_size,
        gates_shared=True,
    )  # fmt: skip
    return _qwen_hybrid(config, GatedDelta.of(config), experts)


def _qwen3_next(config: Any) -> Traits:
    width = config.shared_expert_intermediate_size
    experts = _qwen_experts(config, shared_width=width, gates_shared=True)
    return _qwen_hybrid(config, GatedDelta.of(config, is_interleaved=True), experts)


def _mixtral(config: Any) -> Traits:
    shape = (config.num_local_experts, config.num_experts_per_tok, config.intermediate_size)
    return Traits(
        slides=True,
        experts=Experts(*shape, True, range(config.num_hidden_layers)),
        renames=((r"\.block_sparse_moe\.", ".mlp."), *NUMBERED_EXPERTS),
    )


def _xverse(config: Any) -> Traits:
    """The dense and the sparse models have one model type."""
    if not getattr(config, "num_experts", None):
        return Traits()
    width, layers = config.intermediate_size, range(config.num_hidden_layers)
    shared_width = width * (getattr(config, "num_shared_experts", None) or 0)
    shape = (config.num_experts, config.moe_top_k, width)
    return Traits(experts=Experts(*shape, True, layers, "router", "shared_experts", shared_width))


DECODER_FAMILIES: dict[str, Callable[[Any], Traits]] = {
    "gemma2": lambda config: _gemma(config, score_softcap=config.attn_logit_softcapping),
    "gemma3_text": lambda config: _gemma(config, qk_norm=True),
    "llama": lambda config: Traits(config.attention_bias, config.attention_bias, config.mlp_bias),
    "ministral": lambda config: Traits(slides=True),
    "mistral": lambda config: Traits(slides=True),
    "mixtral": _mixtral,
    "phi3": lambda config: Traits(turns_part=True, slides=True),
    "qwen2": lambda config: Traits(qkv_bias=True, slides=True),
    "qwen2_5_vl_text": lambda config: Traits(qkv_bias=True, slides=True),
    "qwen2_moe": _qwen2_moe,
    "qwen2_vl_text": lambda config: Traits(qkv_bias=True, slides=True),
    "qwen3": _qwen3,
    "qwen3_5_moe_text": _qwen3_5_moe,
    "qwen3_5_text": lambda config: _qwen_hybrid(config, GatedDelta.of(config)),
    "qwen3_moe": lambda config: _qwen3(config, experts=_qwen_experts(config)),
    "qwen3_next": _qwen3_next,
    "qwen3_vl_text": lambda config: replace(_qwen3(config), slides=False),
    "xverse": _xverse,
}
