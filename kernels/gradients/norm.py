"""The residual addition and RMS norm, with gradients."""

from typing import Any

import torch
import triton
import triton.language as tl

from sidecar.kernels.blocks import cdiv, next_power_of_2
from sidecar.kernels.norm import add_rms_norm

_ROWS = 8  # of one program, which sums their share of the weight's gradient


@triton.jit(do_not_specialize=["num_tokens"])
def _norm_backward(
    x_ptr, weight_ptr, grad_ptr, bypass_ptr, out_ptr, narrow_ptr, weight_grads_ptr, num_tokens, eps,
    OFFSET: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    block, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    weight = tl.load(weight_ptr + columns, columns < WIDTH, 0.0).to(tl.float32) + OFFSET
    weight_grad = tl.zeros([BLOCK], tl.float32)
    for row in range(ROWS):
        token = block * ROWS + row
        cells, inside = token * WIDTH + columns, columns < tl.where(token < num_tokens, WIDTH, 0)
        x = tl.load(x_ptr + cells, inside, 0.0).to(tl.float32)
        grad = tl.load(grad_ptr + cells, inside, 0.0).to(tl.float32)
        scale = tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
        x *= scale
        weight_grad += tl.where(inside, grad * x, 0.0)
        grad *= weight
        grad = (grad - x * (tl.sum(grad * x) / WIDTH)) * scale
        if bypass_ptr is not None:
            grad += tl.load(bypass_ptr + cells, inside, 0.0)
        tl.store(out_ptr + cells, grad, inside)
        tl.store(narrow_ptr + cells, grad, inside)
    tl.store(weight_grads_ptr + block * WIDTH + columns, weight_grad, columns < WIDTH)


def _backward(
    x: torch.Tensor,
    weight: torch.Tensor,
    grad: torch.Tensor,
    bypass: torch.Tensor | None,
    eps: float,
    offset: float,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The gradient of `x` plus `bypass`, in fp32 and in the weight's dtype, and the weight's."""
    (tokens, width), programs = x.shape, cdiv(len(x), _ROWS)
    out, narrow = torch.empty_like(x), torch.empty_like(x, dtype=weight.dtype)
    weight_grads, block = x.new_empty(programs, width), next_power_of_2(width)
    _norm_backward[(programs,)](
        x, weight, grad.contiguous(), bypass, out, narrow, weight_grads, tokens, eps, offset, width,
        _ROWS, block, num_warps=min(max(block // 256, 1), 16),
    )  # fmt: skip
    return out, narrow, weight_grads.sum(0)


class AddRmsNorm(torch.autograd.Function):
    """`add_rms_norm`, into a new residual."""

    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        residual: torch.Tensor,
        weight: torch.Tensor,
        eps: float,
        offset: float,
        before: torch.Tensor | None,
        storage: torch.dtype | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        # Our kernels read weights early (see `overlap`). The copy also waits until they are made.
        out, total = add_rms_norm(x, residual.clone(), weight, eps, offset, before, storage)
        ctx.save_for_backward(total, weight, before, None if before is None else x)
        ctx.norming, ctx.shape = (eps, offset), x.shape
        return out, total

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor, total_grad: torch.Tensor) -> tuple[Any, ...]:
        (total, weight, before, x), before_grad = ctx.saved_tensors, None
        total_grad, x_grad, weight_grad = _backward(
            total, weight, grad, total_grad.contiguous(), *ctx.norming
        )
        if before is not None:
            summed = x.sum(0, dtype=torch.float32)
            _, x_grad, before_grad = _backward(summed, before, total_grad, None, *ctx.norming)
        return x_grad.expand(ctx.shape), total_grad, weight_grad, None, None, before_grad, None
