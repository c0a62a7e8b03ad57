"""A product over many tokens in 16 or 8 bits, whose tiles Hopper's copy engine loads and stores.

It is about as fast as cuBLAS, has its activation fused in, and gives the bits of `linear`'s
invariant product.
"""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from sidecar.kernels import chip
from sidecar.kernels.activation import HAS_GATE, gated, has_gate, squared_relu
from sidecar.kernels.blocks import cdiv
from sidecar.kernels.linear_tilings import large_tiling
from sidecar.kernels.matrix import Matrix
from sidecar.kernels.overlap import await_inputs, let_next_start, overlapping
from sidecar.kernels.product import finish

_TILES_IN_A_SWEEP = tl.constexpr(8)  # tiles of tokens that read a band from the L2 cache together


@triton.jit(do_not_specialize=["num_tokens"])
def _large_product(
    x, x_scales_ptr, weight, scales_ptr, bias_ptr, out, gates, ups, num_tokens,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, ACTIVATION: tl.constexpr, BLOCK_M: tl.constexpr,
    BAND: tl.constexpr, DEPTH: tl.constexpr, STAYS: tl.constexpr, ROUNDS: tl.constexpr,
    OVERLAPS: tl.constexpr,
):  # fmt: skip
    BANDS: tl.constexpr = (OUTPUTS + BAND - 1) // BAND
    SWEEP: tl.constexpr = _TILES_IN_A_SWEEP * BANDS
    SUM: tl.constexpr = tl.int32 if x.dtype == tl.int8 else tl.float32
    HALF: tl.constexpr = out.dtype if ROUNDS else tl.float32
    tiles = tl.cdiv(num_tokens, BLOCK_M)
    await_inputs(OVERLAPS)
    for job in tl.range(tl.program_id(0), tiles * BANDS, tl.num_programs(0), flatten=STAYS):
        first = job // SWEEP * _TILES_IN_A_SWEEP
        rank, count = job - first * BANDS, tl.minimum(tiles - first, _TILES_IN_A_SWEEP)
        token, row = (first + rank % count) * BLOCK_M, rank // count * BAND
        total, up = tl.zeros([BLOCK_M, BAND], SUM), tl.zeros([BLOCK_M, BAND], SUM)
        for start in range(0, INPUTS, DEPTH):
            inputs = x.load([token, start])
            total = tl.dot(inputs, weight.load([row, start]).T, total, out_dtype=SUM)
            if HAS_GATE(ACTIVATION):
                up = tl.dot(inputs, weight.load([row + OUTPUTS, start]).T, up, out_dtype=SUM)
        rows, token_scales = tl.minimum(row + tl.arange(0, BAND), OUTPUTS - 1)[None, :], 1.0
        if x_scales_ptr is not None:
            tokens = token + tl.arange(0, BLOCK_M)[:, None]
            token_scales = tl.load(x_scales_ptr + tokens, tokens < num_tokens, 0.0)
        total = finish(total, token_scales, scales_ptr, bias_ptr, rows, True)
        if gates is not None:
            gates.store([token, row], total.to(out.dtype))
        if HAS_GATE(ACTIVATION):
            up = finish(up, token_scales, scales_ptr, bias_ptr, rows + OUTPUTS, True)
            if ups is not None:
                ups.store([token, row], up.to(out.dtype))
            total = gated(total.to(HALF).to(tl.float32), up.to(HALF).to(tl.float32), ACTIVATION)
        elif ACTIVATION == "relu2":
            total = squared_relu(total.to(HALF).to(tl.float32))
        out.store([token, row], total.to(out.dtype))
    let_next_start(OVERLAPS)


def can_take(x: torch.Tensor, matrix: Matrix, activation: str, out: torch.Tensor | None) -> bool:
    """For outputs of 16 bits. The copy engine needs each row to start at a multiple of 16 bytes."""
    if x.dtype != matrix.values.dtype or not chip.of(x.device).is_hopper:
        return False
    widths = x.shape[1] * x.element_size(), 2 * (matrix.outputs >> has_gate(activation))
    starts = (each.data_ptr() for each in (x, matrix.values, out) if each is not None)
    return not any(each % 16 for each in (*starts, *widths))


def large_product(
    x: torch.Tensor,
    x_scales: torch.Tensor | None,
    matrix: Matrix,
    activation: str,
    dtype: torch.dtype,
    out: torch.Tensor | None = None,
    halves: torch.Tensor | None = None,
    rounds: bool = False,
) -> torch.Tensor:
    """`[1, token, output]`. `halves` gets the product before its activation, which reads it in
    `dtype` if it `rounds`."""
    is_gated = has_gate(activation)
    (tokens, inputs), outputs = x.shape, matrix.outputs >> is_gated
    cores, describe = chip.of(x.device).multiprocessors, TensorDescriptor.from_tensor
    tile = large_tiling(x, matrix, is_gated)
    out = x.new_empty(1, tokens, outputs, dtype=dtype) if out is None else out
    written = [out[0], *(() if halves is None else halves.split(outputs, 1))]
    targets = [describe(each, [tile.tokens, tile.band]) for each in written]
    jobs = cdiv(tokens, tile.tokens) * cdiv(outputs, tile.band)
    _large_product[(min(jobs, cores) if tile.stays else jobs,)](
        describe(x, [tile.tokens, tile.depth]), x_scales,
        describe(matrix.values, [tile.band, tile.depth]), matrix.scales, matrix.bias, *targets,
        *[None] * (3 - len(targets)), tokens, inputs, outputs, activation, tile.tokens, tile.band,
        tile.depth, tile.stays, rounds, num_warps=tile.warps, num_stages=tile.stages,
        **overlapping(x),
    )  # fmt: skip
    return out
