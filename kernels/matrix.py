"""A layer's weight as the products take it, and its quantized forms."""

from typing import NamedTuple

import torch


class Scheme(NamedTuple):
    """A quantization: a scale for each row, or for each `group` of 4-bit values."""

    storage: torch.dtype
    quantizes_inputs: bool = False  # each token's, to the same dtype and with a scale of its own
    group: int = 0

    def shapes(self, shape: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Those of the values and the scales. A group's scales are its step and its minimum.

        The low bits of a group's bytes hold its first half, and the high bits its second.
        """
        *rows, inputs = shape
        if self.group:
            return (*rows, inputs // 2), (*rows, 2 * inputs // self.group)
        return shape, (*rows, 1)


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
        step = ((high - low) / 15).clamp_min(tiny)
        first, second = ((groups - low) / step).round_().to(torch.uint8).chunk(2, -1)
        return (first | second << 4).flatten(-2), torch.cat([step, low], -1).flatten(-2)
    low, high = tensor.aminmax(dim=-1, keepdim=True)
    scales = (high.maximum(-low).float() / largest(scheme.storage)).clamp_min(tiny)
    scaled = tensor / scales
    if not scheme.storage.is_floating_point:
        scaled.round_()
    return scaled.to(scheme.storage), scales


def dequantize(values: torch.Tensor, scales: torch.Tensor, scheme: Scheme) -> torch.Tensor:
    if not scheme.group:
        return values.float() * scales
    pairs = values.unflatten(-1, (-1, scheme.group // 2))
    step, low = scales.unflatten(-1, (-1, 2)).split(1, -1)
    return (torch.cat([pairs & 15, pairs >> 4], -1) * step + low).flatten(-2)
