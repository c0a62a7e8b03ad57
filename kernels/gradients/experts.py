"""A mixture of experts, with gradients along the routes that its kernel took."""

from typing import Any

import torch
from torch.nn import functional

from sidecar.config import PAGE_SIZE
from sidecar.kernels import experts as kernels
from sidecar.kernels.gradients.activation import Activate
from sidecar.kernels.routing import Mixture


def mix_experts(x: torch.Tensor, mixture: Mixture, slots: torch.Tensor, _: None) -> torch.Tensor:
    weights = mixture.router, mixture.gate_up.values, mixture.down.values
    return _MixExperts.apply(x, *weights, mixture, slots)


class _MixExperts(torch.autograd.Function):
    """It keeps only its input and the routes, and the backward pass computes the rest again."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, *arguments: Any) -> torch.Tensor:
        *weights, mixture, slots = arguments
        # The kernel takes the first page's slots for padding.
        routes = slots.new_empty(PAGE_SIZE + len(x), mixture.choices)
        parts = kernels.mix_experts(x, mixture, slots + PAGE_SIZE, routes, batch_invariant=True)
        ctx.save_for_backward(x, *weights, routes)
        ctx.settings = mixture.normalizes, mixture.activation
        return parts.detach()  # no view, as the shared expert is added in place

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        *inputs, routes = ctx.saved_tensors
        wanted = ctx.needs_input_grad[: len(inputs)]
        inputs = [each.detach().requires_grad_(on) for each, on in zip(inputs, wanted, strict=True)]
        with torch.enable_grad():
            parts = _along_routes(routes[PAGE_SIZE:].long(), *inputs, *ctx.settings)
        parts.backward(grad)
        return *(each.grad for each in inputs), None, None


def _along_routes(
    routes: torch.Tensor,
    x: torch.Tensor,
    router: torch.Tensor,
    gate_up: torch.Tensor,
    down: torch.Tensor,
    normalizes: bool,
    activation: str,
) -> torch.Tensor:
    """The mixture in torch's grouped products, over pairs that are sorted by their expert."""
    weights = (x @ router.T).float().softmax(1).gather(1, routes)
    if normalizes:
        weights = weights / weights.sum(1, keepdim=True)
    experts, order = routes.T.flatten().sort()
    ends = torch.searchsorted(experts, torch.arange(len(router), device=x.device), right=True).int()
    pairs = x.repeat(routes.shape[1], 1).index_select(0, order)
    inner = Activate.apply(
        functional.grouped_mm(pairs, gate_up.mT, offs=ends)[None], activation, x.dtype
    )
    inner = (inner * weights.T.flatten().index_select(0, order)[:, None]).to(x.dtype)
    outer = functional.grouped_mm(inner, down.mT, offs=ends)
    return outer.index_select(0, order.argsort()).view(-1, *x.shape)
