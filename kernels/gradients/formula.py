"""Gives a kernel the gradients of a formula in torch that computes the same."""

from collections.abc import Callable
from typing import Any

import torch

_Function = Callable[..., torch.Tensor]


class ByFormula(torch.autograd.Function):
    """`kernel(*inputs)`. It keeps only the inputs, and the backward pass runs `formula` on them."""

    @staticmethod
    def forward(ctx: Any, kernel: _Function, formula: _Function, *inputs: Any) -> torch.Tensor:
        ctx.formula = formula
        ctx.save_for_backward(*inputs)
        return kernel(*inputs).detach()  # no view, so that it can be added to in place

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        pairs = zip(ctx.saved_tensors, ctx.needs_input_grad[2:], strict=True)
        inputs = [None if x is None else x.detach().requires_grad_(wanted) for x, wanted in pairs]
        with torch.enable_grad(), torch.autocast(grad.device.type, enabled=False):
            ctx.formula(*inputs).backward(grad)
        return None, None, *(None if each is None else each.grad for each in inputs)
