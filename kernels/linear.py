"""The products of a dense layer.

With few rows, their time is that of reading the weights. A program then starts before its input is
ready and fetches its band into the L2 cache meanwhile, so memory stays busy during the small
kernels between two products. Many rows go to `large_product` or to cuBLAS.
"""

import math

import torch
import triton
import triton.language as tl
from torch.nn import functional

from sidecar.kernels.activation import HAS_GATE, activate, has_gate
from sidecar.kernels.blocks import cdiv
from sidecar.kernels.large_product import can_take, large_product
from sidecar.kernels.linear_tilings import (
    are_few,
    choose_tiling,
    hopper_multiprocessors,
    invariant_tiling,
)
from sidecar.kernels.matrix import LONGEST_SPAN, Matrix
from sidecar.kernels.overlap import await_inputs, let_next_start, overlapping
from sidecar.kernels.product import (
    form_of,
    group_of,
    inputs_for,
    multiply,
    plain_tiling,
    prefetch_band,
)
from sidecar.kernels.quantize import unpacked

_TILES_IN_A_SWEEP = 8  # tiles of tokens that read a band together, and so from the L2 cache
_LARGE, _LARGE_GATED = 129, 1024  # tokens from which `large_product` is fastest
_UNPACKED_GROUPS, _UNPACKED_BYTES = 257, 1024  # and from which a weight is unpacked first


@triton.jit(do_not_specialize=["num_tokens"])
def _product(
    x_ptr, x_scales_ptr, weight_ptr, scales_ptr, bias_ptr, out_ptr, halves_ptr, num_tokens,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, ACTIVATION: tl.constexpr, GROUP: tl.constexpr,
    PARTS: tl.constexpr, BAND: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr,
    EVICTION: tl.constexpr, FORM: tl.constexpr, IS_EAGER: tl.constexpr, ROUNDS: tl.constexpr,
    OVERLAPS: tl.constexpr,
):  # fmt: skip
    RANGE: tl.constexpr = INPUTS // PARTS
    part, sweep = tl.program_id(2) % PARTS, tl.program_id(2) // PARTS
    rows = tl.program_id(1) * BAND + tl.arange(0, BAND)
    tokens = (sweep * tl.num_programs(0) + tl.program_id(0)) * BLOCK_M + tl.arange(0, BLOCK_M)
    wanted = (tokens < num_tokens)[None, :]
    if OUTPUTS % BAND:
        wanted &= (rows < OUTPUTS)[:, None]
        rows = tl.minimum(rows, OUTPUTS - 1)
    if OVERLAPS:
        WIDTH: tl.constexpr = INPUTS // 2 if weight_ptr.dtype.element_ty == tl.uint8 else INPUTS
        for half in tl.static_range(1 + HAS_GATE(ACTIVATION)):
            own = rows + half * OUTPUTS
            prefetch_band(weight_ptr, own, part * (WIDTH // PARTS), WIDTH, WIDTH // PARTS)
    await_inputs(OVERLAPS)
    let_next_start(OVERLAPS and IS_EAGER)
    out = multiply(
        x_ptr, x_scales_ptr, tokens, tokens < num_tokens, weight_ptr, scales_ptr, bias_ptr, rows,
        part * RANGE, INPUTS, RANGE, OUTPUTS, ACTIVATION, GROUP, BLOCK_K, EVICTION, OVERLAPS,
        FORM, halves_ptr, HALF=out_ptr.dtype.element_ty if ROUNDS else tl.float32,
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
    is_ours = hopper_multiprocessors(x) and are_few(x)
    return invariant_linear(x, weight, out) if is_ours else torch.mm(x, weight.T, out=out)


def _multiply(
    given: torch.Tensor,
    matrix: Matrix,
    activation: str,
    batch_invariant: bool,
    out: torch.Tensor | None = None,
    halves: torch.Tensor | None = None,
) -> torch.Tensor:
    (x, x_scales), is_gated = inputs_for(given, matrix), has_gate(activation)
    is_packed = matrix.scheme and x_scales is None
    if is_packed and not batch_invariant and _is_worth_unpacking(x, matrix):
        matrix = unpacked(matrix, x.dtype)
    # As a separate activation does, so that room for adapters changes no bit.
    rounds = batch_invariant and bool(activation)
    is_ours = batch_invariant or matrix.scheme
    fewest = _LARGE if is_ours else _LARGE_GATED if is_gated else math.inf
    if len(x) >= fewest and given.element_size() == 2 and can_take(x, matrix, activation, out):
        return large_product(x, x_scales, matrix, activation, given.dtype, out, halves, rounds)
    tiling = None if batch_invariant else choose_tiling(x, matrix, activation)
    if not (tiling or is_ours):
        whole = functional.linear(x, matrix.values, matrix.bias)
        return (activate(whole[None], activation, given.dtype) if activation else whole)[None]
    is_wide = tiling and not activation and (are_few(x) or tiling.parts > 1)
    dtype = torch.float32 if is_wide else given.dtype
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
        "evict_first" if are_few(x) else "", form_of(matrix), tiling.is_eager, rounds,
        num_warps=tiling.warps, num_stages=tiling.stages, **overlapping(x),
    )  # fmt: skip
    return out


def _is_worth_unpacking(x: torch.Tensor, matrix: Matrix) -> bool:
    """Whether to unpack the weight once, and not for each tile of tokens. The engine has room for
    that among its activations, or in its workspace."""
    (rows, inputs), fewest = x.shape, _UNPACKED_GROUPS if group_of(matrix) else _UNPACKED_BYTES
    has_room = rows >= inputs or matrix.outputs * inputs * x.element_size() <= 2**28
    return rows >= fewest and has_room and inputs % LONGEST_SPAN == 0
