"""Attention with grouped KV heads, over paged keys and values."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from sidecar.kv_cache.layout import CacheSpec, Full, Window
from sidecar.models.blocks.block import Block, split_heads
from sidecar.models.blocks.context import Context
from sidecar.models.layout import (
    BY_INPUTS,
    BY_OUTPUTS,
    OUTPUTS,
    Cut,
    Parameter,
    Section,
    dense,
    linear,
    plain,
)


@dataclass(frozen=True)
class Attention(Block):
    """The defaults are Llama's."""

    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    qkv_bias: bool = False
    output_bias: bool = False
    window: int | None = None  # how many tokens a query sees
    has_rope: bool = True
    qk_norm: bool = False
    norms_values: bool = False
    is_gated: bool = False  # by a sigmoid of more outputs of `q_proj`
    has_sinks: bool = False
    score_scale: float | None = None
    score_softcap: float | None = None
    keys_are_values: bool = False  # before their norms and rope
    source: int | None = None  # an earlier layer, whose keys and values it reads
    name: str = "self_attn"
    output: str = "o_proj"
    head_norm: str = "norm"

    @classmethod
    def of(cls, config: Any, has_bias: bool = False, **traits: Any) -> Self:
        hidden, heads = config.hidden_size, config.num_attention_heads
        kv_heads = getattr(config, "num_key_value_heads", None) or heads
        head_dim = getattr(config, "head_dim", None) or hidden // heads
        biases: dict[str, Any] = {"qkv_bias": has_bias, "output_bias": has_bias}
        return cls(hidden, heads, kv_heads, head_dim, **biases | traits)

    @property
    def rope_dim(self) -> int:
        return self.head_dim * self.has_rope

    @property
    def activation_width(self) -> int:
        return (5 + 4 * self.is_gated) * self.heads * self.head_dim

    @property
    def cache_specs(self) -> tuple[CacheSpec, ...]:
        if self.source is not None:
            return ()
        heads = self.kv_heads, self.head_dim
        return (Window(*heads, self.window) if self.window else Full(*heads),)

    def split(self, ranks: int) -> Self:
        nouns = "the model's {} query heads", "its {} KV heads"
        heads, kv_heads = split_heads(ranks, self.heads, self.kv_heads, nouns)
        return replace(self, heads=heads, kv_heads=kv_heads)

    def parameters(self, layer: str) -> list[Parameter]:
        block, width = f"{layer}.{self.name}", self.heads * self.head_dim
        kinds = "q" if self.source is not None else "qk" if self.keys_are_values else "qkv"
        queries = Section(width << self.is_gated, self.heads)
        keys = Section(self.kv_heads * self.head_dim, self.kv_heads, repeats=True)
        sections = {f"{kind}_proj": queries if kind == "q" else keys for kind in kinds}
        cut = Cut(OUTPUTS, (*sections.values(),))
        widths = {name: each.length for name, each in sections.items()}
        norms = [f"{block}.{kind}_{self.head_norm}.weight" for kind in kinds[:2]]
        return [
            *linear(block, "qkv_proj", self.hidden, self.qkv_bias, cut, **widths),
            *(plain(name, self.head_dim) for name in norms if self.qk_norm),
            *[plain(f"{block}.sinks", self.heads, cut=BY_OUTPUTS)] * self.has_sinks,
            *dense(f"{block}.{self.output}", width, self.hidden, self.output_bias, BY_INPUTS),
        ]

    def forward(self, x: torch.Tensor, context: Context) -> torch.Tensor:
        batch, width, gate = context.batch, self.heads * self.head_dim, None
        x = context.project(x, f"{self.name}.qkv_proj")
        if self.is_gated:  # each head has its query and then its gate
            q, gate = x[..., : 2 * width].unflatten(2, (-1, 2, self.head_dim)).unbind(3)
            x = torch.cat([q.flatten(2), x[..., 2 * width :]], dim=2)
        if self.keys_are_values and self.source is None:
            x = torch.cat([x, x[..., width:]], dim=2)
        cache = context.kv._replace(
            score_scale=self.score_scale,
            softcap=self.score_softcap,
            sinks=context.find(f"{self.name}.sinks"),
        )
        norms = [context.find(f"{self.name}.{kind}_{self.head_norm}.weight") for kind in "qk"]
        slots = batch.slots if self.source is None else None
        x = context.ops.rope_and_store(
            x, cache, batch.positions, slots, context.rope, *norms, *context.norming,
            self.norms_values,
        )  # fmt: skip
        x = batch.attend(x, cache)
        if gate is not None:
            x = context.ops.gate_heads(x, gate)
        return context.project(x.flatten(1), f"{self.name}.{self.output}")
