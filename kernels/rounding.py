"""Stochastic rounding from fp32 to 16 bits, with noise that is a hash of each element's index."""

import torch
import triton
import triton.language as tl

from sidecar.kernels.reference.rounding import DROPPED_BITS, MULTIPLIERS

_BLOCK = 4096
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


@triton.jit(do_not_specialize=["first_index"])
def _round_dithered(x_ptr, out_ptr, size, first_index, DROPPED: tl.constexpr, BLOCK: tl.constexpr):
    cells = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + cells, cells < size)
    rounded = dithered(x, (cells + first_index).to(tl.int32), DROPPED)
    tl.store(out_ptr + cells, rounded, cells < size)


def round_dithered(x: torch.Tensor, first_index: int, dtype: torch.dtype) -> torch.Tensor:
    """Round the contiguous `x` up or down, with chances that make the mean error zero.

    Its elements are numbered from `first_index`. A value that `dtype` can hold stays as it is.
    """
    out = torch.empty(x.shape, dtype=dtype, device=x.device)
    as_int32 = (first_index + 2**31) % 2**32 - 2**31  # one signature, so one compilation
    with torch.cuda.device_of(x):
        _round_dithered[(triton.cdiv(x.numel(), _BLOCK),)](
            x, out, x.numel(), as_int32, DROPPED_BITS[dtype], _BLOCK
        )
    return out
