"""The activation of the MLP, with gradients."""

from typing import Any

import torch
import triton
import triton.language as tl

from sidecar.kernels.activation import GELU_CUBIC, GELU_SCALE, activate, has_gate
from sidecar.kernels.blocks import cdiv

_BLOCK = 1024


@triton.jit
def _gated_backward(
    halves_ptr, grad_ptr, out_ptr, WIDTH: tl.constexpr, ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    cells, inside = token * 2 * WIDTH + columns, columns < WIDTH
    gate = tl.load(halves_ptr + cells, inside, 0.0).to(tl.float32)
    up = tl.load(halves_ptr + cells + WIDTH, inside, 0.0).to(tl.float32)
    grad = tl.load(grad_ptr + token * WIDTH + columns, inside, 0.0).to(tl.float32)
    logit, slope = gate, 1.0
    if ACTIVATION == "gelu":
        logit = GELU_SCALE * (gate + GELU_CUBIC * gate * gate * gate)
        slope = GELU_SCALE * (1 + 3 * GELU_CUBIC * gate * gate)
    share = tl.sigmoid(logit)
    tl.store(out_ptr + cells, grad * up * share * (1 + gate * slope * (1 - share)), inside)
    tl.store(out_ptr + cells + WIDTH, grad * gate * share, inside)


def activation_backward(halves: torch.Tensor, grad: torch.Tensor, activation: str) -> torch.Tensor:
    """The gradient of `activate`'s input, from that of its result."""
    if not has_gate(activation):
        return halves.relu().mul_(grad).mul_(2)
    out, (tokens, width) = torch.empty_like(halves), grad.shape
    _gated_backward[tokens, cdiv(width, _BLOCK)](
        halves, grad.contiguous(), out, width, activation, _BLOCK
    )
    return out


class Activate(torch.autograd.Function):
    """`activate`, of a product in one part."""

    @staticmethod
    def forward(
        ctx: Any, gate_up: torch.Tensor, activation: str, dtype: torch.dtype
    ) -> torch.Tensor:
        ctx.save_for_backward(gate_up)
        ctx.activation = activation
        return activate(gate_up, activation, dtype)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        return activation_backward(ctx.saved_tensors[0][0], grad, ctx.activation)[None], None, None
