"""Granite 4, Bamba, Falcon-H1 and Nemotron-H, which mix Mamba-2 with attention."""

from dataclasses import replace
from importlib.metadata import version
from typing import Any

from packaging.version import Version

from sidecar.errors import ConfigError
from sidecar.kernels.routing import Routing
from sidecar.models.architecture import Architecture, Layer, Sublayer
from sidecar.models.blocks.attention import Attention
from sidecar.models.blocks.block import Block, Scaled, Sum
from sidecar.models.blocks.experts import Experts
from sidecar.models.blocks.mamba2 import Mamba2
from sidecar.models.blocks.mlp import MLP, activation_of
from sidecar.models.families.deepseek import grouped_routing
from sidecar.models.families.llama_like import by_type, experts_of, llama_like, mlp_of

_BAMBA_NORMS = "input_layernorm", "pre_ff_layernorm"
_GRANITE_RENAMES = (
    (r"moe\.input_linear\.weight", "moe.experts.gate_up_proj"),
    (r"moe\.output_linear\.weight", "moe.experts.down_proj"),
    (r"\.router\.layer\.", ".router."),
)


def granite4(config: Any) -> Architecture:
    attention = Attention.of(
        config, config.attention_bias, score_scale=config.attention_multiplier,
        has_rope=config.position_embedding_type == "rope",
    )  # fmt: skip
    mamba = Mamba2.of(config, "GraniteMoeHybridMambaLayer", "mamba")
    names = {"name": "shared_mlp", "fused": "input_linear", "down": "output_linear"}
    block: Block = mlp_of(config, config.shared_intermediate_size, **names)
    if config.num_local_experts:
        block = experts_of(
            config, config.num_local_experts, config.intermediate_size,
            Routing(config.num_experts_per_tok, True), name="block_sparse_moe.experts",
            router="block_sparse_moe.router", shared=block,
        )  # fmt: skip
    mixers = by_type(config.layer_types, {"linear_attention": mamba, "full_attention": attention})
    scale = config.residual_multiplier
    return llama_like(
        config, [Scaled(each, scale) for each in mixers], Scaled(block, scale),
        input_scale=config.embedding_multiplier, logit_scale=1 / config.logits_scaling,
        renames=_GRANITE_RENAMES, fused_modules=("input_linear",),
    )  # fmt: skip


def bamba(config: Any) -> Architecture:
    kinds = {
        "linear_attention": Mamba2.of(config, "BambaMixer", "mamba"),
        "full_attention": Attention.of(config, config.attention_bias),
    }
    mixers = by_type(config.layers_block_type, kinds)
    mlp = mlp_of(config, has_bias=config.mlp_bias, name="feed_forward")
    return llama_like(
        config, mixers, mlp, _BAMBA_NORMS, turns_part=True, final_norm="final_layernorm"
    )


def falcon_h1(config: Any) -> Architecture:
    """Each layer has both mixers, and a multiplier at nearly every step."""
    attention = Attention.of(config, config.attention_bias)
    attention = replace(attention, score_scale=config.key_multiplier * attention.head_dim**-0.5)
    mamba = Mamba2.of(config, "FalconH1Mixer", "mamba")
    mamba = replace(mamba, multipliers=(*config.ssm_multipliers,))
    mixers = (
        Scaled(attention, config.attention_out_multiplier, config.attention_in_multiplier),
        Scaled(mamba, config.ssm_out_multiplier, config.ssm_in_multiplier),
    )
    gate_scale, scale = config.mlp_multipliers
    mlp = mlp_of(config, has_bias=config.mlp_bias, name="feed_forward", gate_scale=gate_scale)
    return llama_like(
        config, Sum(mixers), Scaled(mlp, scale), _BAMBA_NORMS, final_norm="final_layernorm",
        input_scale=config.embedding_multiplier, logit_scale=config.lm_head_multiplier,
        takes_embeddings=False,  # transformers would not scale those
    )  # fmt: skip


def nemotron_h(config: Any) -> Architecture:
    """Each layer is one block."""
    if Version(version("transformers")) < Version("5.17"):
        raise ConfigError(
            "Nemotron-H needs transformers 5.17 or later: an earlier one's layer clamps its steps "
            "otherwise, so a trainer could disagree with the engine"
        )
    mlp = MLP(
        config.hidden_size, config.intermediate_size,
        activation_of(config.mlp_hidden_act, is_gated=False), config.mlp_bias, "mixer", "up_proj",
        ("up_proj",),
    )  # fmt: skip
    kinds = {
        "linear_attention": Mamba2.of(config, "NemotronHMamba2Mixer", "mixer"),
        "full_attention": Attention.of(config, has_rope=False, name="mixer"),
        "mlp": mlp,
    }
    if "moe" in config.layer_types:
        width = config.moe_shared_expert_intermediate_size
        kinds["moe"] = Experts(
            config.hidden_size, config.n_routed_experts, config.moe_intermediate_size,
            grouped_routing(config), mlp.activation, "mixer.experts", "mixer.gate",
            routes_in_fp32=True, choice_bias="mixer.gate.e_score_correction_bias",
            shared=replace(mlp, width=width, name="mixer.shared_experts"),
            latent=config.moe_latent_size, latent_bias=config.mlp_bias,
        )  # fmt: skip
    return Architecture(
        tuple(Layer((Sublayer("norm", each),)) for each in by_type(config.layer_types, kinds)),
        config.layer_norm_epsilon, embedding="embeddings", final_norm="norm_f", unused=("mtp.",),
    )  # fmt: skip
