"""Qwen2, Qwen3, and the hybrids Qwen3-Next and Qwen3.5, each dense or with experts."""

from collections.abc import Sequence
from typing import Any

from sidecar.kernels.routing import Routing
from sidecar.models.architecture import Architecture
from sidecar.models.blocks.attention import Attention
from sidecar.models.blocks.block import Block
from sidecar.models.blocks.experts import Experts
from sidecar.models.blocks.gated_delta import GatedDelta
from sidecar.models.families.llama_like import by_type, experts_of, llama_like, mlp_of, sliding


def qwen2(config: Any) -> Architecture:
    return llama_like(config, sliding(config, Attention.of(config, qkv_bias=True)))


def qwen2_moe(config: Any) -> Architecture:
    attention = sliding(config, Attention.of(config, qkv_bias=config.qkv_bias))
    return llama_like(config, attention, _some_sparse(config, has_shared=True))


def qwen3(config: Any) -> Architecture:
    return llama_like(config, sliding(config, _attention(config)))


def qwen3_moe(config: Any) -> Architecture:
    return llama_like(config, sliding(config, _attention(config)), _some_sparse(config, False))


def qwen3_vl(config: Any) -> Architecture:
    return llama_like(config, _attention(config))


def qwen3_next(config: Any) -> Architecture:
    return _hybrid(config, _some_sparse(config, has_shared=True), is_interleaved=True)


def qwen3_5(config: Any) -> Architecture:
    return _hybrid(config, mlp_of(config))


def qwen3_5_moe(config: Any) -> Architecture:
    return _hybrid(config, _experts(config, normalizes=True, has_shared=True))


def _attention(config: Any, is_gated: bool = False) -> Attention:
    return Attention.of(config, config.attention_bias, qk_norm=True, is_gated=is_gated)


def _hybrid(
    config: Any, feed_forwards: Block | Sequence[Block], is_interleaved: bool = False
) -> Architecture:
    blocks = {
        "linear_attention": GatedDelta.of(config, is_interleaved),
        "full_attention": _attention(config, is_gated=True),
    }
    mixers = by_type(config.layer_types, blocks)
    return llama_like(config, mixers, feed_forwards, turns_part=True, norm_offset=1.0)


def _experts(config: Any, normalizes: bool, has_shared: bool) -> Experts:
    shared = {}
    if has_shared and (width := config.shared_expert_intermediate_size):
        mlp = mlp_of(config, width, name="mlp.shared_expert")
        shared = {"shared": mlp, "shared_gate": "mlp.shared_expert_gate"}
    routing = Routing(config.num_experts_per_tok, normalizes)
    return experts_of(config, config.num_experts, config.moe_intermediate_size, routing, **shared)


def _some_sparse(config: Any, has_shared: bool) -> Block | list[Block]:
    mlp, step, count = mlp_of(config), config.decoder_sparse_step, config.num_hidden_layers
    if not config.num_experts:
        return mlp
    experts = _experts(config, config.norm_topk_prob, has_shared)
    sparse = {*range(step - 1, count, step)} - {*config.mlp_only_layers}
    return [experts if index in sparse else mlp for index in range(count)]
