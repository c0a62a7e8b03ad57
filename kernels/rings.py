"""Reads a recurrent layer's inputs: new ones from the step, and earlier ones from the ring.

A row of a step's `state_rows` holds a request's state slot, the pages that its state covers, the
position and the number of its new tokens, and the place of the first among the step's tokens.
"""

import torch
import triton
import triton.language as tl

from sidecar.config import PAGE_SIZE
from sidecar.kernels.blocks import cdiv

_PAGE = tl.constexpr(PAGE_SIZE)
_CHANNELS = 128  # of one program


@triton.jit
def find_row(rows_ptr, row):
    """Where it is, and its number of new tokens. A row of padding has none."""
    row_ptr = rows_ptr + 5 * row
    return row_ptr, tl.load(row_ptr + 3)


@triton.jit
def read_row(row_ptr):
    """Its slot, its state's pages, and the position and the place of its first new token."""
    slot, pages = tl.load(row_ptr).to(tl.int64), tl.load(row_ptr + 1)
    return slot, pages, tl.load(row_ptr + 2), tl.load(row_ptr + 4).to(tl.int64)


@triton.jit
def locate(new_ptr, ring_ptr, positions, start, end, WIDTH: tl.constexpr, RING: tl.constexpr):
    """Where the rows of `positions` are, and which exist. `new_ptr` is at that of `start`."""
    new, old = new_ptr + (positions - start) * WIDTH, ring_ptr + (positions + RING) % RING * WIDTH
    return tl.where(positions >= start, new, old), (positions >= 0) & (positions < end)


@triton.jit
def load_columns(rows, exist, columns, inside):
    return tl.load(rows[:, None] + columns[None, :], exist[:, None] & inside[None, :], 0.0)


@triton.jit
def convolved(
    new_ptr, ring_ptr, taps_ptr, positions, start, end, columns, inside,
    WIDTH: tl.constexpr, RING: tl.constexpr, TAPS: tl.constexpr,
):  # fmt: skip
    total = tl.zeros([_PAGE, columns.shape[0]], tl.float32)
    for tap in tl.static_range(TAPS):
        seen = positions + (tap + 1 - TAPS)
        rows, exist = locate(new_ptr, ring_ptr, seen, start, end, WIDTH, RING)
        x = load_columns(rows, exist, columns, inside)
        total += x * tl.load(taps_ptr + columns * TAPS + tap, inside, 0.0).to(tl.float32)[None, :]
    return total


@triton.jit
def softplus(x):
    """A long memory has small values, which `log(1 + small)` would round away."""
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (0.5 - small / 3))
    return tl.maximum(x, 0.0) + tl.where(small < 0.02, series, tl.log(1 + small))


@triton.jit
def _convolve(
    x_ptr, taps_ptr, bias_ptr, rings_ptr, rows_ptr, out_ptr,
    WIDTH: tl.constexpr, RING: tl.constexpr, TAPS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    columns = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row_ptr, count = find_row(rows_ptr, tl.program_id(1))
    slot, _, start, first_token = read_row(row_ptr)
    inside, end, offset = columns < WIDTH, start + count, first_token * WIDTH
    ring_ptr = rings_ptr + slot * (RING * WIDTH)
    for first in range(start, end, _PAGE):
        positions = first + tl.arange(0, _PAGE)
        source = x_ptr + offset, ring_ptr, taps_ptr, positions, start, end
        out = convolved(*source, columns, inside, WIDTH, RING, TAPS)
        if bias_ptr is not None:
            out += tl.load(bias_ptr + columns, inside, 0.0)[None, :]
        cells = offset + (positions - start)[:, None] * WIDTH + columns[None, :]
        tl.store(out_ptr + cells, out, (positions < end)[:, None] & inside[None, :])


def convolve(
    x: torch.Tensor,
    taps: torch.Tensor,
    bias: torch.Tensor | None,
    rings: torch.Tensor,
    rows: torch.Tensor,
) -> torch.Tensor:
    """A causal convolution of each channel, with `[channel, 1, tap]`. It leaves `rings` alone."""
    out, width = torch.zeros_like(x), x.shape[1]  # a graph's padding is in no row
    _convolve[cdiv(width, _CHANNELS), len(rows)](
        x, taps, bias, rings, rows, out, width, rings.shape[1], taps.shape[2], _CHANNELS
    )
    return out
