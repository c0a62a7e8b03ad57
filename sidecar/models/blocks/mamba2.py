"""Mamba-2: the recurrent layer of Granite 4, Nemotron-H, Falcon-H1 and Bamba."""

from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any, Self

import torch
from torch.nn import functional

from sidecar.errors import ConfigError
from sidecar.kernels.cache import ScanWeights
from sidecar.kv_cache.layout import Recurrent, ring_rows
from sidecar.models.blocks.block import Block, split_heads
from sidecar.models.blocks.context import Context
from sidecar.models.blocks.convolution import convolution, convolve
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

_OF_EACH_HEAD = ("A_log", "dt_bias", "D")


@dataclass(frozen=True)
class Mamba2(Block):
    """A convolution, a scan and a gated norm. The heads of a group share B and C."""

    name: str
    hidden: int
    heads: int
    head_dim: int
    groups: int
    state_dim: int
    taps: int
    biases: tuple[bool, ...]  # of `in_proj`, the convolution and `out_proj`
    step_limits: tuple[float, ...]
    norm_groups: int  # over the heads of all ranks; 0 without a norm
    gates_first: bool  # before the norm
    multipliers: tuple[float, ...] = ()  # of z, x, B, C and the steps

    @classmethod
    def of(cls, config: Any, class_name: str, name: str) -> Self:
        """From transformers' module, since its versions read one config differently."""
        family = config.model_type
        kind = getattr(import_module(f"transformers.models.{family}.modeling_{family}"), class_name)
        with torch.device("meta"):
            mixer = kind(config, 0)
        if mixer.activation not in ("silu", "swish"):
            raise ConfigError(f"the recurrent layers take silu, not {mixer.activation}")
        width, norm = mixer.intermediate_size, getattr(mixer, "norm", None)
        if width != mixer.num_heads * mixer.head_dim or mixer.num_heads % mixer.n_groups:
            raise ConfigError("the recurrent layers' heads do not fit their width and their groups")
        norm_groups = getattr(norm, "n_groups", width // getattr(norm, "group_size", width))
        return cls(
            name, config.hidden_size, mixer.num_heads, mixer.head_dim, mixer.n_groups,
            mixer.ssm_state_size, mixer.conv_kernel_size,
            tuple(each.bias is not None for each in (mixer.in_proj, mixer.conv1d, mixer.out_proj)),
            tuple(map(float, mixer.time_step_limit)), norm_groups * hasattr(norm, "weight"),
            not getattr(norm, "norm_before_gate", False),
        )  # fmt: skip

    @property
    def sections(self) -> tuple[Section, ...]:
        """The outputs of `in_proj`: z, x, B, C and the steps."""
        values = Section(self.heads * self.head_dim, self.heads)
        keys = Section(self.groups * self.state_dim, self.groups, repeats=True)
        return values, values, keys, keys, Section(self.heads, self.heads)

    @property
    def channels(self) -> int:
        return sum(each.length for each in self.sections[1:4])

    @property
    def activation_width(self) -> int:
        return 10 * self.channels

    @property
    def cache_specs(self) -> tuple[Recurrent, Recurrent]:
        """The convolution's, and the scan's."""
        rows, state = ring_rows(self.taps), (self.heads, self.state_dim, self.head_dim)
        scan = Recurrent(state, rows, self.channels + self.heads)
        return Recurrent((), rows, self.channels), scan

    def split(self, ranks: int) -> Self:
        nouns = "the recurrent layers' {} heads", "their {} groups"
        heads, groups = split_heads(ranks, self.heads, self.groups, nouns)
        return replace(self, heads=heads, groups=groups)

    def parameters(self, layer: str) -> list[Parameter]:
        block, sections, biases = f"{layer}.{self.name}", self.sections, self.biases
        width, outputs = sections[0].length, sum(each.length for each in sections)
        rates = (f"{block}.{name}" for name in _OF_EACH_HEAD)
        whole, mixed = Cut(OUTPUTS, sections), Cut(OUTPUTS, sections[1:4])
        return [
            *dense(f"{block}.in_proj", self.hidden, outputs, biases[0], whole),
            *convolution(f"{block}.conv1d", self.channels, self.taps, biases[1], mixed),
            *(plain(name, self.heads, cut=BY_OUTPUTS, is_fp32=True) for name in rates),
            *[plain(f"{block}.norm.weight", width)] * bool(self.norm_groups),
            *dense(f"{block}.out_proj", width, self.hidden, biases[2], BY_INPUTS),
        ]

    def forward(self, x: torch.Tensor, context: Context) -> torch.Tensor:
        batch, (ring, cache) = context.batch, context.states
        x = context.project_whole(x, f"{self.name}.in_proj")
        if self.multipliers:
            pieces = x.split([each.length for each in self.sections], dim=1)
            x = torch.cat([a * b for a, b in zip(pieces, self.multipliers, strict=True)], dim=1)
        gate, x, steps = x.split([self.heads * self.head_dim, self.channels, self.heads], dim=1)
        x = convolve(x.contiguous(), f"{self.name}.conv1d", ring, context)
        x = torch.cat([functional.silu(x), steps], dim=1)
        rates, bias, skips = (context.weight(f"{self.name}.{name}") for name in _OF_EACH_HEAD)
        weights = ScanWeights(rates, bias, skips, *self.step_limits)
        out = context.ops.scan(x, weights, cache, batch.state_rows).flatten(1)
        return context.project(self._gated(out, gate, context), f"{self.name}.out_proj")

    def _gated(self, x: torch.Tensor, gate: torch.Tensor, context: Context) -> torch.Tensor:
        if not self.norm_groups:
            return (x * functional.silu(gate)).to(gate.dtype)
        weight, ranks = context.weight(f"{self.name}.norm.weight"), context.ranks
        norm, settings = context.ops.gated_group_norm, (context.norming[0], self.gates_first)
        if self.norm_groups % ranks.size == 0:
            own = weight.chunk(ranks.size)[ranks.rank]
            return norm(x, gate, own, self.norm_groups // ranks.size, *settings)
        # A group spans ranks, so each norms all heads.
        x, gate = (ranks.stack(each.contiguous()).transpose(0, 1).flatten(1) for each in (x, gate))
        return context.own_columns(norm(x, gate, weight, self.norm_groups, *settings))
