"""The residual addition and RMS norm in one launch."""

import torch
import triton
import triton.language as tl


@triton.jit
def _add_rms_norm(
    x_ptr, residual_ptr, weight_ptr, out_ptr, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    cells = tl.program_id(0).to(tl.int64) * WIDTH + columns
    weight = tl.load(weight_ptr + columns, inside).to(tl.float32)
    total = tl.load(residual_ptr + cells, inside, 0.0)
    total += tl.load(x_ptr + cells, inside, 0.0).to(tl.float32)
    tl.store(residual_ptr + cells, total, inside)
    scale = tl.rsqrt(tl.sum(total * total) / WIDTH + eps)
    tl.store(out_ptr + cells, total * scale * weight, inside)


def add_rms_norm(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float
) -> torch.Tensor:
    """Add `x` into the fp32 `residual`, in place, and return the norm of the sum."""
    tokens, width = x.shape
    out = torch.empty_like(x)
    block = triton.next_power_of_2(width)
    warps = min(max(block // 256, 1), 16)
    _add_rms_norm[(tokens,)](x, residual, weight, out, eps, width, block, num_warps=warps)
    return out
