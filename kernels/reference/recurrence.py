"""References of `delta_rule`, `scan`, `gated_norm` and `rings`."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch.nn import functional

from sidecar.config import PAGE_SIZE
from sidecar.kernels.cache import DeltaWeights, ScanWeights, StateCache

_Page = tuple[torch.Tensor, torch.Tensor]  # the outputs of its tokens, and the states after them


def delta_rule(
    x: torch.Tensor, weights: DeltaWeights, cache: StateCache, rows: torch.Tensor
) -> torch.Tensor:
    """It replays the rings' inputs, so it has no use for their other columns."""
    cache, x = cache._replace(rings=cache.rings[..., : x.shape[1]]), x.to(cache.rings.dtype)
    return _by_pages(partial(_delta_page, weights), x, cache, rows).to(x.dtype)


def scan(
    x: torch.Tensor, weights: ScanWeights, cache: StateCache, rows: torch.Tensor
) -> torch.Tensor:
    return _by_pages(partial(_scan_page, weights), x, cache, rows)


def convolve(
    x: torch.Tensor,
    taps: torch.Tensor,
    bias: torch.Tensor | None,
    rings: torch.Tensor,
    rows: torch.Tensor,
) -> torch.Tensor:
    counts = rows[:, 3].long()
    slots, _, starts, _, firsts = rows.long().repeat_interleave(counts, dim=0).T[..., None]
    before = (counts.cumsum(0) - counts).repeat_interleave(counts)
    tokens = firsts + (torch.arange(len(slots), device=x.device) - before)[:, None]
    seen = tokens + torch.arange(1 - taps.shape[2], 1, device=x.device)
    positions = starts + seen - firsts
    old = torch.where(positions[..., None] >= 0, rings[slots, positions % rings.shape[1]], 0)
    inputs = torch.where((seen >= firsts)[..., None], x[seen.clamp(min=0)], old)
    out = (inputs.float() * taps[:, 0].T).sum(1) + (0 if bias is None else bias)
    remember(x, rings, rows)
    return x.new_zeros(len(x), out.shape[1]).index_copy(0, tokens[:, 0], out.to(x.dtype))


def remember(x: torch.Tensor, rings: torch.Tensor, rows: torch.Tensor) -> None:
    slots, _, starts, counts, firsts = rows.long().T[..., None]
    ranks = counts + torch.arange(-rings.shape[1], 0, device=rows.device)
    cells, tokens = slots * rings.shape[1] + (starts + ranks) % rings.shape[1], firsts + ranks
    rings.flatten(0, 1)[cells[ranks >= 0]] = x[tokens[ranks >= 0]]


def gated_norm(
    x: torch.Tensor, gate: torch.Tensor, weight: torch.Tensor, eps: float
) -> torch.Tensor:
    normed = functional.rms_norm(x.float(), weight.shape, weight.float(), eps)
    return (normed.flatten(1) * functional.silu(gate.float())).to(x.dtype)


def gated_group_norm(
    x: torch.Tensor,
    gate: torch.Tensor,
    weight: torch.Tensor,
    groups: int,
    eps: float,
    gates_first: bool,
) -> torch.Tensor:
    opening = functional.silu(gate.float())
    grouped = (x * opening if gates_first else x).unflatten(1, (groups, -1))
    out = functional.rms_norm(grouped, grouped.shape[2:], eps=eps).flatten(1) * weight
    return (out if gates_first else out * opening).to(gate.dtype)


def _by_pages(
    one_page: Callable[..., _Page], x: torch.Tensor, cache: StateCache, rows: torch.Tensor
) -> torch.Tensor:
    (_, heads, _, value_dim), ring_rows = cache.states.shape, cache.rings.shape[1]
    out = cache.states.new_zeros(len(x), heads, value_dim)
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
        outputs, states = one_page(inputs.float(), is_live[:, -PAGE_SIZE:, None], states)
        wanted = is_new[:, -PAGE_SIZE:]
        out[tokens[:, -PAGE_SIZE:][wanted]] = outputs.transpose(1, 2)[wanted]
        goes_on = positions[:, -1] + 1 < ends[:, 0]
        slots, pages, starts, counts, firsts = (
            each[goes_on] for each in (slots, pages + 1, starts, counts, firsts)
        )
        cache.states[slots[:, 0]] = states[goes_on]
    remember(x, cache.rings, rows)
    return out


def delta_inputs(
    mixed: torch.Tensor,
    gates: torch.Tensor,
    is_live: torch.Tensor,
    weights: DeltaWeights,
    shape: Sequence[int],
) -> tuple[torch.Tensor, ...]:
    """From `[chunk, token, :]` to q, k, v, strengths and decays as `[chunk, head, token, :]`."""
    heads, key_dim, value_dim = shape
    keys_width = (mixed.shape[2] - heads * value_dim) // 2
    q, k, v = functional.silu(mixed).split([keys_width, keys_width, heads * value_dim], dim=2)
    q, k = (_unit(_by_head(each, heads, key_dim)) for each in (q, k))
    b, a = gates.chunk(2, dim=2)
    forgets = -weights.log_rates.exp() * functional.softplus(a + weights.step_bias)
    strengths, forgets = ((each * is_live).mT[..., None] for each in (b.sigmoid(), forgets))
    return q * key_dim**-0.5, k, _by_head(v, heads, value_dim), strengths, forgets.cumsum(2)


def scan_inputs(
    x: torch.Tensor, weights: ScanWeights, shape: Sequence[int]
) -> tuple[torch.Tensor, ...]:
    """Rows as q, k, v and each head's step. Heads and their groups lie side by side."""
    heads, _, value_dim = shape
    keys_width = (x.shape[-1] - heads * value_dim - heads) // 2
    v, k, q, steps = x.split([heads * value_dim, keys_width, keys_width, heads], dim=-1)
    steps = functional.softplus(steps + weights.step_bias)
    return q, k, v, steps.clamp(weights.least_step, weights.most_step)


def between(decays: torch.Tensor) -> torch.Tensor:
    """How much of each token is left at each later one. `decays` are logarithms."""
    return (decays - decays.mT).clamp(max=0).exp().tril()


def _delta_page(
    weights: DeltaWeights, inputs: torch.Tensor, is_live: torch.Tensor, states: torch.Tensor
) -> _Page:
    channels, _, taps = weights.convolution.shape
    mixed = (inputs[..., :channels].unfold(1, taps, 1) * weights.convolution[:, 0].float()).sum(3)
    gates = inputs[:, -PAGE_SIZE:, channels:]
    q, k, v, strengths, decays = delta_inputs(mixed, gates, is_live, weights, states.shape[1:])
    errors = strengths * (v - decays.exp() * (k @ states))
    updates = torch.linalg.solve_triangular(
        strengths * (k @ k.mT) * between(decays), errors, upper=False, unitriangular=True
    )
    return _read_and_write(q, k, updates, decays, states)


def _scan_page(
    weights: ScanWeights, inputs: torch.Tensor, is_live: torch.Tensor, states: torch.Tensor
) -> _Page:
    _, heads, key_dim, value_dim = states.shape
    q, k, v, steps = scan_inputs(inputs[:, -PAGE_SIZE:], weights, states.shape[1:])
    q, k = (_by_head(each, heads, key_dim) for each in (q, k))
    v, steps = _by_head(v, heads, value_dim), steps * is_live
    decays = (-weights.log_rates.float().exp() * steps).mT[..., None].cumsum(2)
    out, states = _read_and_write(q, k, steps.mT[..., None] * v, decays, states)
    return out + weights.skips[:, None, None] * v, states


def _read_and_write(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, decays: torch.Tensor, states: torch.Tensor
) -> _Page:
    """Linear attention. `decays` are logarithms, from the page's start."""
    out, last = decays.exp() * (q @ states) + ((q @ k.mT) * between(decays)) @ v, decays[:, :, -1:]
    return out, last.exp() * states + (k * (last - decays).exp()).mT @ v


def _by_head(x: torch.Tensor, heads: int, dim: int) -> torch.Tensor:
    x = x.unflatten(2, (-1, dim)).transpose(1, 2)
    return x.repeat_interleave(heads // x.shape[1], dim=1)


def _unit(x: torch.Tensor) -> torch.Tensor:
    return x * (x.square().sum(3, keepdim=True) + 1e-6).rsqrt()
