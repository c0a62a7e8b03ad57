"""Quantizes rows to 8 bits, and unpacks a whole quantized weight. `matrix` has their references."""

import torch
import triton
import triton.language as tl

from sidecar.kernels.blocks import cdiv, next_power_of_2
from sidecar.kernels.eight_bits import to_e4m3
from sidecar.kernels.matrix import LONGEST_SPAN, TINY, Matrix, Scheme, quantize
from sidecar.kernels.overlap import await_inputs, let_next_start, overlapping
from sidecar.kernels.packed_weights import unpack_bytes, unpack_group

_Pair = tuple[torch.Tensor, torch.Tensor]  # values and scales
_ATTACHED = "quantized"
_TINY = tl.constexpr(TINY)
_UNITS = tl.constexpr(1.5 * 2**23)  # in fp32, a sum with it has no fraction left


@triton.jit
def store_quantized(x, cells_ptr, inside, scale_ptr):
    """One row in fp32, with the bits of `matrix.quantize`."""
    IS_INTEGER: tl.constexpr = cells_ptr.dtype.element_ty == tl.int8
    # NaN has no int8, and a maximum skips it. An infinite scale brings it back.
    peak = tl.max(tl.where(x == x, tl.abs(x), float("inf")))
    scale = tl.maximum(tl.div_rn(peak, 127.0 if IS_INTEGER else 448.0), _TINY)
    x *= tl.div_rn(1.0, scale)
    # The minimum keeps the product and the sum from becoming one instruction, with one rounding.
    x = tl.minimum(x, 127.0) + _UNITS - _UNITS if IS_INTEGER else to_e4m3(x)
    tl.store(cells_ptr, x, inside)
    tl.store(scale_ptr, scale)


@triton.jit
def _quantize_rows(
    x_ptr, out_ptr, scales_ptr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAPS: tl.constexpr
):
    let_next_start(OVERLAPS)
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    await_inputs(OVERLAPS)
    x = tl.load(x_ptr + row * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
    store_quantized(x, out_ptr + row * WIDTH + columns, columns < WIDTH, scales_ptr + row)


def _room_for(x: torch.Tensor, storage: torch.dtype) -> _Pair:
    return torch.empty_like(x, dtype=storage), x.new_empty(*x.shape[:-1], 1, dtype=torch.float32)


def attach_room(x: torch.Tensor, storage: torch.dtype) -> _Pair:
    """For a kernel that writes `x` and quantizes it too. That saves `quantize_rows` its launch,
    so `x` must not be written again."""
    vars(x)[_ATTACHED] = room = _room_for(x, storage)
    return room


def quantize_rows(x: torch.Tensor, storage: torch.dtype) -> _Pair:
    """The values of a contiguous `x`, and a scale for each row."""
    if (made := vars(x).pop(_ATTACHED, None)) and made[0].dtype == storage:
        return made
    (out, scales), block = _room_for(x, storage), next_power_of_2(width := x.shape[-1])
    warps = min(max(block // 512, 1), 16)
    _quantize_rows[(scales.numel(),)](
        x, out, scales, width, block, num_warps=warps, **overlapping(x)
    )
    return out, scales


def quantize_weight(weight: torch.Tensor, scheme: Scheme) -> _Pair:
    """`matrix.quantize` of a contiguous weight, in one launch if inputs are quantized alike."""
    is_as_inputs = scheme.quantizes_inputs
    return quantize_rows(weight, scheme.storage) if is_as_inputs else quantize(weight, scheme)


@triton.jit
def _unpack(
    weight_ptr, scales_ptr, out_ptr,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, GROUP: tl.constexpr, FORM: tl.constexpr,
    SPAN: tl.constexpr, BAND: tl.constexpr,
):  # fmt: skip
    DTYPE: tl.constexpr = out_ptr.dtype.element_ty
    STORAGE: tl.constexpr = weight_ptr.dtype.element_ty
    NIBBLES: tl.constexpr = STORAGE == tl.uint8  # noqa: SIM300
    COUNT: tl.constexpr = 4 if NIBBLES and GROUP > 32 else 2
    SCALES: tl.constexpr = 2 if FORM == "zero_points" or (NIBBLES and FORM == "") else 1
    cells_ptr = weight_ptr if NIBBLES and COUNT == 2 else weight_ptr.to(tl.pointer_type(tl.int16))
    rows = tl.minimum(tl.program_id(1) * BAND + tl.arange(0, BAND), OUTPUTS - 1)
    rows, first = rows.to(tl.int64)[:, None], tl.program_id(0) * SPAN
    steps = tl.arange(0, SPAN // COUNT)[None, :]
    cells = tl.load(cells_ptr + rows * (INPUTS // COUNT) + first // COUNT + steps)
    if GROUP:
        scales_ptr += SCALES * (rows * (INPUTS // GROUP) + first // GROUP)
        step, offset = tl.load(scales_ptr), tl.load(scales_ptr + (SCALES - 1))
    for index in tl.static_range(COUNT):
        if GROUP:
            values = unpack_group(cells, index, step, offset, STORAGE, FORM, DTYPE)
            columns = first + index * (SPAN // COUNT) + steps
        else:
            values = unpack_bytes(cells, index, STORAGE, DTYPE) * tl.load(scales_ptr + rows)
            columns = first // 2 + index * (INPUTS // 2) + steps
        tl.store(out_ptr + rows * INPUTS + columns, values)


def unpacked(matrix: Matrix, dtype: torch.dtype) -> Matrix:
    """A dense weight whose inputs are a multiple of `LONGEST_SPAN`, still in its `order`."""
    assert (scheme := matrix.scheme)
    outputs, inputs = matrix.outputs, matrix.values.shape[1] << scheme.has_nibbles
    out = matrix.values.new_empty(outputs, inputs, dtype=dtype)
    span = min(scheme.group or LONGEST_SPAN, LONGEST_SPAN)
    band = 4096 // span
    _unpack[inputs // span, cdiv(outputs, band)](
        matrix.values, matrix.scales, out, inputs, outputs, scheme.group, scheme.form, span, band
    )
    return Matrix(out, matrix.bias)
