"""The residual addition and RMS norm in one launch."""

import torch
import triton
import triton.language as tl

from sidecar.kernels.overlap import await_inputs, let_next_start, overlapping


@triton.jit
def _add_rms_norm(
    x_ptr, residual_ptr, weight_ptr, out_ptr, eps,
    WIDTH: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    let_next_start(OVERLAPS)
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    cells = tl.program_id(0).to(tl.int64) * WIDTH + columns
    weight = tl.load(weight_ptr + columns, inside).to(tl.float32)
    await_inputs(OVERLAPS)
    total = tl.load(residual_ptr + cells, inside, 0.0)
    for part in tl.static_range(PARTS):
        part_ptr = x_ptr + part * tl.num_programs(0) * WIDTH
        total += tl.load(part_ptr + cells, inside, 0.0).to(tl.float32)
    tl.store(residual_ptr + cells, total, inside)
    scale = tl.rsqrt(tl.sum(total * total) / WIDTH + eps)
    tl.store(out_ptr + cells, total * scale * weight, inside)


def add_rms_norm(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float
) -> torch.Tensor:
    """Add the parts of `x` into the fp32 `residual`, in place, and return the norm of the sum."""
    parts, tokens, width = x.shape
    out = weight.new_empty(tokens, width)
    block = triton.next_power_of_2(width)
    warps = min(max(block // 256, 1), 16)
    _add_rms_norm[(tokens,)](
        x, residual, weight, out, eps, width, parts, block, num_warps=warps, **overlapping(x)
    )
    return out
