"""Triton functions between 8-bit floats and wider ones, also for GPUs that lack the type.

Values are read in pairs, since a GPU can transpose 16-bit cells on their way to a product, and
cannot transpose bytes.
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

_IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_ODD_E4M3 = tl.constexpr(
    "{.reg .b32 t; shr.b32 t, $1, 1; and.b32 t, t, 0x3f803f80;"
    "lop3.b32 $0, $1, 0x80008000, t, 0xea;}"  # the signs, or t
)
_ODD_E5M2 = tl.constexpr("and.b32 $0, $1, 0xff00ff00;")
_BOTH_E4M3 = tl.constexpr(
    "{.reg .b16 a, b; .reg .b32 t; prmt.b32 t, $2, 0, 0x3120; mov.b32 {a, b}, t;"
    "cvt.rn.f16x2.e4m3x2 $0, a; cvt.rn.f16x2.e4m3x2 $1, b;}"
)


@triton.constexpr_function
def _has_cast(format):
    return format == "e4m3" and not triton.knobs.runtime.interpret and cuda_capability_geq(8, 9)


@triton.constexpr_function
def widened_step(format):
    """What `widen`'s values must be multiplied by."""
    return 256 if format == "e4m3" and not _has_cast(format) else 1


@triton.jit
def narrow(x, FORMAT: tl.constexpr):
    """The bytes of the nearest values, which saturate."""
    LIMIT: tl.constexpr = 448.0 if FORMAT == "e4m3" else 57344.0
    DROPPED: tl.constexpr = 20 if FORMAT == "e4m3" else 21
    REBIAS: tl.constexpr = 2.0**-120 if FORMAT == "e4m3" else 2.0**-112
    bits = (tl.minimum(tl.abs(x), LIMIT) * REBIAS).to(tl.int32, bitcast=True)
    bits += (1 << DROPPED - 1) - 1 + (bits >> DROPPED & 1)
    return (bits >> DROPPED | tl.where(x < 0, 128, 0)).to(tl.uint8)


@triton.jit
def to_e4m3(x):
    """For GPUs that have the type. The interpreter's own cast drops the carry of a rounding."""
    return narrow(x, "e4m3").to(tl.float8e4nv, bitcast=True) if _IS_INTERPRETED else x


@triton.jit
def _on_two_pairs(CODE: tl.constexpr, pairs):
    return tl.inline_asm_elementwise(CODE, "=r,r", [pairs], tl.int16, True, 2)


@triton.jit
def _widen_odd(pairs, FORMAT: tl.constexpr):
    if _IS_INTERPRETED:
        bits = pairs >> 1 & ~0x407F if FORMAT == "e4m3" else pairs & ~0xFF
    else:
        bits = _on_two_pairs(_ODD_E4M3 if FORMAT == "e4m3" else _ODD_E5M2, pairs)
    return bits.to(tl.float16, bitcast=True)


@triton.jit
def widen(pairs, FORMAT: tl.constexpr):
    """From int16 pairs, the even and the odd values in fp16, in units of `widened_step`."""
    if _has_cast(FORMAT):
        return tl.inline_asm_elementwise(
            _BOTH_E4M3, "=r,=r,r", [pairs], (tl.float16, tl.float16), True, 2
        )
    else:
        shifted = pairs << 8 if _IS_INTERPRETED else _on_two_pairs("shl.b32 $0, $1, 8;", pairs)
        return _widen_odd(shifted, FORMAT), _widen_odd(pairs, FORMAT)
