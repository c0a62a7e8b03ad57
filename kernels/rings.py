"""The rings that hold a recurrent layer's last inputs, and the convolution over them.

A row of a step's `state_rows` holds a request's state slot, the pages that its state covers, the
position and the number of its new tokens, and the place of the first among the step's tokens.
"""

import torch
import triton
import triton.language as tl

from sidecar.config import PAGE_SIZE
from sidecar.kernels.blocks import cdiv
from sidecar.kernels.overlap import await_inputs, let_next_start, overlapping

_PAGE = tl.constexpr(PAGE_SIZE)
_CONVOLVED, _COPIED = 128, 2048  # columns of one program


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
def only_if(condition, mask):
    return tl.where(condition, mask, False)  # the interpreter cannot `&` a scalar with a mask


@triton.jit
def load_columns(rows, exist, columns, inside):
    return tl.load(rows[:, None] + columns[None, :], exist[:, None] & inside[None, :], 0.0)


@triton.jit
def softplus(x):
    """A long memory has small values, which `log(1 + small)` would round away."""
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (0.5 - small / 3))
    return tl.maximum(x, 0.0) + tl.where(small < 0.02, series, tl.log(1 + small))


@triton.jit
def _remember(
    x_ptr, rings_ptr, rows_ptr,
    WIDTH: tl.constexpr, RING: tl.constexpr, BLOCK: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    let_next_start(OVERLAPS)
    await_inputs(OVERLAPS)
    columns = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row_ptr, count = find_row(rows_ptr, tl.program_id(1))
    slot, _, start, first_token = read_row(row_ptr)
    for rank in range(tl.maximum(count - RING, 0), count):
        x = tl.load(x_ptr + (first_token + rank) * WIDTH + columns, columns < WIDTH)
        cells = (slot * RING + (start + rank) % RING) * WIDTH + columns
        tl.store(rings_ptr + cells, x, columns < WIDTH)


def remember(x: torch.Tensor, rings: torch.Tensor, rows: torch.Tensor) -> None:
    """Put each row's last tokens in its ring. It is a launch of its own, after all that read it."""
    _, ring, width = rings.shape
    _remember[cdiv(width, _COPIED), len(rows)](
        x, rings, rows, width, ring, _COPIED, **overlapping(x)
    )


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
        out = tl.zeros([_PAGE, BLOCK], tl.float32)
        for tap in tl.static_range(TAPS):
            seen = positions + (tap + 1 - TAPS)
            rows, exist = locate(x_ptr + offset, ring_ptr, seen, start, end, WIDTH, RING)
            weights = tl.load(taps_ptr + columns * TAPS + tap, inside, 0.0).to(tl.float32)
            out += load_columns(rows, exist, columns, inside) * weights[None, :]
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
    """A causal convolution of each channel, with `[channel, 1, tap]`. It updates `rings`."""
    out, width = torch.empty_like(x), x.shape[1]
    _convolve[cdiv(width, _CONVOLVED), len(rows)](
        x, taps, bias, rings, rows, out, width, rings.shape[1], taps.shape[2], _CONVOLVED
    )
    remember(x, rings, rows)
    return out
