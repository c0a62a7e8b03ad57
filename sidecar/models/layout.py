"""The decoder's parameters as data: Hugging Face's names and shapes, and how they are fused."""

import math
from typing import NamedTuple

from sidecar.models.spec import ModelSpec

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


class Parameter(NamedTuple):
    """One tensor of ours: the checkpoint's `parts`, stacked along the first axis."""

    name: str
    parts: dict[str, tuple[int, ...]]

    @property
    def shape(self) -> tuple[int, ...]:
        shapes = list(self.parts.values())
        return sum(shape[0] for shape in shapes), *shapes[0][1:]


class Layout(NamedTuple):
    parameters: list[Parameter]
    aliases: dict[str, str]  # a second name for a tied tensor

    @property
    def numel(self) -> int:
        return sum(math.prod(parameter.shape) for parameter in self.parameters)


def decoder_layout(spec: ModelSpec) -> Layout:
    hidden, mlp, traits = spec.hidden_size, spec.mlp_size, spec.traits
    q_width, kv_width = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim
    parameters = []

    def plain(name: str, *shape: int) -> None:
        parameters.append(Parameter(name, {name: shape}))

    def linear(block: str, name: str, inputs: int, has_bias: bool, **outputs: int) -> None:
        for kind, rest in [("weight", (inputs,)), ("bias", ())][: 1 + has_bias]:
            parts = {f"{block}.{part}.{kind}": (width, *rest) for part, width in outputs.items()}
            parameters.append(Parameter(f"{block}.{name}.{kind}", parts))

    plain(EMBEDDING, spec.vocab_size, hidden)
    for index in range(spec.num_layers):
        layer = f"model.layers.{index}"
        attention, feed_forward = f"{layer}.self_attn", f"{layer}.mlp"
        plain(f"{layer}.input_layernorm.weight", hidden)
        widths = {"q_proj": q_width, "k_proj": kv_width, "v_proj": kv_width}
        linear(attention, "qkv_proj", hidden, traits.qkv_bias, **widths)
        if traits.qk_norm:
            plain(f"{attention}.q_norm.weight", spec.head_dim)
            plain(f"{attention}.k_norm.weight", spec.head_dim)
        linear(attention, "o_proj", q_width, traits.output_bias, o_proj=hidden)
        plain(f"{layer}.post_attention_layernorm.weight", hidden)
        linear(feed_forward, "gate_up_proj", hidden, traits.mlp_bias, gate_proj=mlp, up_proj=mlp)
        linear(feed_forward, "down_proj", mlp, traits.mlp_bias, down_proj=hidden)
    plain("model.norm.weight", hidden)
    if not spec.is_tied:
        plain(HEAD, spec.vocab_size, hidden)
    return Layout(parameters, {HEAD: EMBEDDING} if spec.is_tied else {})
