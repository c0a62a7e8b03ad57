"""LoRA for a batch with several adapters: shrink each token to its rank, and expand it again."""

import torch
import triton
import triton.language as tl

from sidecar.kernels.activation import sum_parts
from sidecar.kernels.blocks import cdiv
from sidecar.kernels.overlap import await_inputs, let_next_start, overlapping
from sidecar.kernels.product import multiply, prefetch_band
from sidecar.kernels.reference.rounding import DROPPED_BITS
from sidecar.kernels.rounding import DTYPES, dithered
from sidecar.kernels.routing import Factors


@triton.jit
def _open_tile(tiles_ptr, BLOCK_M: tl.constexpr):
    tiles_ptr += tl.program_id(2) * (BLOCK_M + 1)
    return tl.load(tiles_ptr), tl.load(tiles_ptr + 1 + tl.arange(0, BLOCK_M))


@triton.jit(do_not_specialize=["num_tokens"])
def _shrink(
    x_ptr, down_ptr, tiles_ptr, low_ptr, num_tokens,
    INPUTS: tl.constexpr, RANKS: tl.constexpr, SPLITS: tl.constexpr, BAND: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    let_next_start(OVERLAPS)
    RANGE: tl.constexpr = INPUTS // SPLITS
    slot, tokens = _open_tile(tiles_ptr, BLOCK_M)
    ranks, split = tl.program_id(0) * BAND + tl.arange(0, BAND), tl.program_id(1)
    rows = tl.maximum(slot, 0) * RANKS + ranks
    if OVERLAPS:
        prefetch_band(down_ptr, rows, split * RANGE, INPUTS, RANGE)
    await_inputs(OVERLAPS)
    if slot >= 0:
        low = multiply(
            x_ptr, None, tokens, tokens >= 0, down_ptr, None, None, rows, split * RANGE, INPUTS,
            RANGE, RANKS, "", 0, BLOCK_K, "", False, "",
        )  # fmt: skip
        cells = (split * num_tokens + tokens)[None, :] * RANKS + ranks[:, None]
        tl.store(low_ptr + cells, low, (tokens >= 0)[None, :])


@triton.jit(do_not_specialize=["num_tokens"])
def _expand(
    low_ptr, up_ptr, tiles_ptr, out_ptr, num_tokens,
    WIDTHS: tl.constexpr, OUTPUTS: tl.constexpr, RANK: tl.constexpr,
    RANKS: tl.constexpr, SPLITS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    DEPTH: tl.constexpr, PARTS: tl.constexpr, SUM_DTYPE: tl.constexpr, DROPPED: tl.constexpr,
    OVERLAPS: tl.constexpr,
):  # fmt: skip
    """`WIDTHS` are those of the matrix's parts, each of which has ranks of its own."""
    let_next_start(OVERLAPS)
    slot, tokens = _open_tile(tiles_ptr, BLOCK_M)
    width, ranks = tl.program_id(1), tl.arange(0, DEPTH)
    start, end = 0, 0
    for each in tl.static_range(len(WIDTHS)):
        start += (width > each) * WIDTHS[each]
        end += (width >= each) * WIDTHS[each]
    columns = start + tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    end = tl.where(slot >= 0, end, 0)
    inside, live = columns < end, (tokens >= 0)[:, None]
    ups = up_ptr + (slot * OUTPUTS + columns) * RANK + ranks[:, None]
    up = tl.load(ups, inside, 0.0)
    await_inputs(OVERLAPS)
    if start + tl.program_id(0) * BLOCK_N < end:
        cells = out_ptr + tokens.to(tl.int64)[:, None] * OUTPUTS + columns
        part_size = num_tokens.to(tl.int64) * OUTPUTS
        base = sum_parts(cells, live & inside, part_size, PARTS)
        lows = low_ptr + tokens[:, None] * RANKS + width * RANK + ranks[None, :]
        total = base.to(SUM_DTYPE).to(tl.float32)
        for first in tl.static_range(0, RANK, DEPTH):
            if first:
                up = tl.load(ups + first, inside, 0.0)
            low = sum_parts(lows + first, live, num_tokens * RANKS, SPLITS).to(up.dtype)
            total = tl.dot(low, up, total, input_precision="ieee")
        total = total.to(SUM_DTYPE).to(tl.float32)
        if DROPPED:
            total = dithered(total, total.to(tl.int32, bitcast=True), DROPPED)
        tl.store(cells, total, live & inside)
        for part in tl.static_range(1, PARTS):
            tl.store(cells + part * part_size, 0.0, live & inside)


def add_adapters(
    parts: torch.Tensor,
    x: torch.Tensor,
    factors: Factors,
    tiles: torch.Tensor,
    batch_invariant: bool = False,
) -> None:
    """Add each token's adapter to the `parts` of its product with `x`. The first gets the sum."""
    (num_tokens, inputs), (_, outputs, rank) = x.shape, factors.up.shape
    widths, per_tile, depth = factors.widths, tiles.shape[1] - 1, 256 // x.element_size()
    ranks, band = len(widths) * rank, min(rank, 64)
    most_splits = 1 if batch_invariant or num_tokens > 1024 else 4 if num_tokens > 128 else 8
    splits = max(
        n for n in (1, 2, 4, 8) if n == 1 or n <= most_splits and inputs % (depth * n) == 0
    )
    low = x.new_empty(splits, num_tokens, ranks, dtype=torch.float32)
    _shrink[ranks // band, splits, len(tiles)](
        x.contiguous(), factors.down, tiles, low, num_tokens, inputs, ranks, splits, band, per_tile,
        depth, num_stages=3, **overlapping(x),
    )  # fmt: skip
    block = min(256, 2**15 // (rank * x.element_size()))
    dropped = DROPPED_BITS.get(parts.dtype, 0) if factors.sum_dtype == torch.float32 else 0
    _expand[cdiv(max(widths), block), len(widths), len(tiles)](
        low, factors.up, tiles, parts, num_tokens, widths, outputs, rank, ranks,
        splits, per_tile, block, min(rank, 512 // x.element_size()), len(parts),
        DTYPES[factors.sum_dtype], dropped, **overlapping(x),
    )  # fmt: skip
