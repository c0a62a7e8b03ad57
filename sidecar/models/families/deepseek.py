"""DeepSeek V2 and V3, and GLM-4 MoE, which has their experts."""

from typing import Any

from sidecar.errors import ConfigError
from sidecar.kernels.routing import Routing
from sidecar.models.architecture import Architecture
from sidecar.models.blocks.attention import Attention
from sidecar.models.blocks.block import Block
from sidecar.models.blocks.experts import Experts
from sidecar.models.blocks.latent_attention import LatentAttention
from sidecar.models.families.llama_like import experts_of, llama_like, mlp_of


def deepseek(config: Any) -> Architecture:
    return _with_experts(config, LatentAttention.of(config))


def glm4_moe(config: Any) -> Architecture:
    attention = Attention.of(config, qkv_bias=config.attention_bias, qk_norm=config.use_qk_norm)
    return _with_experts(config, attention, turns_part=True)


def grouped_routing(config: Any) -> Routing:
    """DeepSeek V3's: sigmoids, among the experts of the best groups."""
    return Routing(
        config.num_experts_per_tok, bool(config.norm_topk_prob), True, config.routed_scaling_factor,
        config.n_group or 1, config.topk_group or 1,
    )  # fmt: skip


def _with_experts(config: Any, attention: Block, **traits: Any) -> Architecture:
    count = config.num_hidden_layers
    has_bias = config.model_type == "deepseek_v2" and config.mlp_bias
    if config.model_type == "glm4_moe_lite":
        are_sparse = [kind == "sparse" for kind in config.mlp_layer_types]
    else:
        are_sparse = [index >= config.first_k_dense_replace for index in range(count)]
    mlp = mlp_of(config, has_bias=has_bias)
    sparse = _experts(config, has_bias) if any(are_sparse) else mlp
    blocks = [sparse if is_sparse else mlp for is_sparse in are_sparse]
    draft_layer = f"layers.{count}."  # in checkpoints, behind the last
    return llama_like(config, attention, blocks, unused=(draft_layer,), **traits)


def _experts(config: Any, has_bias: bool) -> Experts:
    routing, width = grouped_routing(config), config.moe_intermediate_size
    if config.model_type == "deepseek_v2":
        routing = routing._replace(normalizes=False, is_sigmoid=False)
        if config.topk_method == "greedy":
            routing = routing._replace(groups=1, kept_groups=1)
        elif config.topk_method != "group_limited_greedy":
            raise ConfigError(f"topk_method {config.topk_method!r} is not supported")
    shared_width = width * config.n_shared_experts
    shared = mlp_of(config, shared_width, has_bias=has_bias, name="mlp.shared_experts")
    return experts_of(
        config, config.n_routed_experts, width, routing, routes_in_fp32=True,
        choice_bias="mlp.gate.e_score_correction_bias" if routing.is_sigmoid else None,
        shared=shared if shared_width else None,
    )  # fmt: skip
