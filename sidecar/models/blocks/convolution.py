"""LFM2's short convolution between two gates, in place of attention."""

from dataclasses import dataclass, replace
from typing import Self

import torch

from sidecar.kernels.cache import StateCache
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
    plain,
)


@dataclass(frozen=True)
class ShortConvolution(Block):
    """It has no state but its last inputs."""

    hidden: int
    channels: int
    taps: int
    has_bias: bool

    @property
    def activation_width(self) -> int:
        return 6 * self.channels

    @property
    def cache_specs(self) -> tuple[Recurrent]:
        return (Recurrent((), ring_rows(self.taps), self.channels),)

    def split(self, ranks: int) -> Self:
        return replace(self, channels=self.channels // ranks)

    def parameters(self, layer: str) -> list[Parameter]:
        block, channels, has_bias = f"{layer}.conv", self.channels, self.has_bias
        thirds = Cut(OUTPUTS, (Section(channels, channels),) * 3)
        return [
            *dense(f"{block}.in_proj", self.hidden, 3 * channels, has_bias, thirds),
            *convolution(f"{block}.conv", channels, self.taps, has_bias, BY_OUTPUTS),
            *dense(f"{block}.out_proj", channels, self.hidden, has_bias, BY_INPUTS),
        ]

    def forward(self, x: torch.Tensor, context: Context) -> torch.Tensor:
        before, after, x = context.project_whole(x, "conv.in_proj").chunk(3, dim=1)
        mixed = convolve(before * x, "conv.conv", context.states[0], context)
        return context.project(after * mixed, "conv.out_proj")


def convolution(name: str, channels: int, taps: int, has_bias: bool, cut: Cut) -> list[Parameter]:
    weight = plain(f"{name}.weight", channels, 1, taps, cut=cut)
    return [weight, plain(f"{name}.bias", channels, cut=cut)][: 1 + has_bias]


def convolve(x: torch.Tensor, name: str, cache: StateCache, context: Context) -> torch.Tensor:
    taps, bias = context.weight(f"{name}.weight"), context.find(f"{name}.bias")
    return context.ops.convolve(x, taps, bias, cache.rings, context.batch.state_rows)
