"""References of `delta_rule`."""

import torch
from torch.nn import functional

from sidecar.config import PAGE_SIZE
from sidecar.kernels.cache import DeltaWeights, StateCache


def delta_rule(
    x: torch.Tensor, weights: DeltaWeights, cache: StateCache, rows: torch.Tensor
) -> torch.Tensor:
    (_, heads, _, value_dim), ring_rows = cache.states.shape, cache.rings.shape[1]
    out = x.new_zeros(len(x), heads, value_dim)
    slots, pages, starts, counts, firsts = rows[rows[:, 3] > 0].long().T[..., None]
    offsets = torch.arange(PAGE_SIZE - ring_rows, PAGE_SIZE, device=x.device)
    while len(slots):  # each row's next page, with the inputs before it that the convolution sees
        positions, ends = pages * PAGE_SIZE + offsets, starts + counts
        tokens, is_new = positions - starts + firsts, (positions >= starts) & (positions < ends)
        inputs = cache.rings[slots, positions % ring_rows]
        inputs[is_new] = x[tokens[is_new]]
        is_live = (positions >= 0) & (positions < ends)
        inputs[~is_live] = 0
        states = torch.where(pages[..., None, None] > 0, cache.states[slots[:, 0]], 0)
        outputs, states = _one_page(inputs.float(), is_live[:, -PAGE_SIZE:], states, weights)
        wanted = is_new[:, -PAGE_SIZE:]
        out[tokens[:, -PAGE_SIZE:][wanted]] = outputs[wanted].to(out.dtype)
        goes_on = positions[:, -1] + 1 < ends[:, 0]
        slots, pages, starts, counts, firsts = (
            each[goes_on] for each in (slots, pages + 1, starts, counts, firsts)
        )
        cache.states[slots[:, 0]] = states[goes_on]
    return out


def gated_norm(
    x: torch.Tensor, gate: torch.Tensor, weight: torch.Tensor, eps: float
) -> torch.Tensor:
    normed = functional.rms_norm(x.float(), weight.shape, weight.float(), eps)
    return (normed.flatten(1) * functional.silu(gate.float())).to(x.dtype)


def _one_page(
    inputs: torch.Tensor, is_live: torch.Tensor, states: torch.Tensor, weights: DeltaWeights
) -> tuple[torch.Tensor, torch.Tensor]:
    """The outputs of a page's tokens, and the states after them."""
    (_, heads, key_dim, value_dim), channels = states.shape, len(weights.convolution)
    windows = inputs[..., :channels].unfold(1, weights.convolution.shape[2], 1)
    mixed = functional.silu((windows * weights.convolution[:, 0].float()).sum(3))
    keys_width = (channels - heads * value_dim) // 2
    q, k, v = mixed.split([keys_width, keys_width, heads * value_dim], dim=2)
    q, k = (_unit_keys(each, heads, key_dim) for each in (q, k))
    v = v.unflatten(2, (heads, value_dim)).transpose(1, 2)

    b, a = inputs[:, -PAGE_SIZE:, channels:].chunk(2, dim=2)
    forgets = -weights.log_rates.exp() * functional.softplus(a + weights.step_bias)
    strengths, forgets = (
        (each * is_live[..., None]).mT[..., None] for each in (b.sigmoid(), forgets)
    )
    decays = forgets.cumsum(2)  # logarithms, from the page's start
    between = (decays - decays.mT).clamp(max=0).exp().tril()
    errors = strengths * (v - decays.exp() * (k @ states))
    updates = torch.linalg.solve_triangular(
        strengths * (k @ k.mT) * between, errors, upper=False, unitriangular=True
    )
    out = decays.exp() * (q @ states) + ((q @ k.mT) * between) @ updates
    last = decays[:, :, -1:]
    states = last.exp() * states + (k * (last - decays).exp()).mT @ updates
    return out.transpose(1, 2) * key_dim**-0.5, states


def _unit_keys(x: torch.Tensor, heads: int, dim: int) -> torch.Tensor:
    x = x.unflatten(2, (-1, dim)).transpose(1, 2)
    x = x * (x.square().sum(3, keepdim=True) + 1e-6).rsqrt()
    return x.repeat_interleave(heads // x.shape[1], dim=1)
