"""A product over many tokens in 16 bits, whose tiles Hopper's copy engine loads and stores.

It is about as fast as cuBLAS, has its activation fused in, and gives the bits of `linear`'s
invariant product.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from sidecar.kernels import chip
from sidecar.kernels.activation import HAS_GATE, gated, has_gate, squared_relu
from sidecar.kernels.blocks import cdiv
from sidecar.kernels.matrix import Matrix
from sidecar.kernels.overlap import await_inputs, let_next_start, overlapping

_DEPTH = tl.constexpr(64)
_TILES_IN_A_SWEEP = tl.constexpr(8)  # tiles of tokens that read a band from the L2 cache together


class Tile(NamedTuple):
    """What one program computes. If it `stays`, it goes on to further tiles."""

    tokens: int
    band: int
    stages: int
    warps: int
    stays: bool = False


# Measured on an H100.
TILES = Tile(64, 64, 10, 4), Tile(64, 128, 8, 4), Tile(128, 128, 6, 4), Tile(128, 256, 3, 8, True)
GATED_TILES = Tile(128, 64, 3, 4), Tile(128, 128, 4, 8)


@triton.jit
def _biased(total, bias_ptr, first, end):
    if bias_ptr is not None:
        rows = first + tl.arange(0, total.shape[1])
        total += tl.load(bias_ptr + rows, rows < end, 0.0).to(tl.float32)[None, :]
    return total


@triton.jit(do_not_specialize=["num_tokens"])
def _large_product(
    x, weight, bias_ptr, out, gates, ups, num_tokens,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, ACTIVATION: tl.constexpr, BLOCK_M: tl.constexpr,
    BAND: tl.constexpr, STAYS: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    BANDS: tl.constexpr = (OUTPUTS + BAND - 1) // BAND
    SWEEP: tl.constexpr = _TILES_IN_A_SWEEP * BANDS
    tiles = tl.cdiv(num_tokens, BLOCK_M)
    await_inputs(OVERLAPS)
    for job in tl.range(tl.program_id(0), tiles * BANDS, tl.num_programs(0), flatten=STAYS):
        first = job // SWEEP * _TILES_IN_A_SWEEP
        rank, count = job - first * BANDS, tl.minimum(tiles - first, _TILES_IN_A_SWEEP)
        token, row = (first + rank % count) * BLOCK_M, rank // count * BAND
        total, up = tl.zeros([BLOCK_M, BAND], tl.float32), tl.zeros([BLOCK_M, BAND], tl.float32)
        for start in range(0, INPUTS, _DEPTH):
            inputs = x.load([token, start])
            total = tl.dot(inputs, weight.load([row, start]).T, total)
            if HAS_GATE(ACTIVATION):
                up = tl.dot(inputs, weight.load([row + OUTPUTS, start]).T, up)
        total = _biased(total, bias_ptr, row, OUTPUTS)
        if gates is not None:
            gates.store([token, row], total.to(out.dtype))
        if HAS_GATE(ACTIVATION):
            up = _biased(up, bias_ptr, row + OUTPUTS, 2 * OUTPUTS)
            if ups is not None:
                ups.store([token, row], up.to(out.dtype))
            total = gated(total, up, ACTIVATION)
        elif ACTIVATION == "relu2":
            total = squared_relu(total)
        out.store([token, row], total.to(out.dtype))
    let_next_start(OVERLAPS)


def can_take(x: torch.Tensor, matrix: Matrix, activation: str, out: torch.Tensor | None) -> bool:
    """The copy engine needs each row to start at a multiple of 16 bytes."""
    if matrix.scheme or x.element_size() != 2 or not chip.of(x.device).is_hopper:
        return False
    widths = x.shape[1], matrix.outputs >> has_gate(activation)
    starts = (each.data_ptr() for each in (x, matrix.values, out) if each is not None)
    return not any(each % 16 for each in (*starts, *(2 * width for width in widths)))


@functools.lru_cache(64)  # a training pass waits for the host, and its layers ask alike
def choose_tile(tokens: int, outputs: int, is_gated: bool, cores: int) -> Tile:
    def cost(tile: Tile) -> int:
        """The waves of programs, times the rows that each one loads."""
        programs = cdiv(outputs, tile.band) * cdiv(tokens, tile.tokens)
        return cdiv(programs, cores) * ((tile.band << is_gated) + tile.tokens)

    return min(GATED_TILES if is_gated else TILES, key=cost)


def large_product(
    x: torch.Tensor,
    matrix: Matrix,
    activation: str,
    out: torch.Tensor | None = None,
    halves: torch.Tensor | None = None,
) -> torch.Tensor:
    """`[1, token, output]`. `halves` gets the product before its activation."""
    is_gated = has_gate(activation)
    (tokens, inputs), outputs = x.shape, matrix.outputs >> is_gated
    cores, describe = chip.of(x.device).multiprocessors, TensorDescriptor.from_tensor
    tile = choose_tile(tokens, outputs, is_gated, cores)
    out = x.new_empty(1, tokens, outputs) if out is None else out
    written = [out[0], *(() if halves is None else halves.split(outputs, 1))]
    targets = [describe(each, [tile.tokens, tile.band]) for each in written]
    jobs, depth = cdiv(tokens, tile.tokens) * cdiv(outputs, tile.band), _DEPTH.value
    _large_product[(min(jobs, cores) if tile.stays else jobs,)](
        describe(x, [tile.tokens, depth]), describe(matrix.values, [tile.band, depth]),
        matrix.bias, *targets, *[None] * (3 - len(targets)), tokens, inputs, outputs, activation,
        tile.tokens, tile.band, tile.stays, num_warps=tile.warps, num_stages=tile.stages,
        **overlapping(x),
    )  # fmt: skip
    return out
