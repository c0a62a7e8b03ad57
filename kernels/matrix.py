"""A layer's weight as the products take it, and its quantized forms."""

from typing import NamedTuple

import torch

LONGEST_SPAN = 128  # of 4-bit values that are packed together


class Scheme(NamedTuple):
    """A quantization: a scale for each row, or for each `group` of 4-bit values."""

    storage: torch.dtype
    quantizes_inputs: bool = False  # each token's, to the same dtype and with a scale of its own
    group: int = 0

    def shapes(self, shape: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Those of the values and the scales. A group's scales are its step and its minimum."""
        *rows, inputs = shape
        if self.group:
            return (*rows, inputs // 2), (*rows, 2 * inputs // self.group)
        return shape, (*rows, 1)

    def pack(self, values: torch.Tensor) -> torch.Tensor:
        """Weights that a product must unpack lie so that each field of a cell feeds its own inputs.

        A span of 4-bit values is cut into 4 runs, or if it is short 2, and a cell has a value of
        each. A row of 8-bit values is cut into 2 runs.
        """
        if self.quantizes_inputs:
            return values
        cells = values.unflatten(-1, (-1, self._runs, self._run_length(values.shape[-1]))).mT
        values = cells.flatten(-3)
        return values[..., ::2] | values[..., 1::2] << 4 if self.group else values

    def unpack(self, values: torch.Tensor) -> torch.Tensor:
        if self.quantizes_inputs:
            return values
        if self.group:
            values = torch.stack([values & 15, values >> 4], -1).flatten(-2)
        runs = values.unflatten(-1, (-1, self._run_length(values.shape[-1]), self._runs)).mT
        return runs.flatten(-3)

    @property
    def _runs(self) -> int:
        return 4 if self.group > 32 else 2

    def _run_length(self, inputs: int) -> int:
        return (min(self.group, LONGEST_SPAN) or inputs) // self._runs


class Matrix(NamedTuple):
    """A weight with its bias, and with its scales if it is quantized."""

    values: torch.Tensor  # [output, input], or [expert, output, input]
    bias: torch.Tensor | None = None
    scales: torch.Tensor | None = None  # fp32
    scheme: Scheme | None = None

    @property
    def outputs(self) -> int:
        return self.values.shape[-2]


def largest(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).max if dtype.is_floating_point else torch.iinfo(dtype).max


def quantize(tensor: torch.Tensor, scheme: Scheme) -> tuple[torch.Tensor, torch.Tensor]:
    """The values and the scales."""
    tiny = torch.finfo(torch.float32).tiny
    if scheme.group:
        groups = tensor.float().unflatten(-1, (-1, scheme.group))
        low, high = groups.aminmax(dim=-1, keepdim=True)
        # Both are held exactly by bf16, in which a product unpacks. They still span the group.
        low = (low - low.abs() / 128).bfloat16().float()
        step = ((high - low) * (129 / 128 / 15)).clamp_min(tiny).bfloat16().float()
        nibbles = ((groups - low) / step).round_().to(torch.uint8).flatten(-2)
        return scheme.pack(nibbles), torch.cat([step, low], -1).flatten(-2)
    low, high = tensor.aminmax(dim=-1, keepdim=True)
    scales = (high.maximum(-low).float() / largest(scheme.storage)).clamp_min(tiny)
    scaled = tensor / scales
    if not scheme.storage.is_floating_point:
        scaled.round_()
    return scheme.pack(scaled.to(scheme.storage)), scales


def dequantize(values: torch.Tensor, scales: torch.Tensor, scheme: Scheme) -> torch.Tensor:
    values = scheme.unpack(values)
    if not scheme.group:
        return values.float() * scales
    step, low = scales.unflatten(-1, (-1, 2)).split(1, -1)
    return (values.unflatten(-1, (-1, scheme.group)) * step + low).flatten(-2)
