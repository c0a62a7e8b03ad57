"""Gated DeltaNet: the recurrent layer of Qwen3.5 and Qwen3-Next, in place of attention."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from sidecar.errors import ConfigError
from sidecar.kernels.cache import DeltaWeights
from sidecar.kv_cache.layout import Recurrent, delta_cache, ring_rows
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
        sizes = self.key_heads, self.heads, self.key_dim, self.value_dim
        return (delta_cache(*sizes, ring_rows(self.taps)),)

    def split(self, ranks: int) -> Self:
        if self.key_heads % ranks:
            raise ConfigError(
                f"tp_size={ranks} must divide the recurrent layers' {self.key_heads} key heads"
            )
        return replace(self, key_heads=self.key_heads // ranks, heads=self.heads // ranks)

    def parameters(self, layer: str) -> list[Parameter]:
        block, channels, values = f"{layer}.linear_attn", sum(self.widths), self.widths[2]
        parts = {"qkv": channels, "b": self.heads, "a": self.heads, "z": values}
        cut = by_heads = Cut(OUTPUTS, tuple(Section(x, self.key_heads) for x in self.widths))
        if self.is_interleaved:
            parts, cut = {"qkvz": channels + values, "ba": 2 * self.heads}, BY_OUTPUTS
        widths = {f"in_proj_{name}": width for name, width in parts.items()}
        rates = (f"{block}.{name}" for name in ("A_log", "dt_bias"))
        return [
            *linear(block, "in_proj", self.hidden, False, cut, **widths),
            plain(f"{block}.conv1d.weight", channels, 1, self.taps, cut=by_heads),
            *(plain(name, self.heads, cut=BY_OUTPUTS, is_fp32=True) for name in rates),
            plain(f"{block}.norm.weight", self.value_dim),
            *dense(f"{block}.out_proj", values, self.hidden, False, BY_INPUTS),
        ]

    def forward(self, x: torch.Tensor, context: Context) -> torch.Tensor:
        ops, (cache,) = context.ops, context.states
        parts = context.project(x, "linear_attn.in_proj")
        x = parts[0] if len(parts) == 1 else parts.sum(0)
        x, z = self._ungrouped(x) if self.is_interleaved else x.tensor_split([-self.widths[2]], 1)
        own = (context.weight(f"linear_attn.{y}") for y in ("conv1d.weight", "A_log", "dt_bias"))
        out = ops.delta_rule(x, DeltaWeights(*own), cache, context.batch.state_rows)
        out = ops.gated_norm(out, z, context.weight("linear_attn.norm.weight"), context.norming[0])
        return context.project(out, "linear_attn.out_proj")

    def _ungrouped(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The delta rule's inputs, and the gate."""

        def columns(x: torch.Tensor, *sizes: int) -> list[torch.Tensor]:
            own = [size // self.key_heads for size in sizes]
            return [each.flatten(1) for each in x.unflatten(1, (self.key_heads, -1)).split(own, 2)]

        qkvz, ba = x.tensor_split([-2 * self.heads], 1)
        *qkv, z = columns(qkvz, *self.widths, self.widths[2])
        return torch.cat([*qkv, *columns(ba, self.heads, self.heads)], dim=1), z
