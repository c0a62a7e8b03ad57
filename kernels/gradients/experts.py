"""A mixture of experts, with gradients along the routes that its kernel took."""

from typing import Any

import torch
from torch.nn import functional

from sidecar.config import PAGE_SIZE
from sidecar.kernels import experts as kernels
from sidecar.kernels.gradients.activation import Activate
from sidecar.kernels.gradients.formula import ByFormula
from sidecar.kernels.matrix import Matrix
from sidecar.kernels.reference.layers import clamped_swiglu, route_weights, router_shares
from sidecar.kernels.routing import Mixture


def mix_experts(
    x: torch.Tensor,
    mixture: Mixture,
    slots: torch.Tensor,
    _: None,
    routed: torch.Tensor | None = None,
) -> torch.Tensor:
    """It keeps only its input and the routes, and the backward pass computes the rest again."""
    # The kernel takes the first page's slots for padding.
    routes = slots.new_empty(PAGE_SIZE + len(x), mixture.routing.choices)
    # The formula holds no weight, or a checkpointed layer would keep its copies.
    settings, clamp = (mixture.routing, mixture.activation), mixture.clamp

    def kernel(x: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
        own_slots = slots + PAGE_SIZE
        return kernels.mix_experts(x, mixture, own_slots, routes, routed, batch_invariant=True)

    def formula(x: Any, routed: Any, router: Any, bias: Any, scales: Any, *rest: Any) -> Any:
        matrices = Matrix(*rest[:2]), Matrix(*rest[2:])
        own = Mixture(router, *matrices, *settings, None, bias, clamp, scales)
        shares = router_shares(x if routed is None else routed, own)
        return _along_routes(x, own, shares, routes[PAGE_SIZE:].long())

    of_router = routed, mixture.router, mixture.router_bias, mixture.expert_scales
    of_experts = [y for each in (mixture.gate_up, mixture.down) for y in (each.trained, each.bias)]
    return ByFormula.apply(kernel, formula, x, *of_router, *of_experts)


def _along_routes(
    x: torch.Tensor, mixture: Mixture, shares: torch.Tensor, routes: torch.Tensor
) -> torch.Tensor:
    """The mixture in torch's grouped products, over pairs that are sorted by their expert."""
    experts, order = routes.T.flatten().sort()
    weights = route_weights(shares, routes, mixture).T.flatten().index_select(0, order)[:, None]
    every = torch.arange(len(mixture.router), device=x.device)
    ends = torch.searchsorted(experts, every, right=True).int()

    def product(rows: torch.Tensor, matrix: Matrix, scale: torch.Tensor | int) -> torch.Tensor:
        values = matrix.values if mixture.clamp else matrix.values.mT
        out = functional.grouped_mm(rows, values, offs=ends)
        return out if matrix.bias is None else (out + scale * matrix.bias.float()[experts]).to(x)

    inner = product(x.repeat(routes.shape[1], 1).index_select(0, order), mixture.gate_up, 1)
    if mixture.clamp:
        inner = clamped_swiglu(inner, *mixture.clamp)
    else:
        inner = Activate.apply(inner[None], mixture.activation, x.dtype)
    outer = product((inner * weights).to(x.dtype), mixture.down, weights)
    return outer.index_select(0, order.argsort()).view(-1, *x.shape)
