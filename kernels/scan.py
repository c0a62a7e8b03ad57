"""Mamba-2's selective scan, for prefill, decode and drafts alike.

A program starts from the state at a page's end, replays the tokens since from
the ring, and writes the state once a page.
"""

import torch
import triton
import triton.language as tl

from sidecar.config import PAGE_SIZE
from sidecar.kernels.blocks import cdiv, next_power_of_2
from sidecar.kernels.cache import ScanWeights, StateCache
from sidecar.kernels.rings import (
    find_row,
    load_columns,
    locate,
    only_if,
    read_row,
    remember,
    softplus,
)

_PAGE = tl.constexpr(PAGE_SIZE)
_STATE_CELLS = 8192  # of one program, whose registers hold its part of the state


@triton.jit
def _scan(
    x_ptr, log_rates_ptr, step_bias_ptr, skips_ptr, least_step, most_step, states_ptr, rings_ptr,
    rows_ptr, out_ptr,
    GROUPS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    RING: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    KEYS: tl.constexpr = GROUPS * KEY_DIM
    WIDTH: tl.constexpr = HEADS * VALUE_DIM + 2 * KEYS + HEADS
    head = tl.program_id(1)
    row_ptr, count = find_row(rows_ptr, tl.program_id(2))
    if count == 0:
        return
    slot, first_page, start, first_token = read_row(row_ptr)
    end, last_page = start + count, (start + count - 1) // _PAGE
    new_ptr, ring_ptr = x_ptr + first_token * WIDTH, rings_ptr + slot * (RING * WIDTH)
    keys, values = tl.arange(0, BLOCK_K), tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)
    is_key, is_value = keys < KEY_DIM, values < VALUE_DIM
    k_columns = HEADS * VALUE_DIM + head // (HEADS // GROUPS) * KEY_DIM + keys
    states_ptr += ((slot * HEADS + head) * KEY_DIM + keys[:, None]) * VALUE_DIM + values[None, :]
    in_state = is_key[:, None] & is_value[None, :]
    state = tl.load(states_ptr, only_if(first_page > 0, in_state), 0.0)
    rate = tl.exp(tl.load(log_rates_ptr + head).to(tl.float32))
    step_bias, skip = tl.load(step_bias_ptr + head), tl.load(skips_ptr + head)
    places = tl.arange(0, _PAGE)
    for page in range(first_page, last_page + 1):
        positions = page * _PAGE + places
        rows, live = locate(new_ptr, ring_ptr, positions, start, end, WIDTH, RING)
        v = load_columns(rows, live, head * VALUE_DIM + values, is_value).to(tl.float32)
        k = load_columns(rows, live, k_columns, is_key).to(tl.float32)
        q = load_columns(rows, live, k_columns + KEYS, is_key).to(tl.float32)
        steps = softplus(tl.load(rows + WIDTH - HEADS + head, live, 0.0).to(tl.float32) + step_bias)
        steps = tl.where(live, tl.minimum(tl.maximum(steps, least_step), most_step), 0.0)
        decays, updates = tl.cumsum(-rate * steps, 0), steps[:, None] * v  # logarithms

        scores = tl.exp(tl.minimum(decays[:, None] - decays[None, :], 0.0))
        scores *= tl.dot(q, tl.trans(k), input_precision=PRECISION)
        scores = tl.where(places[:, None] >= places[None, :], scores, 0.0)
        out = skip * v + tl.exp(decays)[:, None] * tl.dot(q, state, input_precision=PRECISION)
        out = tl.dot(scores, updates, out, input_precision=PRECISION)
        cells = ((first_token + positions - start) * HEADS + head)[:, None] * VALUE_DIM + values
        tl.store(out_ptr + cells, out, (live & (positions >= start))[:, None] & is_value[None, :])
        if page < last_page:
            last = tl.min(decays)
            faded = tl.trans(k * tl.exp(last - decays)[:, None])
            state = tl.exp(last) * state + tl.dot(faded, updates, input_precision=PRECISION)
    if last_page > first_page:
        tl.store(states_ptr, state, in_state)


def scan(
    x: torch.Tensor,
    weights: ScanWeights,
    cache: StateCache,
    rows: torch.Tensor,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """`[token, head, value]` in fp32, from rows that hold Mamba's x, B, C and each head's step.

    It advances the states to each row's last page, and adds `x` to the rings.
    """
    _, heads, key_dim, value_dim = cache.states.shape
    groups = (x.shape[1] - heads * value_dim - heads) // (2 * key_dim)
    block_k = max(next_power_of_2(key_dim), 16)
    block_v = max(min(next_power_of_2(value_dim), _STATE_CELLS // block_k), 16)
    if out is None:
        out = cache.states.new_empty(len(x), heads, value_dim)
    _scan[cdiv(value_dim, block_v), heads, len(rows)](
        x, *weights, *cache, rows, out, groups, heads, key_dim, value_dim, cache.rings.shape[1],
        block_k, block_v, "ieee" if x.itemsize == 4 else "tf32", num_warps=8, num_stages=1,
    )  # fmt: skip
    remember(x, cache.rings, rows)
    return out
