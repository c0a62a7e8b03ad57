"""The residual addition and RMS norm in one launch."""

import torch
import triton
import triton.language as tl

from sidecar.kernels.activation import sum_parts
from sidecar.kernels.blocks import next_power_of_2
from sidecar.kernels.overlap import await_inputs, let_next_start, overlapping
from sidecar.kernels.quantize import attach_room, store_quantized


@triton.jit
def _normed(x, weight, eps, WIDTH: tl.constexpr):
    return x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * weight


@triton.jit
def _add_rms_norm(
    x_ptr, residual_ptr, weight_ptr, before_ptr, out_ptr, narrow_ptr, scales_ptr, eps,
    OFFSET: tl.constexpr, WIDTH: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr,
    OVERLAPS: tl.constexpr,
):  # fmt: skip
    let_next_start(OVERLAPS)
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    cells = tl.program_id(0).to(tl.int64) * WIDTH + columns
    weight = tl.load(weight_ptr + columns, inside, 0.0).to(tl.float32) + OFFSET
    if before_ptr is not None:
        before = tl.load(before_ptr + columns, inside, 0.0).to(tl.float32) + OFFSET
    await_inputs(OVERLAPS)
    total = tl.load(residual_ptr + cells, inside, 0.0)
    x = sum_parts(x_ptr + cells, inside, tl.num_programs(0).to(tl.int64) * WIDTH, PARTS)
    if before_ptr is not None:
        x = _normed(x, before, eps, WIDTH)
    total += x
    tl.store(residual_ptr + cells, total, inside)
    out = _normed(total, weight, eps, WIDTH).to(out_ptr.dtype.element_ty)
    tl.store(out_ptr + cells, out, inside)
    if narrow_ptr is not None:
        out = tl.where(inside, out.to(tl.float32), 0.0)
        store_quantized(out, narrow_ptr + cells, inside, scales_ptr + tl.program_id(0))


def add_rms_norm(
    x: torch.Tensor,
    residual: torch.Tensor,
    weight: torch.Tensor,
    eps: float,
    offset: float = 0.0,
    before: torch.Tensor | None = None,
    storage: torch.dtype | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Add the parts of `x` to the fp32 `residual`, in place. Return the sum's norm, and the sum.

    `offset` is added to norm weights. With the weight `before`, `x` is normed first as well.
    `storage` is what the next product quantizes its inputs to.
    """
    parts, tokens, width = x.shape
    out = weight.new_empty(tokens, width)
    narrow = attach_room(out, storage) if storage else (None, None)
    block = next_power_of_2(width)
    _add_rms_norm[(tokens,)](
        x, residual, weight, before, out, *narrow, eps, offset, width, parts, block,
        num_warps=min(max(block // 256, 1), 16), **overlapping(x),
    )  # fmt: skip
    return out, residual
