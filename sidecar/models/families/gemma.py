"""Gemma 2, 3 and 4, which norm each block's output as well as its input."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch

from sidecar.errors import ConfigError
from sidecar.kernels.routing import Routing
from sidecar.models.architecture import Architecture, Layer, Sublayer
from sidecar.models.blocks.attention import Attention
from sidecar.models.blocks.block import Block
from sidecar.models.blocks.context import Context
from sidecar.models.blocks.experts import Experts
from sidecar.models.blocks.mlp import MLP, activation_of
from sidecar.models.blocks.per_layer_inputs import PerLayerInputs
from sidecar.models.families.llama_like import sliding
from sidecar.models.layer_config import layer_config
from sidecar.models.layout import Parameter, plain

_NORMS = (
    "post_feedforward_layernorm_1",
    "pre_feedforward_layernorm_2",
    "post_feedforward_layernorm_2",
)


@dataclass(frozen=True)
class _MLPAndExperts(Block):
    """Gemma 4's. The experts and their router each norm the stream in a way of their own."""

    is_split: ClassVar[bool] = False

    mlp: MLP
    experts: Experts

    @property
    def activation_width(self) -> int:
        return self.mlp.activation_width + self.experts.activation_width + 6 * self.mlp.hidden

    def leaves(self) -> Iterator[Block]:
        yield from (self.mlp, self.experts)

    def parameters(self, layer: str) -> list[Parameter]:
        names = ("router.scale", *(f"{norm}.weight" for norm in _NORMS))
        vectors = (plain(f"{layer}.{name}", self.mlp.hidden) for name in names)
        return [*self.mlp.parameters(layer), *self.experts.parameters(layer), *vectors]

    def forward(self, x: torch.Tensor, context: Context) -> torch.Tensor:
        after_mlp, before, after = (context.weight(f"{norm}.weight") for norm in _NORMS)
        stream = context.stream.total[None]
        routed = context.normed(stream, context.weight("router.scale")) * self.mlp.hidden**-0.5
        mixed = self.experts.mix(context.normed(stream, before), context, routed)
        pairs = (self.mlp.forward(x, context), after_mlp), (mixed, after)
        return torch.stack([context.normed(context.summed(parts), norm) for parts, norm in pairs])


def gemma2(config: Any) -> Architecture:
    return _gemma2_or_3(config, score_softcap=config.attn_logit_softcapping)


def gemma3(config: Any) -> Architecture:
    return _gemma2_or_3(config, qk_norm=True)


def gemma4(config: Any) -> Architecture:
    activation, count = activation_of(config.hidden_activation), config.num_hidden_layers
    inputs, layers, unused = None, [], []
    if width := getattr(config, "hidden_size_per_layer_input", 0):
        if (vocab_size := config.vocab_size_per_layer_input) < config.vocab_size:
            raise ConfigError("vocab_size_per_layer_input must be at least vocab_size")
        inputs = PerLayerInputs(config.hidden_size, width, count, vocab_size, activation)
    last = (Sublayer(None, inputs, "post_per_layer_input_norm"),) if inputs else ()
    for index in range(count):
        attention = _gemma4_attention(config, index)
        is_wide = attention.source is not None and config.use_double_wide_mlp
        mlp = MLP(config.hidden_size, config.intermediate_size << is_wide, activation)
        has_experts = getattr(config, "enable_moe_block", False)
        block = _MLPAndExperts(mlp, _gemma4_experts(config, activation)) if has_experts else mlp
        layers.append(Layer((*_sublayers(attention, block), *last), "layer_scalar"))
        if attention.source is not None:  # checkpoints have its keys and values all the same
            unused += [f"layers.{index}.self_attn.{kind}_" for kind in "kv"]
    return _architecture(
        config, layers, per_layer_inputs=inputs, takes_embeddings=not inputs, unused=(*unused,)
    )


def _gemma2_or_3(config: Any, **traits: Any) -> Architecture:
    scale = config.query_pre_attn_scalar**-0.5
    attention = Attention.of(config, config.attention_bias, score_scale=scale, **traits)
    mlp = MLP(config.hidden_size, config.intermediate_size, activation_of(config.hidden_activation))
    layers = [Layer(_sublayers(each, mlp)) for each in sliding(config, attention)]
    return _architecture(config, layers, norm_offset=1.0)


def _sublayers(attention: Attention, feed_forward: Block) -> tuple[Sublayer, ...]:
    return (
        Sublayer("input_layernorm", attention, "post_attention_layernorm"),
        Sublayer("pre_feedforward_layernorm", feed_forward, "post_feedforward_layernorm"),
    )


def _architecture(config: Any, layers: list[Layer], **traits: Any) -> Architecture:
    return Architecture(
        (*layers,), config.rms_norm_eps, embedding_scale=config.hidden_size**0.5,
        logit_softcap=config.final_logit_softcapping, **traits,
    )  # fmt: skip


def _gemma4_attention(config: Any, index: int) -> Attention:
    kind, own = config.layer_types[index], layer_config(config, index)
    num_storing = len(config.layer_types) - config.num_kv_shared_layers
    is_full, source = kind != "sliding_attention", None
    if index >= num_storing:
        alike = [i for i in range(num_storing) if config.layer_types[i] == kind]
        if not alike:
            raise ConfigError(f"num_kv_shared_layers leaves no {kind} layer to share keys with")
        source = alike[-1]
    attention = Attention.of(
        own, config.attention_bias, window=None if is_full else config.sliding_window, qk_norm=True,
        norms_values=True, score_scale=1.0, keys_are_values=is_full and config.attention_k_eq_v,
        source=source,
    )  # fmt: skip
    if is_full and own is config and getattr(config, "global_head_dim", None):  # older transformers
        heads = attention.keys_are_values and config.num_global_key_value_heads
        heads = heads or attention.kv_heads
        return replace(attention, head_dim=config.global_head_dim, kv_heads=heads)
    return attention


def _gemma4_experts(config: Any, activation: str) -> Experts:
    return Experts(
        config.hidden_size, config.num_experts, config.moe_intermediate_size,
        Routing(config.top_k_experts, True), activation, "experts", "router.proj",
        scales="router.per_expert_scale",
    )  # fmt: skip
