"""The gated delta rule over a tree of tokens. Its values have the bits of the engine's."""

from functools import partial
from typing import NamedTuple

import torch

from sidecar.kernels import delta_rule as kernels
from sidecar.kernels.cache import DeltaWeights, StateCache
from sidecar.kernels.gradients.formula import ByFormula
from sidecar.kernels.reference import recurrence, tree_recurrence


class Prefills(NamedTuple):
    """`plan_prefills`, on the device."""

    sizes: list[int]
    rows: torch.Tensor
    before: torch.Tensor
    earlier: torch.Tensor


def delta_rule(
    prefills: Prefills,
    chunks: tree_recurrence.Chunks,
    x: torch.Tensor,
    weights: DeltaWeights,
    cache: StateCache,
    _: None,
) -> torch.Tensor:
    def kernel(x: torch.Tensor, *own: torch.Tensor) -> torch.Tensor:
        states = cache.states.new_empty(len(prefills.rows), *cache.states.shape[1:])
        filled, sizes = StateCache(states, x[prefills.earlier]), prefills.sizes
        out = x.new_empty(len(x), *states.shape[1::2])
        for rows, before, theirs in zip(
            *(each.split(sizes) for each in (prefills.rows, prefills.before, states)), strict=True
        ):
            theirs.copy_(states[before])
            kernels.delta_rule(x, DeltaWeights(*own), filled, rows.clone(), out)  # aligned alike
        return out

    def formula(x: torch.Tensor, *own: torch.Tensor) -> torch.Tensor:
        return tree_recurrence.delta_rule(chunks, x, DeltaWeights(*own), cache, None)

    return ByFormula.apply(kernel, formula, x, *weights)


def gated_norm(
    x: torch.Tensor, gate: torch.Tensor, weight: torch.Tensor, eps: float
) -> torch.Tensor:
    kernel, formula = (partial(each.gated_norm, eps=eps) for each in (kernels, recurrence))
    return ByFormula.apply(kernel, formula, x, gate, weight)
