"""Triton functions that unpack weights of 8 and 4 bits, on their way into a product.

They are read as cells of 16 bits, which is what a GPU moves quickly from shared memory to its
matrix units. `Scheme.pack` says which inputs share a cell.
"""

import triton
import triton.language as tl

_MINUS_ONE = "mov.b32 m, 0xbf80bf80; fma.rn.bf16x2 $0, u, m, t;}"
# Each takes `t`, with a value in the low bits of each half. An integer becomes the bits of 128 + n.
_INT4 = "lop3.b32 t, t, 0x000f000f, 0x43004300, 0xea; mov.b32 u, 0x43004300;" + _MINUS_ONE
_INT8 = (
    "lop3.b32 u, t, 0x00800080, 0x43004300, 0xea; lop3.b32 t, t, 0x007f007f, 0x43004300, 0xea;"
    + _MINUS_ONE
)
_E4M3 = (  # its sign, exponent and mantissa move into place, and 2**120 mends the exponent's bias
    "shl.b32 u, t, 8; shl.b32 t, t, 4; and.b32 t, t, 0x07f007f0;"
    "lop3.b32 t, u, 0x80008000, t, 0xea; mov.b32 m, 0x7b807b80; mov.b32 u, 0x80008000;"
    "fma.rn.bf16x2 $0, t, m, u;}"
)
_FMA = tl.constexpr("fma.rn.bf16x2 $0, $1, $2, $3;")


@triton.constexpr_function
def _to_bf16(storage, shift):
    body = _INT4 if storage.is_uint8() else _INT8 if storage.is_int8() else _E4M3
    return f"{{.reg .b32 t, u, m; shr.b32 t, $1, {shift};{body}"


@triton.constexpr_function
def _is_fast(cell, dtype):
    return dtype.is_bf16() and cell.is_int16() and not triton.knobs.runtime.interpret


@triton.jit
def _on_pairs(CODE: tl.constexpr, cells):
    return tl.inline_asm_elementwise(CODE, "=r,r", [cells], tl.bfloat16, True, 2)


@triton.jit
def unpack_bytes(cells, INDEX: tl.constexpr, STORAGE: tl.constexpr, DTYPE: tl.constexpr):
    """The first or the second value of each cell."""
    if _is_fast(cells.dtype, DTYPE):
        return _on_pairs(_to_bf16(STORAGE, 8 * INDEX), cells)
    else:
        return (cells >> 8 * INDEX).to(tl.int8).to(STORAGE, bitcast=True).to(DTYPE)


@triton.jit
def unpack_nibbles(cells, INDEX: tl.constexpr, step, least, DTYPE: tl.constexpr):
    """`least + n * step`, for one of the values `n` of each cell."""
    if _is_fast(cells.dtype, DTYPE):
        n = _on_pairs(_to_bf16(tl.uint8, 4 * INDEX), cells)
        terms = [n, step.to(DTYPE), least.to(DTYPE)]
        return tl.inline_asm_elementwise(_FMA, "=r,r,r,r", terms, tl.bfloat16, True, 2)
    else:
        return ((cells >> 4 * INDEX & 15).to(tl.float32) * step + least).to(DTYPE)
