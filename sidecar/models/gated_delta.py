"""Gated DeltaNet: the recurrent layer of Qwen3.5 and Qwen3-Next, in place of attention."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from sidecar.config import PAGE_SIZE
from sidecar.errors import ConfigError
from sidecar.kernels.cache import DeltaWeights, StateCache
from sidecar.kernels.ops import Ops
from sidecar.kv_cache.layout import Recurrent
from sidecar.models.forward_batch import ForwardBatch
from sidecar.models.layout import Parameter, linear, plain


@dataclass(frozen=True)
class GatedDelta:
    """The layer's sizes, parameters and forward pass. A key head may serve several heads."""

    layers: frozenset[int]  # the others attend
    key_heads: int
    heads: int
    key_dim: int
    value_dim: int
    taps: int
    eps: float
    is_interleaved: bool  # whether a projection has each key head's outputs together

    @classmethod
    def of(cls, config: Any, is_interleaved: bool = False) -> "GatedDelta":
        kinds, key_heads = config.layer_types, config.linear_num_key_heads
        if others := {*kinds} - {"linear_attention", "full_attention"}:
            raise ConfigError(f"layer_types has {min(others)}, which {config.model_type} lacks")
        if "full_attention" not in kinds:
            raise ConfigError("layer_types must have a full_attention layer")
        if (heads := config.linear_num_value_heads) % key_heads:
            raise ConfigError("linear_num_key_heads must divide linear_num_value_heads")
        if config.hidden_act not in ("silu", "swish"):
            raise ConfigError(f"the recurrent layers take silu, not hidden_act={config.hidden_act}")
        layers = frozenset(i for i, kind in enumerate(kinds) if kind == "linear_attention")
        dims = config.linear_key_head_dim, config.linear_value_head_dim
        taps = config.linear_conv_kernel_dim
        return cls(layers, key_heads, heads, *dims, taps, config.rms_norm_eps, is_interleaved)

    @property
    def widths(self) -> tuple[int, int, int]:
        """Of q, k and v."""
        keys = self.key_heads * self.key_dim
        return keys, keys, self.heads * self.value_dim

    @property
    def cache_spec(self) -> Recurrent:
        shape = self.heads, self.key_dim, self.value_dim
        return Recurrent(shape, PAGE_SIZE + self.taps - 1, sum(self.widths) + 2 * self.heads)

    def split(self, ranks: int) -> "GatedDelta":
        return replace(self, key_heads=self.key_heads // ranks, heads=self.heads // ranks)

    def parameters(self, block: str, hidden: int) -> list[Parameter]:
        channels, values = sum(self.widths), self.widths[2]
        wide = {"in_proj_qkv": channels, "in_proj_z": values}
        narrow = {"in_proj_b": self.heads, "in_proj_a": self.heads}
        if self.is_interleaved:
            wide, narrow = {"in_proj_qkvz": channels + values}, {"in_proj_ba": 2 * self.heads}
        rates = (plain(f"{block}.{name}", self.heads) for name in ("A_log", "dt_bias"))
        return [
            *linear(block, "in_proj_qkvz", hidden, False, **wide),
            *linear(block, "in_proj_ba", hidden, False, **narrow),
            plain(f"{block}.conv1d.weight", channels, 1, self.taps),
            *(each._replace(is_fp32=True) for each in rates),
            plain(f"{block}.norm.weight", self.value_dim),
            *linear(block, "out_proj", values, False, out_proj=hidden),
        ]

    def forward(
        self,
        project: Callable[[str], torch.Tensor],
        block: str,
        weights: Mapping[str, torch.Tensor],
        ops: Ops,
        cache: StateCache,
        batch: ForwardBatch,
    ) -> torch.Tensor:
        """The input of `out_proj`. `project` multiplies the layer's input by a named matrix."""
        qkvz, ba = (project(f"{block}.in_proj_{name}") for name in ("qkvz", "ba"))
        sizes = *self.widths, self.widths[2]
        *qkv, z = self._columns(qkvz, sizes)
        x = torch.cat([*qkv, *self._columns(ba, (self.heads, self.heads))], dim=1)
        own = (weights[f"{block}.{name}"] for name in ("conv1d.weight", "A_log", "dt_bias"))
        out = ops.delta_rule(x, DeltaWeights(*own), cache, batch.state_rows)
        batch.remember(x, cache)
        return ops.gated_norm(out, z, weights[f"{block}.norm.weight"], self.eps)

    def _columns(self, x: torch.Tensor, sizes: tuple[int, ...]) -> list[torch.Tensor]:
        groups = self.key_heads if self.is_interleaved else 1
        parts = x.unflatten(1, (groups, -1)).split([size // groups for size in sizes], dim=2)
        return [each.flatten(1) for each in parts]
