"""Gated DeltaNet: the recurrent layer of Qwen3.5 and Qwen3-Next, in place of attention."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from sidecar.errors import ConfigError
from sidecar.kernels.cache import DeltaWeights
from sidecar.kv_cache.layout import Recurrent, ring_rows
from sidecar.models.blocks.block import Block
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
class GatedDelta(Block):
    """A key head may serve several heads."""

    hidden: int
    key_heads: int
    heads: int
    key_dim: int
    value_dim: int
    taps: int
    is_interleaved: bool  # whether a projection has each key head's outputs together

    @classmethod
    def of(cls, config: Any, is_interleaved: bool = False) -> Self:
        key_heads, heads = config.linear_num_key_heads, config.linear_num_value_heads
        if heads % key_heads:
            raise ConfigError("linear_num_key_heads must divide linear_num_value_heads")
        if config.hidden_act not in ("silu", "swish"):
            raise ConfigError(f"the recurrent layers take silu, not hidden_act={config.hidden_act}")
        sizes = config.linear_key_head_dim, config.linear_value_head_dim
        taps = config.linear_conv_kernel_dim
        return cls(config.hidden_size, key_heads, heads, *sizes, taps, is_interleaved)

    @property
    def widths(self) -> tuple[int, int, int]:
        """Of q, k and v."""
        keys = self.key_heads * self.key_dim
        return keys, keys, self.heads * self.value_dim

    @property
    def activation_width(self) -> int:
        return 4 * sum(self.widths)

    @property
    def cache_specs(self) -> tuple[Recurrent]:
        shape = self.heads, self.key_dim, self.value_dim
        return (Recurrent(shape, ring_rows(self.taps), sum(self.widths) + 2 * self.heads),)

    def split(self, ranks: int) -> Self:
        if self.key_heads % ranks:
            raise ConfigError(
                f"tp_size={ranks} must divide the recurrent layers' {self.key_heads} key heads"
            )
        return replace(self, key_heads=self.key_heads // ranks, heads=self.heads // ranks)

    def parameters(self, layer: str) -> list[Parameter]:
        block, channels, values = f"{layer}.linear_attn", sum(self.widths), self.widths[2]
        wide = {"in_proj_qkv": channels, "in_proj_z": values}
        narrow = {"in_proj_b": self.heads, "in_proj_a": self.heads}
        wide_cut = by_heads = Cut(OUTPUTS, tuple(Section(x, self.key_heads) for x in self.widths))
        if self.is_interleaved:
            wide, narrow = {"in_proj_qkvz": channels + values}, {"in_proj_ba": 2 * self.heads}
            wide_cut = BY_OUTPUTS
        rates = (f"{block}.{name}" for name in ("A_log", "dt_bias"))
        return [
            *linear(block, "in_proj_qkvz", self.hidden, False, wide_cut, **wide),
            *linear(block, "in_proj_ba", self.hidden, False, BY_OUTPUTS, **narrow),
            plain(f"{block}.conv1d.weight", channels, 1, self.taps, cut=by_heads),
            *(plain(name, self.heads, cut=BY_OUTPUTS, is_fp32=True) for name in rates),
            plain(f"{block}.norm.weight", self.value_dim),
            *dense(f"{block}.out_proj", values, self.hidden, False, BY_INPUTS),
        ]

    def forward(self, x: torch.Tensor, context: Context) -> torch.Tensor:
        ops, batch, (cache,) = context.ops, context.batch, context.states
        qkvz, ba = (context.project_whole(x, f"linear_attn.in_proj_{y}") for y in ("qkvz", "ba"))
        *qkv, z = self._columns(qkvz, (*self.widths, self.widths[2]))
        x = torch.cat([*qkv, *self._columns(ba, (self.heads, self.heads))], dim=1)
        own = (context.weight(f"linear_attn.{y}") for y in ("conv1d.weight", "A_log", "dt_bias"))
        out = ops.delta_rule(x, DeltaWeights(*own), cache, batch.state_rows)
        batch.remember(x, cache)
        out = ops.gated_norm(out, z, context.weight("linear_attn.norm.weight"), context.norming[0])
        return context.project(out, "linear_attn.out_proj")

    def _columns(self, x: torch.Tensor, sizes: tuple[int, ...]) -> list[torch.Tensor]:
        groups = self.key_heads if self.is_interleaved else 1
        parts = x.unflatten(1, (groups, -1)).split([size // groups for size in sizes], dim=2)
        return [each.flatten(1) for each in parts]
