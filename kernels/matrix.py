"""A layer's weight as the products take it, and its quantized forms."""

from typing import NamedTuple, Self

import torch
from torch.nn import functional

LONGEST_SPAN = 128  # of grouped values that are packed together
SHORTEST_GROUP = 32
TINY = torch.finfo(torch.float32).tiny  # the least scale
ZERO_POINTS, MXFP4 = "zero_points", "mxfp4"
_E2M1 = 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0
_FP4 = 0.0, 0.0625, 8.0, 12.0, 4.0, 6.0, 2.0, 3.0
# What each 4-bit code stands for, before its group's scale. nf4 and fp4 are bitsandbytes'.
CODE_BOOKS = {
    MXFP4: tuple(sign * each for sign in (1, -1) for each in _E2M1),
    "fp4": tuple(sign * each / 12 for sign in (1, -1) for each in _FP4),
    "nf4": (
        -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
        -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725,
        0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941,
        0.7229568362236023, 1.0,
    ),
}  # fmt: skip


def nibbles(octets: torch.Tensor) -> torch.Tensor:
    """Each byte's low and then its high four bits, along the last axis."""
    return torch.stack([octets & 15, octets >> 4], -1).flatten(-2)


class Scheme(NamedTuple):
    """A quantization: a scale for each row, or for each `group` of a row's values.

    Values of 4 bits are stored as uint8. Without a `form`, their group has a step and a minimum.
    Only checkpoints bring the other forms: `ZERO_POINTS`, which is `(value - zero) * step`, and
    those of `CODE_BOOKS`. MXFP4's scales are exponents of two, plus 127.
    """

    storage: torch.dtype
    quantizes_inputs: bool = False  # each token's, to the same dtype and with a scale of its own
    group: int = 0
    form: str = ""
    block_rows: int = 1  # that get the same scales. Each row still holds its own copy
    is_reordered: bool = False  # whether groups are made of inputs that lie apart

    @property
    def has_nibbles(self) -> bool:
        return self.storage == torch.uint8

    @property
    def scales_per_group(self) -> int:
        return 2 if self.form == ZERO_POINTS or (self.has_nibbles and not self.form) else 1

    def scales_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """For products in `dtype`."""
        return {ZERO_POINTS: dtype, MXFP4: torch.uint8}.get(self.form, torch.float32)

    def shapes(self, shape: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Those of the values and the scales."""
        *rows, inputs = shape
        groups = inputs // self.group if self.group else 1
        return (*rows, inputs >> self.has_nibbles), (*rows, self.scales_per_group * groups)

    def pack(self, values: torch.Tensor) -> torch.Tensor:
        """Weights that a product must unpack lie so that each field of a cell feeds its own inputs.

        A span of 4-bit values is cut into 4 runs, or if it is short 2, and a cell has a value of
        each. A span of 8-bit values, or without groups a row, is cut into 2 runs.
        """
        if self.quantizes_inputs:
            return values
        cells = values.unflatten(-1, (-1, self._runs, self._run_length(values.shape[-1]))).mT
        values = cells.flatten(-3)
        return values[..., ::2] | values[..., 1::2] << 4 if self.has_nibbles else values

    def unpack(self, values: torch.Tensor) -> torch.Tensor:
        if self.quantizes_inputs:
            return values
        values = nibbles(values) if self.has_nibbles else values
        runs = values.unflatten(-1, (-1, self._run_length(values.shape[-1]), self._runs)).mT
        return runs.flatten(-3)

    @property
    def _runs(self) -> int:
        return 4 if self.has_nibbles and self.group > 32 else 2

    def _run_length(self, inputs: int) -> int:
        return (min(self.group, LONGEST_SPAN) or inputs) // self._runs


class Matrix(NamedTuple):
    """A weight with its bias, and with its scales if it is quantized."""

    values: torch.Tensor  # [output, input], or [expert, output, input]
    bias: torch.Tensor | None = None
    scales: torch.Tensor | None = None
    scheme: Scheme | None = None
    order: torch.Tensor | None = None  # the input that each column takes, for each expert
    master: torch.Tensor | None = None  # what a training pass quantized, and gives the gradient to

    @property
    def outputs(self) -> int:
        return self.values.shape[-2]

    @property
    def trained(self) -> torch.Tensor:
        return self.values if self.master is None else self.master


class Quantized(NamedTuple):
    """A quantized weight before it is packed: a byte for each value, `[..., output, input]`."""

    scheme: Scheme
    values: torch.Tensor
    scales: torch.Tensor
    order: torch.Tensor | None = None  # as in `Matrix`

    def regrouped(self, scheme: Scheme) -> Self:
        """The same weight under a scheme whose groups divide this one's."""
        groups = self.scales.unflatten(-1, (-1, scheme.scales_per_group))
        copies = self.scheme.group // scheme.group if scheme.group else 1
        return self._replace(scheme=scheme, scales=groups.repeat_interleave(copies, -2).flatten(-2))

    def dequantized(self) -> torch.Tensor:
        scheme, values, scales, order = self
        if book := CODE_BOOKS.get(scheme.form):
            values = torch.tensor(book, device=values.device)[values.int()]
        scales = (scales.float() - 127).exp2() if scheme.form == MXFP4 else scales.float()
        step, *rest = scales.unflatten(-1, (-1, scheme.scales_per_group)).split(1, -1)
        groups = values.float().unflatten(-1, (step.shape[-2], -1))
        if scheme.form == ZERO_POINTS:
            groups = (groups - rest[0]) * step
        else:
            groups = groups * step + rest[0] if rest else groups * step
        weight = groups.flatten(-2)
        if order is None:
            return weight
        return weight.gather(-1, order.argsort().unsqueeze(-2).expand_as(weight))


def largest(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).max if dtype.is_floating_point else torch.iinfo(dtype).max


def quantize(tensor: torch.Tensor, scheme: Scheme) -> tuple[torch.Tensor, torch.Tensor]:
    """The values and the scales, for a scheme without a `form`."""
    if scheme.has_nibbles:
        groups = tensor.float().unflatten(-1, (-1, scheme.group))
        low, high = groups.aminmax(dim=-1, keepdim=True)
        # Both are held exactly by bf16, in which a product unpacks. They still span the group.
        low = (low - low.abs() / 128).bfloat16().float()
        step = ((high - low) * (129 / 128 / 15)).clamp_min(TINY).bfloat16().float()
        levels = ((groups - low) / step).round_().to(torch.uint8).flatten(-2)
        return scheme.pack(levels), torch.cat([step, low], -1).flatten(-2)
    groups = tensor.unflatten(-1, (-1, scheme.group or tensor.shape[-1]))
    low, high = groups.aminmax(dim=-1)
    peaks, height = high.maximum(-low).float(), scheme.block_rows
    if height > 1:
        rows = peaks.shape[-2]
        blocks = functional.pad(peaks, (0, 0, 0, -rows % height)).unflatten(-2, (-1, height))
        peaks = blocks.amax(-2).repeat_interleave(height, -2)[..., :rows, :]
    # By a tensor, since a GPU would multiply by a number's inverse, which rounds otherwise.
    scales = (peaks / peaks.new_full((), largest(scheme.storage))).clamp_min(TINY)
    if scheme.quantizes_inputs:  # as the kernel does it, for which a division is too slow
        scaled = (groups * scales[..., None].reciprocal()).flatten(-2)
    else:
        scaled = (groups / scales[..., None]).flatten(-2)
    if not scheme.storage.is_floating_point:
        scaled.round_()
    return scheme.pack(scaled.to(scheme.storage)), scales


def dequantize(
    values: torch.Tensor, scales: torch.Tensor, scheme: Scheme, order: torch.Tensor | None = None
) -> torch.Tensor:
    return Quantized(scheme, scheme.unpack(values), scales, order).dequantized()
