"""Stochastic rounding from fp32 to 16 bits, with noise that is a hash of each element's index."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from sidecar.kernels.blocks import cdiv
from sidecar.kernels.reference.rounding import DROPPED_BITS, MULTIPLIERS

_BLOCK, _MOST_PROGRAMS = 2048, 1024  # for each tensor
DTYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}
_FIRST, _SECOND = map(tl.constexpr, MULTIPLIERS)


@triton.jit
def dithered(x, seeds, DROPPED: tl.constexpr):
    """`x` without its `DROPPED` bits, rounded up or down by a hash of the int32 `seeds`."""
    noise = (seeds ^ ((seeds >> 16) & 0xFFFF)) * _FIRST
    noise = (noise ^ ((noise >> 15) & 0x1FFFF)) * _SECOND
    noise ^= (noise >> 16) & 0xFFFF
    bits = (x.to(tl.int32, bitcast=True) + (noise & DROPPED)) & ~DROPPED
    # The carry could turn a NaN into a number.
    return tl.where(x != x, float("nan"), bits.to(tl.float32, bitcast=True))


@triton.jit
def _round_dithered(table_ptr, DTYPE: tl.constexpr, DROPPED: tl.constexpr, BLOCK: tl.constexpr):
    row = table_ptr + 4 * tl.program_id(0)
    out_ptr = tl.load(row).to(tl.pointer_type(DTYPE))
    x_ptr = tl.load(row + 1).to(tl.pointer_type(tl.float32))
    size, first_index = tl.load(row + 2), tl.load(row + 3)
    for block in range(tl.program_id(1), tl.cdiv(size, BLOCK).to(tl.int32), tl.num_programs(1)):
        cells = tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + cells, cells < size)
        rounded = dithered(x, (cells + first_index).to(tl.int32), DROPPED)
        tl.store(out_ptr + cells, rounded, cells < size)


def round_dithered(copies: Sequence[tuple[torch.Tensor, torch.Tensor, int]]) -> None:
    """For each `(out, x, first_index)`, round `x` up or down, so that the mean error is zero.

    All are contiguous and on one device, each `x` in fp32 and each `out` in the same 16 bits.
    """
    rows = [(out.data_ptr(), x.data_ptr(), x.numel(), first) for out, x, first in copies]
    like, blocks = copies[0][0], cdiv(max(row[2] for row in rows), _BLOCK)
    table = torch.tensor(rows, dtype=torch.int64, device="cpu").to(like.device, non_blocking=True)
    with torch.cuda.device_of(like):
        _round_dithered[len(rows), min(blocks, _MOST_PROGRAMS)](
            table, DTYPES[like.dtype], DROPPED_BITS[like.dtype], _BLOCK
        )
