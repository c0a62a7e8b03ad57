"""The architectures that our own decoder runs, each as its differences from Llama."""

from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from typing import Any

from sidecar.errors import ConfigError
from sidecar.kernels.routing import Routing
from sidecar.models.gated_delta import GatedDelta
from sidecar.models.latent_attention import LatentAttention
from sidecar.models.layout import NUMBERED_EXPERTS, Renames


@dataclass(frozen=True)
class Experts:
    """The shape and the routing of a mixture of experts."""

    count: int
    width: int
    routing: Routing
    layers: Container[int]  # the others are dense
    router: str = "gate"
    shared: str = "shared_expert"  # an expert that every token takes
    shared_width: int = 0
    gates_shared: bool = False
    routes_in_fp32: bool = False
    clamp: tuple[float, float] | None = None  # gpt-oss's experts; see `Mixture`

    @property
    def choices(self) -> int:
        return self.routing.choices

    def check(self) -> None:
        size, rest = divmod(self.count, max(groups := self.routing.groups, 1))
        kept = min(self.routing.kept_groups, groups)
        if rest or (kept < groups and size <= self.routing.is_sigmoid):
            raise ConfigError(f"n_group={groups} does not suit {self.count} experts")
        if not 0 < (self.choices or 0) <= size * kept:
            raise ConfigError(f"the config chooses {self.choices} of {size * kept} experts")


@dataclass(frozen=True)
class Traits:
    """How one architecture differs from Llama, whose values are the defaults."""

    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    gates_attention: bool = False  # by a sigmoid of more outputs of `q_proj`
    has_sinks: bool = False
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
    latent: LatentAttention | None = None
    has_draft_layer: bool = False  # in checkpoints, behind the last; it is left unread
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
    shape = config.num_experts, config.moe_intermediate_size
    routing = Routing(config.num_experts_per_tok, config.norm_topk_prob)
    return Experts(*shape, routing, layers, **more) if config.num_experts else None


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
        config.num_experts, config.moe_intermediate_size, Routing(config.num_experts_per_tok, True),
        range(config.num_hidden_layers), shared_width=config.shared_expert_intermediate_size,
        gates_shared=True,
    )  # fmt: skip
    return _qwen_hybrid(config, GatedDelta.of(config), experts)


def _qwen3_next(config: Any) -> Traits:
    width = config.shared_expert_intermediate_size
    experts = _qwen_experts(config, shared_width=width, gates_shared=True)
    return _qwen_hybrid(config, GatedDelta.of(config, is_interleaved=True), experts)


def _mixtral(config: Any) -> Traits:
    shape = config.num_local_experts, config.intermediate_size
    return Traits(
        slides=True,
        experts=Experts(
            *shape, Routing(config.num_experts_per_tok, True), range(config.num_hidden_layers)
        ),
        renames=((r"\.block_sparse_moe\.", ".mlp."), *NUMBERED_EXPERTS),
    )


def _deepseek_experts(config: Any) -> Experts | None:
    is_v2, choices = config.model_type == "deepseek_v2", config.num_experts_per_tok
    is_sigmoid, scale = not is_v2, config.routed_scaling_factor
    routing = Routing(choices, is_sigmoid and bool(config.norm_topk_prob), is_sigmoid, scale)
    if is_v2 and config.topk_method not in ("greedy", "group_limited_greedy"):
        raise ConfigError(f"topk_method {config.topk_method!r} is not supported")
    if not (is_v2 and config.topk_method == "greedy"):
        routing = routing._replace(groups=config.n_group or 1, kept_groups=config.topk_group or 1)
    if config.model_type == "glm4_moe_lite":
        layers = {index for index, kind in enumerate(config.mlp_layer_types) if kind == "sparse"}
    else:
        layers = {*range(config.first_k_dense_replace, config.num_hidden_layers)}
    if not layers:
        return None
    return Experts(
        config.n_routed_experts, width := config.moe_intermediate_size, routing, layers,
        shared="shared_experts", shared_width=width * config.n_shared_experts, routes_in_fp32=True,
    )  # fmt: skip


def _deepseek(config: Any) -> Traits:
    latent = LatentAttention.of(config)
    return Traits(
        mlp_bias=config.model_type == "deepseek_v2" and config.mlp_bias, latent=latent,
        score_scale=latent.score_scale(config.rope_parameters), experts=_deepseek_experts(config),
        has_draft_layer=True,
    )  # fmt: skip


def _glm4_moe(config: Any) -> Traits:
    return Traits(
        config.attention_bias, qk_norm=config.use_qk_norm, turns_part=True,
        experts=_deepseek_experts(config), has_draft_layer=True,
    )  # fmt: skip


def _gpt_oss(config: Any) -> Traits:
    # Older versions of transformers have these two in their code.
    clamp = getattr(config, "swiglu_alpha", 1.702), getattr(config, "swiglu_limit", 7.0)
    experts = Experts(
        config.num_local_experts, config.intermediate_size,
        Routing(config.num_experts_per_tok, True), range(config.num_hidden_layers), "router",
        clamp=clamp,
    )  # fmt: skip
    has_bias = config.attention_bias
    return Traits(has_bias, has_bias, has_sinks=True, slides=True, experts=experts)


def _xverse(config: Any) -> Traits:
    """The dense and the sparse models have one model type."""
    if not getattr(config, "num_experts", None):
        return Traits()
    width, layers = config.intermediate_size, range(config.num_hidden_layers)
    shared_width = width * (getattr(config, "num_shared_experts", None) or 0)
    shape = config.num_experts, width, Routing(config.moe_top_k, True)
    return Traits(experts=Experts(*shape, layers, "router", "shared_experts", shared_width))


DECODER_FAMILIES: dict[str, Callable[[Any], Traits]] = {
    "deepseek_v2": _deepseek,
    "deepseek_v3": _deepseek,
    "gemma2": lambda config: _gemma(config, score_softcap=config.attn_logit_softcapping),
    "gemma3_text": lambda config: _gemma(config, qk_norm=True),
    "glm4_moe": _glm4_moe,
    "glm4_moe_lite": _deepseek,
    "gpt_oss": _gpt_oss,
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
