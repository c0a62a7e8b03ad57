"""Runs a recurrent layer that we have no kernel for, unchanged, over our state slots.

A slot holds what transformers' cache would hold at the end of a page, and the layer's inputs since.
Each step hands the layer that cache and those inputs, for many sequences at once.
"""

import inspect
import math
from typing import Any

import torch

from sidecar.config import PAGE_SIZE
from sidecar.kernels.cache import StateCache
from sidecar.kernels.reference.recurrence import remember
from sidecar.kv_cache.layout import Recurrent
from sidecar.models.agreement import agree
from sidecar.models.meta_model import not_pageable

# The attributes that give a state's shape: in Gated DeltaNet, Kimi's delta attention and Mamba.
_STATE_SHAPES = (
    ("num_v_heads", "head_k_dim", "head_v_dim"),
    ("num_heads", "head_dim", "head_dim"),
    ("intermediate_size", "ssm_state_size"),
)
_CACHE_ARGUMENTS = ("cache", "cache_params", "past_key_values")
# Pages in one call, and the least that a row counts as: transformers pads it to a chunk, and may
# build a matrix for each token.
_MOST_PAGES, _PAGES_OF_A_CHUNK = 128, 4


def is_replayable(layer: Any) -> bool:
    convolves = isinstance(getattr(layer, "conv1d", None), torch.nn.Conv1d)
    return convolves and hasattr(layer, "hidden_size") and bool(_state_shape(layer))


def replay_cache(layer: Any, rows: int) -> Recurrent:
    """The convolution's last inputs and the state lie end to end."""
    return Recurrent((sum(map(math.prod, _shapes(layer))),), rows, layer.hidden_size)


def replay(x: torch.Tensor, layer: Any, cache: StateCache, rows: torch.Tensor) -> torch.Tensor:
    """As the kernels of recurrences do, for `rows` from `plan_states`."""
    out, rows = torch.zeros_like(x), rows.to("cpu", torch.int64, copy=True)
    last_pages = (rows[:, 2] + rows[:, 3] - 1) // PAGE_SIZE
    # First each state moves on to the page that has its row's last token.
    while count := int((steps := (last_pages - rows[:, 1]).clamp(0, _MOST_PAGES)).max()):
        for some in rows[steps == count].split(_MOST_PAGES // max(count, _PAGES_OF_A_CHUNK)):
            cache.states[some[:, 0]] = _run_pages(x, layer, cache, some, count, out)
        rows[steps == count, 1] += count
    for some in rows.split(_MOST_PAGES // _PAGES_OF_A_CHUNK):
        _run_pages(x, layer, cache, some, 1, out)
    remember(x, cache.rings, rows)
    return out


def check_replay(layer: Any, config: Any, like: torch.Tensor) -> None:
    """Refuse a layer that starts afresh although its cache has a state."""
    x = torch.arange(2 * PAGE_SIZE * layer.hidden_size, device=like.device).square().sin()
    x = x.to(like.dtype).view(1, 2 * PAGE_SIZE, -1)
    blank = like.new_zeros(1, *replay_cache(layer, 0).shape, dtype=torch.float32)
    expected = _call(layer, x, blank)[0][0, PAGE_SIZE:]
    states = _call(layer, x[:, :PAGE_SIZE], blank)[1]
    actual = _call(layer, x[:, PAGE_SIZE:], states)[0][0]
    # Rounding could hide a lost state, but not whether NaN in it spreads.
    states[:, math.prod(_shapes(layer)[0]) :] = torch.nan
    reads_state = _call(layer, x[:, PAGE_SIZE:], states)[0].isnan().any()
    if not (reads_state and agree(actual, expected, like.dtype)):
        raise not_pageable(config, f"its {type(layer).__name__} does not go on from a cached state")


def _run_pages(
    x: torch.Tensor,
    layer: Any,
    cache: StateCache,
    rows: torch.Tensor,
    count: int,
    out: torch.Tensor,
) -> torch.Tensor:
    """Fill in `out` for `count` pages from each row's state on. Return the states after them."""
    slots, pages, starts, counts, firsts = rows.to(x.device).T[..., None]
    positions = pages * PAGE_SIZE + torch.arange(count * PAGE_SIZE, device=x.device)
    is_old, tokens = positions < starts, positions - starts + firsts
    is_new = ~is_old & (positions < starts + counts)
    inputs = torch.where(is_old[..., None], cache.rings[slots, positions % cache.rings.shape[1]], 0)
    inputs[is_new] = x[tokens[is_new]]
    outputs, states = _call(layer, inputs, torch.where(pages > 0, cache.states[slots[:, 0]], 0))
    out[tokens[is_new]] = outputs[is_new].to(out.dtype)
    return states


def _call(layer: Any, x: torch.Tensor, states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The layer's own forward pass, from `states`. Return its output and the states after it."""
    from transformers.cache_utils import Cache, LinearAttentionLayer

    shapes, held = _shapes(layer), LinearAttentionLayer()
    parts = states.split([*map(math.prod, shapes)], dim=1)
    inputs, state = (each.unflatten(1, shape) for each, shape in zip(parts, shapes, strict=True))
    held.update_conv_state(inputs.to(x.dtype))
    held.update_recurrent_state(state)
    forward = type(layer).forward
    argument = next(filter(inspect.signature(forward).parameters.__contains__, _CACHE_ARGUMENTS))
    cache = {argument: Cache(layers=[held] * (layer.layer_idx + 1))}
    # Mamba's scan always starts from zero. Only its step for one token reads the state.
    pieces = x.split(1, dim=1) if hasattr(layer, "dt_proj") and states.any() else [x]
    out = torch.cat([forward(layer, piece, **cache) for piece in pieces], dim=1)
    kept: Any = held.conv_states[0], held.recurrent_states[0]
    return out, torch.cat([each.flatten(1).float() for each in kept], dim=1)


def _shapes(layer: Any) -> list[tuple[int, ...]]:
    return [(layer.conv1d.in_channels, layer.conv1d.kernel_size[0]), _state_shape(layer)]


def _state_shape(layer: Any) -> tuple[int, ...]:
    shapes = (tuple(getattr(layer, name, 0) for name in names) for names in _STATE_SHAPES)
    return next(filter(all, shapes), ())
