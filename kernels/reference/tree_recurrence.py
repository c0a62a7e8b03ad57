"""The recurrent layers over a tree of tokens, in torch, with gradients."""

from functools import reduce
from typing import NamedTuple

import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from sidecar.kernels.cache import DeltaWeights, ScanWeights, StateCache
from sidecar.kernels.reference.recurrence import between, delta_inputs, scan_inputs

_STATE_CELLS = 2**24  # of the heads that a scan takes at once, over all chunks


class Chunks(NamedTuple):
    """`plan_chunks`, on the device. A token of -1 stands for none."""

    sizes: list[int]  # how many chunks each depth has
    windows: torch.Tensor  # [tap, token]: what each token's convolution sees
    tokens: torch.Tensor  # [chunk, place]
    before: torch.Tensor  # for each chunk, the one before it, among those of that depth
    places: torch.Tensor  # where each token is in `tokens`


def convolve(
    chunks: Chunks,
    x: torch.Tensor,
    taps: torch.Tensor,
    bias: torch.Tensor | None,
    rings: torch.Tensor,
    _: None,
) -> torch.Tensor:
    out = _convolved(chunks, functional.pad(x.float(), (0, 0, 0, 1)), taps)
    return (out if bias is None else out + bias).to(x.dtype)


def delta_rule(
    chunks: Chunks, x: torch.Tensor, weights: DeltaWeights, cache: StateCache, _: None
) -> torch.Tensor:
    """Only the states go from depth to depth. All else is computed for all chunks at once."""
    shape, channels = cache.states.shape[1:], len(weights.convolution)
    padded = functional.pad(x.float(), (0, 0, 0, 1))
    mixed, gates = padded.split([channels, x.shape[1] - channels], dim=1)
    mixed = _convolved(chunks, mixed, weights.convolution)
    is_live = (chunks.tokens >= 0)[..., None]
    q, k, v, strengths, decays = delta_inputs(
        mixed[chunks.tokens], gates[chunks.tokens], is_live, weights, shape
    )
    fades, kept, last = between(decays), decays.exp(), decays[:, :, -1:]
    values, keys = torch.linalg.solve_triangular(
        strengths * (k @ k.mT) * fades, strengths * torch.cat([v, kept * k], dim=3),
        upper=False, unitriangular=True,
    ).split([shape[2], shape[1]], dim=3)  # fmt: skip

    of_each = chunks.before, values, keys, last.exp(), (k * (last - decays).exp()).mT
    state, starts, updates = v.new_zeros(1, *shape), [], []
    for before, value, key, decay, faded in zip(
        *(x.split(chunks.sizes) for x in of_each), strict=True
    ):
        starts.append(state.index_select(0, before))
        updates.append(value - key @ starts[-1])
        state = decay * starts[-1] + faded @ updates[-1]
    out = kept * (q @ torch.cat(starts)) + ((q @ k.mT) * fades) @ torch.cat(updates)
    return _by_token(chunks, out).to(x.dtype)


def scan(
    chunks: Chunks, x: torch.Tensor, weights: ScanWeights, cache: StateCache, _: None
) -> torch.Tensor:
    """It takes a few heads at a time, and so does the backward pass, which computes them again."""
    heads, key_dim, value_dim = shape = cache.states.shape[1:]
    q, k, v, steps = scan_inputs(x.float(), weights, shape)
    q, k, v = q.unflatten(1, (-1, key_dim)), k.unflatten(1, (-1, key_dim)), v.view(-1, *shape[::2])
    groups = torch.arange(heads, device=x.device)[None] // (heads // q.shape[1])
    of_heads = groups, v, steps, -weights.log_rates.float().exp() * steps, weights.skips[None]
    at_once = max(_STATE_CELLS // (len(chunks.tokens) * key_dim * value_dim), 1)
    outputs = [
        checkpoint(_scan_heads, chunks, q, k, *own, use_reentrant=False, preserve_rng_state=False)
        for own in zip(*(each.split(at_once, dim=1) for each in of_heads), strict=True)
    ]
    return torch.cat(outputs, dim=1)


def _scan_heads(
    chunks: Chunks,
    q: torch.Tensor,
    k: torch.Tensor,
    groups: torch.Tensor,
    v: torch.Tensor,
    steps: torch.Tensor,
    forgets: torch.Tensor,
    skips: torch.Tensor,
) -> torch.Tensor:
    is_live = (chunks.tokens >= 0)[:, None, :, None]
    by_token = q[:, groups[0]], k[:, groups[0]], steps[..., None] * v, forgets[..., None]
    q, k, updates, forgets = (each[chunks.tokens].transpose(1, 2) for each in by_token)
    updates, decays = updates * is_live, (forgets * is_live).cumsum(2)
    last = decays[:, :, -1:]
    written = k.mT @ (updates * (last - decays).exp())

    of_each = chunks.before, last.exp(), written
    state, starts = torch.zeros_like(written[:1]), []
    for before, decay, own in zip(*(x.split(chunks.sizes) for x in of_each), strict=True):
        starts.append(state.index_select(0, before))
        state = decay * starts[-1] + own
    out = decays.exp() * (q @ torch.cat(starts)) + ((q @ k.mT) * between(decays)) @ updates
    return _by_token(chunks, out) + skips[..., None] * v


def _convolved(chunks: Chunks, padded: torch.Tensor, taps: torch.Tensor) -> torch.Tensor:
    """`padded` ends with a row of zeros, which stands for what precedes a sequence."""
    pairs = zip(chunks.windows, taps[:, 0].float().T, strict=True)
    return reduce(torch.add, (padded[seen] * tap for seen, tap in pairs))


def _by_token(chunks: Chunks, x: torch.Tensor) -> torch.Tensor:
    """From `[chunk, head, place, :]` to `[token, head, :]`."""
    return x.transpose(1, 2).flatten(0, 1).index_select(0, chunks.places)
