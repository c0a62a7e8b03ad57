"""The recurrent layers over a tree of tokens. Their values have the bits of the engine's."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from sidecar.kernels import delta_rule as delta_kernel
from sidecar.kernels import gated_norm as norm_kernels
from sidecar.kernels import rings as ring_kernels
from sidecar.kernels import scan as scan_kernel
from sidecar.kernels.cache import DeltaWeights, ScanWeights, StateCache
from sidecar.kernels.gradients.formula import ByFormula
from sidecar.kernels.reference import recurrence, tree_recurrence


class Prefills(NamedTuple):
    """`plan_prefills`, on the device."""

    sizes: list[int]
    rows: torch.Tensor
    before: torch.Tensor
    earlier: torch.Tensor


def convolve(
    prefills: Prefills,
    chunks: tree_recurrence.Chunks,
    x: torch.Tensor,
    taps: torch.Tensor,
    bias: torch.Tensor | None,
    rings: torch.Tensor,
    _: None,
) -> torch.Tensor:
    def kernel(x: torch.Tensor, taps: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        rows = prefills.rows.clone()  # aligned as the engine's
        return ring_kernels.convolve(x, taps, bias, x[prefills.earlier], rows)

    def formula(x: torch.Tensor, taps: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        return tree_recurrence.convolve(chunks, x, taps, bias, rings, None)

    return ByFormula.apply(kernel, formula, x, taps, bias)


def delta_rule(
    prefills: Prefills,
    chunks: tree_recurrence.Chunks,
    x: torch.Tensor,
    weights: DeltaWeights,
    cache: StateCache,
    _: None,
) -> torch.Tensor:
    def kernel(x: torch.Tensor, *own: torch.Tensor) -> torch.Tensor:
        return _by_depth(delta_kernel.delta_rule, prefills, x, DeltaWeights(*own), cache, x.dtype)

    def formula(x: torch.Tensor, *own: torch.Tensor) -> torch.Tensor:
        return tree_recurrence.delta_rule(chunks, x, DeltaWeights(*own), cache, None)

    return ByFormula.apply(kernel, formula, x, *weights)


def scan(
    prefills: Prefills,
    chunks: tree_recurrence.Chunks,
    x: torch.Tensor,
    weights: ScanWeights,
    cache: StateCache,
    _: None,
) -> torch.Tensor:
    limits = weights.least_step, weights.most_step

    def kernel(x: torch.Tensor, *own: torch.Tensor) -> torch.Tensor:
        return _by_depth(scan_kernel.scan, prefills, x, weights, cache, torch.float32)

    def formula(x: torch.Tensor, *own: torch.Tensor) -> torch.Tensor:
        return tree_recurrence.scan(chunks, x, ScanWeights._make((*own, *limits)), cache, None)

    return ByFormula.apply(kernel, formula, x, *weights[:3])


def gated_norm(
    x: torch.Tensor, gate: torch.Tensor, weight: torch.Tensor, eps: float
) -> torch.Tensor:
    kernel, formula = (partial(each.gated_norm, eps=eps) for each in (norm_kernels, recurrence))
    return ByFormula.apply(kernel, formula, x, gate, weight)


def gated_group_norm(
    x: torch.Tensor,
    gate: torch.Tensor,
    weight: torch.Tensor,
    groups: int,
    eps: float,
    gates_first: bool,
) -> torch.Tensor:
    kernel, formula = (
        partial(each.gated_group_norm, groups=groups, eps=eps, gates_first=gates_first)
        for each in (norm_kernels, recurrence)
    )
    return ByFormula.apply(kernel, formula, x, gate, weight)


def _by_depth(
    kernel: Callable[..., torch.Tensor],
    prefills: Prefills,
    x: torch.Tensor,
    weights: DeltaWeights | ScanWeights,
    cache: StateCache,
    dtype: torch.dtype,
) -> torch.Tensor:
    """A launch for each depth, whose runs go on from the slots that the depth before left."""
    slots = StateCache(*(each.new_empty(len(prefills.rows), *each.shape[1:]) for each in cache))
    out = x.new_empty(len(x), *slots.states.shape[1::2], dtype=dtype)
    of_runs = prefills.rows, prefills.before, *slots
    for rows, before, *theirs in zip(*(x.split(prefills.sizes) for x in of_runs), strict=True):
        for own, whole in zip(theirs, slots, strict=True):
            own.copy_(whole[before])
        kernel(x, weights, slots, rows.clone(), out)  # aligned as the engine's
    return out
