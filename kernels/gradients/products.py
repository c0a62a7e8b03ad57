"""The products of a dense layer and of its adapter. Their backward passes go to cuBLAS."""

from typing import Any

import torch

from sidecar.kernels import adapters
from sidecar.kernels import linear as kernels
from sidecar.kernels.gradients.activation import activation_backward
from sidecar.kernels.matrix import Matrix
from sidecar.kernels.routing import Factors


def project(x: torch.Tensor, matrix: Matrix) -> torch.Tensor:
    return _Product.apply(x, matrix.trained, matrix.bias, matrix, "")


def gate(x: torch.Tensor, matrix: Matrix, activation: str) -> torch.Tensor:
    return _Product.apply(x, matrix.trained, matrix.bias, matrix, activation)


def linear(x: torch.Tensor, weight: torch.Tensor, out: None = None) -> torch.Tensor:
    return project(x, Matrix(weight)).squeeze(0)


def add_adapters(
    parts: torch.Tensor, x: torch.Tensor, factors: Factors, tiles: torch.Tensor
) -> None:
    """For one adapter, which all tokens take."""
    _AddAdapter.apply(parts, x, factors.down, factors.up, factors, tiles)


class _Product(torch.autograd.Function):
    """`project`, or with an activation, `gate`. Gradients pass straight through quantization."""

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weight: torch.Tensor, _: Any, matrix: Matrix, activation: str
    ) -> torch.Tensor:
        halves, ctx.activation = None, activation
        if activation:
            out, halves = kernels.invariant_gate_with_halves(x, matrix, activation)
        else:
            out = kernels.project(x, matrix, batch_invariant=True)
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight, halves)
        return out

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        (x, weight, halves), wanted = ctx.saved_tensors, ctx.needs_input_grad
        grad = activation_backward(halves, grad, ctx.activation) if ctx.activation else grad[0]
        return (
            grad @ weight if wanted[0] else None,
            grad.T @ x if wanted[1] else None,
            grad.sum(0) if wanted[2] else None,
            None,
            None,
        )


class _AddAdapter(torch.autograd.Function):
    """`add_adapters`, in place."""

    @staticmethod
    def forward(
        ctx: Any,
        parts: torch.Tensor,
        x: torch.Tensor,
        down: torch.Tensor,
        up: torch.Tensor,
        factors: Factors,
        tiles: torch.Tensor,
    ) -> torch.Tensor:
        adapters.add_adapters(parts, x, factors, tiles, batch_invariant=True)
        ctx.mark_dirty(parts)
        ctx.save_for_backward(x, down, up)
        ctx.widths = factors.widths
        return parts

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        x, (down,), (up,) = ctx.saved_tensors
        grads, ups = grad[0].split(ctx.widths, 1), up.split(ctx.widths)
        lows = (x @ down.T).chunk(len(ups), 1)
        up_grad = torch.cat([own.T @ low for own, low in zip(grads, lows, strict=True)])
        low_grad = torch.cat([own @ each for own, each in zip(grads, ups, strict=True)], 1)
        return grad, low_grad @ down, (low_grad.T @ x)[None], up_grad[None], None, None
