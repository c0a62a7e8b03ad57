"""Triton functions that unpack weights of 8 and 4 bits, on their way into a product.

They are read as cells of 16 bits, which is what a GPU moves quickly from shared memory to its
matrix units. `Scheme.pack` says which inputs share a cell.
"""

import torch
import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from sidecar.kernels.matrix import CODE_BOOKS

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


def _picks(codes: tuple[float, ...], dtype: torch.dtype) -> str:
    """`prmt` picks among 8 bytes: the low ones of half the book, or its high ones."""
    octets = torch.tensor(codes, dtype=dtype, device="cpu").view(torch.uint8)
    tables = octets.view(2, 8, 2).mT.contiguous().view(torch.uint32).flatten(0, 1).tolist()
    pairs = zip("abcd", tables, strict=True)
    return "".join(f"prmt.b32 {name}, {low:#x}, {high:#x}, s;" for name, (low, high) in pairs)


_PICKS = {
    (book, kind): _picks(codes, dtype)
    for book, codes in CODE_BOOKS.items()
    for kind, dtype in (("bf16", torch.bfloat16), ("f16", torch.float16))
}


@triton.constexpr_function
def _to_bf16(storage, shift):
    body = _INT4 if storage.is_uint8() else _INT8 if storage.is_int8() else _E4M3
    return f"{{.reg .b32 t, u, m; shr.b32 t, $1, {shift};{body}"


@triton.constexpr_function
def _comes_in_pairs(cell, dtype):
    """Whether one instruction can work on two values. For bf16 that takes Ampere."""
    if dtype.is_fp32() or not cell.is_int16() or triton.knobs.runtime.interpret:
        return False
    return dtype.is_fp16() or cuda_capability_geq(8)


@triton.constexpr_function
def _is_fast(cell, dtype):
    return dtype.is_bf16() and _comes_in_pairs(cell, dtype)


@triton.constexpr_function
def _from_zero_point(dtype, shift):
    """`(base + n + $2) * $3`, where `base + n` is made of bits."""
    kind, base, one = ("bf16", "4300", "3f80") if dtype.is_bf16() else ("f16", "6400", "3c00")
    return (
        f"{{.reg .b32 t, m; shr.b32 t, $1, {shift}; lop3.b32 t, t, 0x000f000f, 0x{base * 2}, 0xea;"
        f"mov.b32 m, 0x{one * 2}; fma.rn.{kind}x2 t, t, m, $2;"
        f"mov.b32 m, 0x80008000; fma.rn.{kind}x2 $0, t, $3, m;}}"
    )


@triton.constexpr_function
def _from_book(book, dtype, shift):
    """`book[n] * $2`."""
    kind = "bf16" if dtype.is_bf16() else "f16"
    return (
        f"{{.reg .b32 t, s, a, b, c, d; shr.b32 t, $1, {shift}; and.b32 s, t, 0x00070007;"
        f"prmt.b32 s, s, s, 0x20; {_PICKS[book, kind]}"
        "prmt.b32 a, a, b, 0x6240; prmt.b32 c, c, d, 0x6240;"
        "shl.b32 t, t, 12; prmt.b32 t, t, t, 0xbb99; lop3.b32 t, t, c, a, 0xca;"  # by n's top bit
        f"mov.b32 s, 0x80008000; fma.rn.{kind}x2 $0, t, $2, s;}}"
    )


@triton.constexpr_function
def _code(book, index):
    return CODE_BOOKS[book][index]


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


@triton.jit
def _look_up(n, BOOK: tl.constexpr, FIRST: tl.constexpr, BIT: tl.constexpr):
    """Among the `2 * BIT` codes from `FIRST`. The book stays in the instructions."""
    if BIT == 1:
        return tl.where((n & 1) != 0, _code(BOOK, FIRST + 1), _code(BOOK, FIRST))
    else:
        low = _look_up(n, BOOK, FIRST, BIT // 2)
        return tl.where((n & BIT) != 0, _look_up(n, BOOK, FIRST + BIT, BIT // 2), low)


@triton.jit
def unpack_group(
    cells, INDEX: tl.constexpr, step, offset, STORAGE: tl.constexpr, FORM: tl.constexpr,
    DTYPE: tl.constexpr,
):  # fmt: skip
    """One weight of each cell, with its group's scales. `offset` is a minimum or a zero point."""
    if tl.uint8 != STORAGE:
        values = unpack_bytes(cells, INDEX, STORAGE, DTYPE).to(tl.float32)
        if FORM == "zero_points":
            values -= offset.to(tl.float32)
        return (values * step.to(tl.float32)).to(DTYPE)
    elif FORM == "":
        return unpack_nibbles(cells, INDEX, step, offset, DTYPE)
    elif FORM == "zero_points":
        # The difference is exact, so a weight is rounded once, and zero stays zero.
        if _comes_in_pairs(cells.dtype, DTYPE):
            BASE: tl.constexpr = 128.0 if DTYPE == tl.bfloat16 else 1024.0  # noqa: SIM300
            terms = [cells, (-BASE - offset.to(tl.float32)).to(DTYPE), step]
            CODE: tl.constexpr = _from_zero_point(DTYPE, 4 * INDEX)
            return tl.inline_asm_elementwise(CODE, "=r,r,r,r", terms, step.dtype, True, 2)
        else:
            values = (cells >> 4 * INDEX & 15).to(tl.float32) - offset.to(tl.float32)
            return (values * step.to(tl.float32)).to(DTYPE)
    elif FORM == "mxfp4":
        # Its sign, exponent and mantissa move into an fp16, which is then 2**14 too small.
        n = cells.to(tl.int32) >> 4 * INDEX
        small = ((n & 7) << 9 | (n & 8) << 12).to(tl.int16).to(tl.float16, bitcast=True)
        scale = (step.to(tl.int32) << 23).to(tl.float32, bitcast=True) * 16384.0
        return (small.to(tl.float32) * scale).to(DTYPE)
    elif _comes_in_pairs(cells.dtype, DTYPE):
        LOOK_UP: tl.constexpr = _from_book(FORM, DTYPE, 4 * INDEX)
        narrow = step.to(DTYPE)
        return tl.inline_asm_elementwise(LOOK_UP, "=r,r,r", [cells, narrow], narrow.dtype, True, 2)
    else:
        return (_look_up(cells.to(tl.int32) >> 4 * INDEX, FORM, 0, 8) * step).to(DTYPE)
