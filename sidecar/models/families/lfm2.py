"""LFM2, dense or with experts. Most of its layers have a short convolution for attention."""

from collections.abc import Sequence
from typing import Any

from sidecar.kernels.routing import Routing
from sidecar.models.architecture import Architecture
from sidecar.models.blocks.attention import Attention
from sidecar.models.blocks.block import Block
from sidecar.models.blocks.convolution import ShortConvolution
from sidecar.models.blocks.experts import Experts
from sidecar.models.blocks.mlp import MLP
from sidecar.models.families.llama_like import by_type, llama_like
from sidecar.models.layout import NUMBERED_EXPERTS


def lfm2(config: Any) -> Architecture:
    width = config.intermediate_size
    if config.block_auto_adjust_ff_dim:
        width = int(2 * width / 3)
        if (multiplier := config.block_ffn_dim_multiplier) is not None:
            width = int(multiplier * width)
            width += -width % config.block_multiple_of
    return _architecture(config, _mlp(config, width))


def lfm2_moe(config: Any) -> Architecture:
    routing = Routing(
        config.num_experts_per_tok, config.norm_topk_prob, True, config.routed_scaling_factor,
        epsilon=1e-6,
    )  # fmt: skip
    experts = Experts(
        config.hidden_size, config.num_experts, config.moe_intermediate_size, routing,
        name="feed_forward.experts", router="feed_forward.gate",
        choice_bias="feed_forward.expert_bias" if config.use_expert_bias else None,
    )  # fmt: skip
    mlp, layers = _mlp(config, config.intermediate_size), range(config.num_hidden_layers)
    blocks = [mlp if index < config.num_dense_layers else experts for index in layers]
    renames = tuple((rf"(experts\.\d+){old}", rf"\1{new}") for old, new in NUMBERED_EXPERTS)
    return _architecture(config, blocks, renames=renames)


def _mlp(config: Any, width: int) -> MLP:
    return MLP(config.hidden_size, width, name="feed_forward", parts=("w1", "w3"), down="w2")


def _architecture(config: Any, blocks: Block | Sequence[Block], **traits: Any) -> Architecture:
    hidden = config.hidden_size
    convolution = ShortConvolution(hidden, hidden, config.conv_L_cache, config.conv_bias)
    attention = Attention.of(config, qk_norm=True, output="out_proj", head_norm="layernorm")
    kinds = {"conv": convolution, "full_attention": attention}
    return llama_like(
        config, by_type(config.layer_types, kinds), blocks, ("operator_norm", "ffn_norm"),
        norm_eps=config.norm_eps, final_norm="embedding_norm", **traits,
    )  # fmt: skip
