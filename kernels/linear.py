"""The products of a dense layer.

With few rows, their time is that of reading the weights. A program then starts before its input is
ready and fetches its band into the L2 cache meanwhile, so memory stays busy during the small
kernels between two products. All else goes to cuBLAS, if that knows the weight's form.
"""

import math

import torch
import triton
import triton.language as tl
from torch.nn import functional

from sidecar.kernels import chip
from sidecar.kernels.activation import HAS_GATE, activate, has_gate
from sidecar.kernels.blocks import cdiv, next_power_of_2
from sidecar.kernels.large_product import can_take, large_product
from sidecar.kernels.matrix import Matrix
from sidecar.kernels.overlap import await_inputs, overlapping
from sidecar.kernels.product import (
    INVARIANT_TOKENS,
    Tiling,
    group_of,
    inputs_for,
    multiply,
    plain_tiling,
    prefetch_band,
)

_BAND = 64  # the least that Hopper's own matrix instruction takes
_TILES_IN_A_SWEEP = 8  # tiles of tokens that read a band together, and so from the L2 cache
_SHARED_BYTES = 228 * 1024  # of one of Hopper's multiprocessors

# Measured on an H100.
_LARGE_INVARIANT, _LARGE_GATED = 129, 1024  # tokens from which `large_product` is the fastest
INVARIANT_TILINGS = (
    Tiling(64, 16, 128, 8), Tiling(64, 32, 128, 8), Tiling(64, 64, 128, 6), Tiling(128, 64, 128, 4),
    Tiling(128, 128, 64, 4, warps=8), Tiling(128, 256, 64, 4, warps=8),
    Tiling(16, 16, 512, 5, warps=2),
)  # fmt: skip
INVARIANT_GATED_TILINGS = (
    Tiling(64, 16, 128, 4), Tiling(64, 32, 128, 4), Tiling(64, 64, 128, 4), Tiling(64, 128, 64, 6),
    Tiling(128, 128, 64, 4, warps=8),
)  # fmt: skip


@triton.jit(do_not_specialize=["num_tokens"])
def _product(
    x_ptr, x_scales_ptr, weight_ptr, scales_ptr, bias_ptr, out_ptr, halves_ptr, num_tokens,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, ACTIVATION: tl.constexpr, GROUP: tl.constexpr,
    PARTS: tl.constexpr, BAND: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr,
    EVICTION: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    RANGE: tl.constexpr = INPUTS // PARTS
    part, sweep = tl.program_id(2) % PARTS, tl.program_id(2) // PARTS
    rows = tl.program_id(1) * BAND + tl.arange(0, BAND)
    tokens = (sweep * tl.num_programs(0) + tl.program_id(0)) * BLOCK_M + tl.arange(0, BLOCK_M)
    wanted = (tokens < num_tokens)[None, :]
    if OUTPUTS % BAND:
        wanted &= (rows < OUTPUTS)[:, None]
        rows = tl.minimum(rows, OUTPUTS - 1)
    if OVERLAPS and GROUP == 0:
        prefetch_band(weight_ptr, rows, part * RANGE, INPUTS, RANGE)
        if HAS_GATE(ACTIVATION):
            prefetch_band(weight_ptr, rows + OUTPUTS, part * RANGE, INPUTS, RANGE)
    await_inputs(OVERLAPS)
    out = multiply(
        x_ptr, x_scales_ptr, tokens, tokens < num_tokens, weight_ptr, scales_ptr, bias_ptr, rows,
        part * RANGE, INPUTS, RANGE, OUTPUTS, ACTIVATION, GROUP, BLOCK_K, EVICTION, OVERLAPS,
        halves_ptr,
    )  # fmt: skip
    cells = (part * num_tokens + tokens.to(tl.int64))[None, :] * OUTPUTS + rows[:, None]
    tl.store(out_ptr + cells, out, wanted)


def project(x: torch.Tensor, matrix: Matrix, batch_invariant: bool = False) -> torch.Tensor:
    """The product as `[part, token, output]`. The kernel that reads it sums the parts.

    With `batch_invariant`, a token's bits do not depend on the other tokens, or on their number.
    """
    return _multiply(x, matrix, "", batch_invariant)


def gate(
    x: torch.Tensor, matrix: Matrix, activation: str, batch_invariant: bool = False
) -> torch.Tensor:
    """`activate` of the product, in one launch."""
    return _multiply(x, matrix, activation, batch_invariant)[0]


def invariant_gate_with_halves(
    x: torch.Tensor, matrix: Matrix, activation: str
) -> tuple[torch.Tensor, torch.Tensor]:
    """What `gate` gives, and the product before its activation."""
    halves = x.new_empty(len(x), matrix.outputs)
    return _multiply(x, matrix, activation, True, halves=halves)[0], halves


def invariant_linear(
    x: torch.Tensor, weight: torch.Tensor, out: torch.Tensor | None = None
) -> torch.Tensor:
    """A contiguous `out` is written in place, since no memory is set aside for a second one."""
    return _multiply(x, Matrix(weight), "", True, None if out is None else out[None])[0]


def linear(x: torch.Tensor, weight: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
    """As `invariant_linear`, in the fastest way."""
    is_ours = _hopper_multiprocessors(x) and _are_few(x)
    return invariant_linear(x, weight, out) if is_ours else torch.mm(x, weight.T, out=out)


def choose_tiling(x: torch.Tensor, matrix: Matrix, activation: str) -> Tiling | None:
    """For few rows: about a program for each multiprocessor, as a second wave would be slow."""
    is_gated = has_gate(activation)
    (rows, inputs), bands = x.shape, cdiv(matrix.outputs >> is_gated, _BAND)
    cores, longest = _hopper_multiprocessors(x), 256 // matrix.values.element_size()
    if not (cores and _are_few(x)) or inputs % longest or group_of(matrix):
        return None
    splits = [n for n in (2, 4, 8) if bands * n <= 1.5 * cores and inputs % (longest * n) == 0]
    parts = 1 if activation else max(splits, default=1)  # an activation needs the whole sum
    tokens = max(next_power_of_2(rows), 16)
    room = _SHARED_BYTES // cdiv(bands * parts, cores) - 1024
    step_bytes = (_BAND << is_gated) * matrix.values.element_size() + tokens * x.element_size()
    for depth in (longest, longest // 2):
        stages = min(room // (depth * step_bytes), 4)
        if stages >= 3 and 3 * bands * parts >= cores:
            return Tiling(_BAND, tokens, depth, stages, parts)
    return None


def invariant_tiling(x: torch.Tensor, matrix: Matrix, is_gated: bool) -> Tiling:
    """Each sum runs through all its inputs in order, in one program.

    Hopper does that in steps of 16 whatever the tile, so there the tile may follow the work.
    """
    cores, rows, outputs = _hopper_multiprocessors(x), len(x), matrix.outputs >> is_gated
    if matrix.scheme or not cores:
        return plain_tiling(x, matrix, INVARIANT_TOKENS, is_gated)

    def cost(tiling: Tiling) -> int:
        """The waves of programs, times the rows that each one loads. Fewer than 64 save nothing."""
        programs = cdiv(outputs, tiling.band) * cdiv(rows, tiling.tokens)
        return cdiv(programs, cores) * max((tiling.band << is_gated) + tiling.tokens, 64)

    return min(INVARIANT_GATED_TILINGS if is_gated else INVARIANT_TILINGS, key=cost)


def _are_few(x: torch.Tensor) -> bool:
    return len(x) <= (128 if x.element_size() == 1 else 64)


def _hopper_multiprocessors(x: torch.Tensor) -> int:
    gpu = chip.of(x.device)
    return gpu.multiprocessors if gpu.is_hopper and x.element_size() <= 2 else 0


def _multiply(
    given: torch.Tensor,
    matrix: Matrix,
    activation: str,
    batch_invariant: bool,
    out: torch.Tensor | None = None,
    halves: torch.Tensor | None = None,
) -> torch.Tensor:
    (x, x_scales), is_gated = inputs_for(given, matrix), has_gate(activation)
    fewest = _LARGE_INVARIANT if batch_invariant else _LARGE_GATED if is_gated else math.inf
    if len(x) >= fewest and can_take(x, matrix, activation, out):
        return large_product(x, matrix, activation, out, halves)
    tiling = None if batch_invariant else choose_tiling(x, matrix, activation)
    whole = None if tiling or batch_invariant else _by_cublas(x, x_scales, matrix, given.dtype)
    if whole is not None:
        return (activate(whole[None], activation, given.dtype) if activation else whole)[None]
    dtype = torch.float32 if tiling and not activation else given.dtype
    if batch_invariant:
        tiling = invariant_tiling(x, matrix, is_gated)
    tiling = tiling or plain_tiling(x, matrix, len(x), is_gated)
    (rows, inputs), outputs = x.shape, matrix.outputs >> is_gated
    if out is None:
        out = given.new_empty(tiling.parts, rows, outputs, dtype=dtype)
    tiles = cdiv(rows, tiling.tokens)
    sweeps = cdiv(tiles, _TILES_IN_A_SWEEP)
    _product[cdiv(tiles, sweeps), cdiv(outputs, tiling.band), sweeps * tiling.parts](
        x, x_scales, matrix.values, matrix.scales, matrix.bias, out, halves, rows, inputs, outputs,
        activation, group_of(matrix), tiling.parts, tiling.band, tiling.tokens, tiling.depth,
        "evict_first" if _are_few(x) else "",
        num_warps=tiling.warps, num_stages=tiling.stages, **overlapping(x),
    )  # fmt: skip
    return out


def _by_cublas(
    x: torch.Tensor, x_scales: torch.Tensor | None, matrix: Matrix, dtype: torch.dtype
) -> torch.Tensor | None:
    weight, bias, scales, _ = matrix
    if scales is None:
        return functional.linear(x, weight, bias)
    is_known = x.dtype == torch.float8_e4m3fn and dtype == torch.bfloat16
    is_aligned = all(size % 16 == 0 for size in weight.shape) and scales.data_ptr() % 16 == 0
    if x_scales is not None and is_known and is_aligned and _hopper_multiprocessors(x):
        return torch._scaled_mm(
            x, weight.T, x_scales, scales.view(1, -1), bias, out_dtype=dtype, use_fast_accum=True
        )
    return None
