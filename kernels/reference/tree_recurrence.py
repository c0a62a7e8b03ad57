"""The gated delta rule over a tree of tokens, in torch, with gradients."""

from functools import reduce
from typing import NamedTuple

import torch
from torch.nn import functional

from sidecar.kernels.cache import DeltaWeights, StateCache
from sidecar.kernels.reference.recurrence import between, delta_inputs


class Chunks(NamedTuple):
    """`plan_chunks`, on the device. A token of -1 stands for none."""

    sizes: list[int]  # how many chunks each depth has
    windows: torch.Tensor  # [tap, token]: what each token's convolution sees
    tokens: torch.Tensor  # [chunk, place]
    before: torch.Tensor  # for each chunk, the one before it, among those of that depth
    places: torch.Tensor  # where each token is in `tokens`


def delta_rule(
    chunks: Chunks, x: torch.Tensor, weights: DeltaWeights, cache: StateCache, _: None
) -> torch.Tensor:
    """Only the states go from depth to depth. All else is computed for all chunks at once."""
    shape, channels = cache.states.shape[1:], len(weights.convolution)
    padded = functional.pad(x.float(), (0, 0, 0, 1))
    mixed, gates = padded.split([channels, x.shape[1] - channels], dim=1)
    taps = zip(chunks.windows, weights.convolution[:, 0].float().T, strict=True)
    mixed = reduce(torch.add, (mixed[seen] * tap for seen, tap in taps))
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
    return out.transpose(1, 2).flatten(0, 1).index_select(0, chunks.places).to(x.dtype)
