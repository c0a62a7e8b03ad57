"""What all matrix products share: a band of a weight's rows times a tile of tokens."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from sidecar.kernels.activation import HAS_GATE, gated, squared_relu
from sidecar.kernels.blocks import cdiv, next_power_of_2
from sidecar.kernels.matrix import LONGEST_SPAN, Matrix
from sidecar.kernels.overlap import await_inputs, let_next_start, overlapping, prefetch
from sidecar.kernels.packed_weights import unpack_bytes, unpack_group
from sidecar.kernels.quantize import quantize_rows

_PREFETCHED_LINES = tl.constexpr(4)  # of each row; fetching more gained nothing
_LONGEST_SPAN = tl.constexpr(LONGEST_SPAN)
INVARIANT_TOKENS = 64  # in a tile, where a token's result must not depend on how many there are


class Tiling(NamedTuple):
    """A product's block sizes: each program takes `band` rows of the weight, and `tokens`."""

    band: int
    tokens: int
    depth: int  # inputs in each step of a program's loop
    stages: int
    parts: int = 1  # programs that share a band, each with a range of the inputs
    warps: int = 4
    stays: bool = False  # whether a program goes on to further tiles
    is_eager: bool = False  # whether the next kernels start at once, rather than near its end


def plain_tiling(x: torch.Tensor, matrix: Matrix, tokens: int, is_gated: bool) -> Tiling:
    """For any shape. It fits the shared memory of every GPU."""
    tokens = min(max(next_power_of_2(tokens), 16), 128)
    band = 128 if tokens == 128 and not is_gated else 64
    depth = (256 if tokens <= 32 and not is_gated else 128) // x.element_size()
    stages = 3
    if matrix.scheme and matrix.scheme.group:
        span = min(matrix.scheme.group, LONGEST_SPAN)
        depth, stages = span, stages if span <= depth else 1
    return Tiling(band, tokens, depth, stages, warps=8 if tokens == 128 else 4)


@triton.jit
def prefetch_band(weight_ptr, rows, first, INPUTS: tl.constexpr, RANGE: tl.constexpr):
    LINE: tl.constexpr = 1024 // weight_ptr.dtype.element_ty.primitive_bitwidth
    lines = tl.minimum(tl.arange(0, _PREFETCHED_LINES) * LINE, RANGE - 1)
    prefetch(weight_ptr + rows.to(tl.int64)[:, None] * INPUTS + first + lines[None, :])


@triton.jit
def _in_order(order_ptr, columns, INPUTS: tl.constexpr):
    """The inputs that the columns take. A graph may be captured before the order is written."""
    return tl.minimum(tl.maximum(tl.load(order_ptr + columns), 0), INPUTS - 1)


@triton.jit
def _add_band(
    total, x_ptr, live, weight_ptr, scales_ptr, order_ptr, rows, start,
    INPUTS: tl.constexpr, GROUP: tl.constexpr, FORM: tl.constexpr, BLOCK_K: tl.constexpr,
    EVICTION: tl.constexpr,
):  # fmt: skip
    """Add the product over `BLOCK_K` inputs from `start`."""
    DTYPE: tl.constexpr = x_ptr.dtype.element_ty
    STORAGE: tl.constexpr = weight_ptr.dtype.element_ty
    if GROUP:
        NIBBLES: tl.constexpr = STORAGE == tl.uint8  # noqa: SIM300
        COUNT: tl.constexpr = 4 if NIBBLES and GROUP > 32 else 2  # in a cell; a product needs 16
        IS_BYTE: tl.constexpr = NIBBLES and COUNT == 2
        SCALES: tl.constexpr = 2 if FORM == "zero_points" or (NIBBLES and FORM == "") else 1
        cells_ptr = weight_ptr if IS_BYTE else weight_ptr.to(tl.pointer_type(tl.int16))
        SPAN: tl.constexpr = GROUP if GROUP < _LONGEST_SPAN else _LONGEST_SPAN
        for span in tl.static_range(BLOCK_K // SPAN):
            first, steps = start + span * SPAN, tl.arange(0, SPAN // COUNT)
            cells = tl.load(cells_ptr + rows * (INPUTS // COUNT) + first // COUNT + steps[None, :])
            own_ptr = scales_ptr + SCALES * (rows * (INPUTS // GROUP) + first // GROUP)
            step, offset = tl.load(own_ptr), tl.load(own_ptr + (SCALES - 1))
            for index in tl.static_range(COUNT):
                columns = first + index * (SPAN // COUNT) + steps
                if order_ptr is not None:
                    columns = _in_order(order_ptr, columns, INPUTS)
                x = tl.load(x_ptr + columns[:, None], live, 0.0)
                band = unpack_group(cells, index, step, offset, STORAGE, FORM, DTYPE)
                total = tl.dot(band, x, total, input_precision="ieee")
    elif STORAGE != DTYPE:
        steps = tl.multiple_of(start // 2, BLOCK_K // 2) + tl.arange(0, BLOCK_K // 2)
        cells_ptr = weight_ptr.to(tl.pointer_type(tl.int16)) + rows * (INPUTS // 2) + steps[None, :]
        if INPUTS % BLOCK_K:
            cells = tl.load(cells_ptr, steps < INPUTS // 2, 0)
            live &= (steps < INPUTS // 2)[:, None]
        else:
            cells = tl.load(cells_ptr, eviction_policy=EVICTION)
        for index in tl.static_range(2):
            x = tl.load(x_ptr + (index * (INPUTS // 2) + steps)[:, None], live, 0.0)
            band = unpack_bytes(cells, index, STORAGE, DTYPE)
            total = tl.dot(band, x, total, input_precision="ieee")
    else:
        steps = start + tl.arange(0, BLOCK_K)
        if INPUTS % BLOCK_K:
            x = tl.load(x_ptr + steps[:, None], live & (steps < INPUTS)[:, None], 0.0)
            band = tl.load(weight_ptr + rows * INPUTS + steps[None, :], steps < INPUTS, 0.0)
        else:
            x = tl.load(x_ptr + steps[:, None], live, 0.0)
            band = tl.load(weight_ptr + rows * INPUTS + steps[None, :], eviction_policy=EVICTION)
        total = tl.dot(band, x, total, input_precision="ieee", out_dtype=total.dtype)
    return total


@triton.jit
def finish(total, token_scales, scales_ptr, bias_ptr, rows, has_bias):
    """With scales and bias. The rounding is spelt out, so that each kernel gets the same bits."""
    total, scales = total.to(tl.float32) * token_scales, 1.0
    if scales_ptr is not None:
        scales = tl.load(scales_ptr + rows)
    if bias_ptr is None:
        return total * scales
    else:
        return tl.fma(total, scales, tl.where(has_bias, tl.load(bias_ptr + rows).to(tl.float32), 0))


@triton.jit
def multiply(
    x_ptr, x_scales_ptr, tokens, live, weight_ptr, scales_ptr, bias_ptr, rows, first,
    INPUTS: tl.constexpr, RANGE: tl.constexpr, OUTPUTS: tl.constexpr, ACTIVATION: tl.constexpr,
    GROUP: tl.constexpr, BLOCK_K: tl.constexpr, EVICTION: tl.constexpr, OVERLAPS: tl.constexpr,
    FORM: tl.constexpr, halves_ptr=None, order_ptr=None, HALF: tl.constexpr = tl.float32,
):  # fmt: skip
    """`[row, token]` in fp32, over `RANGE` inputs from `first`. With a gated activation, `rows`
    are those of the gate, and those of `up` lie `OUTPUTS` further. `halves_ptr` gets the product
    before its activation, for a backward pass. The activation reads it rounded to `HALF`."""
    DTYPE: tl.constexpr = x_ptr.dtype.element_ty
    SUM: tl.constexpr = tl.int32 if DTYPE == tl.int8 else tl.float32  # noqa: SIM300
    rows = rows.to(tl.int64)[:, None]
    operands = x_ptr + tokens.to(tl.int64)[None, :] * INPUTS, live[None, :], weight_ptr, scales_ptr
    gate = tl.zeros([rows.shape[0], tokens.shape[0]], SUM)
    up = tl.zeros([rows.shape[0], tokens.shape[0]], SUM)
    for offset in range(0, RANGE, BLOCK_K):
        start = first + offset
        gate = _add_band(
            gate, *operands, order_ptr, rows, start, INPUTS, GROUP, FORM, BLOCK_K, EVICTION
        )
        if HAS_GATE(ACTIVATION):
            up = _add_band(
                up, *operands, order_ptr, rows + OUTPUTS, start, INPUTS, GROUP, FORM, BLOCK_K,
                EVICTION,
            )  # fmt: skip
    let_next_start(OVERLAPS)  # any earlier, and the next product's fetches would slow ours

    token_scales = 1.0
    if x_scales_ptr is not None:
        token_scales = tl.load(x_scales_ptr + tokens, live, 0.0)[None, :]
    row_scales_ptr = None if GROUP else scales_ptr
    gate = finish(gate, token_scales, row_scales_ptr, bias_ptr, rows, first == 0)
    if HAS_GATE(ACTIVATION):
        up = finish(up, token_scales, row_scales_ptr, bias_ptr, rows + OUTPUTS, first == 0)
        if halves_ptr is not None:
            halves_ptr += tokens.to(tl.int64)[None, :] * (2 * OUTPUTS) + rows
            tl.store(halves_ptr, gate, live[None, :])
            tl.store(halves_ptr + OUTPUTS, up, live[None, :])
        gate = gated(gate.to(HALF).to(tl.float32), up.to(HALF).to(tl.float32), ACTIVATION)
    elif ACTIVATION == "relu2":
        if halves_ptr is not None:
            halves_ptr += tokens.to(tl.int64)[None, :] * OUTPUTS + rows
            tl.store(halves_ptr, gate, live[None, :])
        gate = squared_relu(gate.to(HALF).to(tl.float32))
    return gate


@triton.jit
def _reorder(
    x_ptr, order_ptr, out_ptr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAPS: tl.constexpr
):
    let_next_start(OVERLAPS)
    row = tl.program_id(0).to(tl.int64) * WIDTH
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    sources = _in_order(order_ptr, tl.minimum(columns, WIDTH - 1), WIDTH)
    await_inputs(OVERLAPS)
    tl.store(out_ptr + row + columns, tl.load(x_ptr + row + sources), columns < WIDTH)


def inputs_for(x: torch.Tensor, matrix: Matrix) -> tuple[torch.Tensor, torch.Tensor | None]:
    """`x` as the matrix takes it, and its tokens' scales if it has any."""
    x, scheme = x.contiguous(), matrix.scheme
    if matrix.order is not None and matrix.order.ndim == 1:  # experts reorder within their product
        out, (rows, width) = torch.empty_like(x), x.shape
        _reorder[rows, cdiv(width, 1024)](x, matrix.order, out, width, 1024, **overlapping(x))
        return out, None
    if not (scheme and scheme.quantizes_inputs):
        return x, None
    return quantize_rows(x, scheme.storage)


def group_of(matrix: Matrix) -> int:
    return matrix.scheme.group if matrix.scheme else 0


def form_of(matrix: Matrix) -> str:
    return matrix.scheme.form if matrix.scheme else ""
