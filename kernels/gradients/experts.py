"""A mixture of experts, with gradients along the routes that its kernel took."""

from functools import partial

import torch
from torch.nn import functional

from sidecar.config import PAGE_SIZE
from sidecar.kernels import experts as kernels
from sidecar.kernels.gradients.activation import Activate
from sidecar.kernels.gradients.formula import ByFormula
from sidecar.kernels.reference.layers import route_weights, router_shares
from sidecar.kernels.routing import Mixture, Routing


def mix_experts(x: torch.Tensor, mixture: Mixture, slots: torch.Tensor, _: None) -> torch.Tensor:
    """It keeps only its input and the routes, and the backward pass computes the rest again."""
    # The kernel takes the first page's slots for padding.
    routes = slots.new_empty(PAGE_SIZE + len(x), mixture.routing.choices)
    weights = mixture.router, mixture.gate_up.values, mixture.down.values
    settings = mixture.routing, mixture.activation

    def kernel(x: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
        return kernels.mix_experts(x, mixture, slots + PAGE_SIZE, routes, batch_invariant=True)

    return ByFormula.apply(
        kernel, partial(_along_routes, routes[PAGE_SIZE:], *settings), x, *weights
    )


def _along_routes(
    routes: torch.Tensor,
    routing: Routing,
    activation: str,
    x: torch.Tensor,
    router: torch.Tensor,
    gate_up: torch.Tensor,
    down: torch.Tensor,
) -> torch.Tensor:
    """The mixture in torch's grouped products, over pairs that are sorted by their expert."""
    routes = routes.long()
    weights = route_weights(router_shares(x, router, routing), routes, routing)
    experts, order = routes.T.flatten().sort()
    ends = torch.searchsorted(experts, torch.arange(len(router), device=x.device), right=True).int()
    pairs = x.repeat(routes.shape[1], 1).index_select(0, order)
    inner = Activate.apply(
        functional.grouped_mm(pairs, gate_up.mT, offs=ends)[None], activation, x.dtype
    )
    inner = (inner * weights.T.flatten().index_select(0, order)[:, None]).to(x.dtype)
    outer = functional.grouped_mm(inner, down.mT, offs=ends)
    return outer.index_select(0, order.argsort()).view(-1, *x.shape)
