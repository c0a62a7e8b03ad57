"""The gated delta rule with its convolution, for prefill, decode and drafts alike.

A program takes a block of one head's values through a row's tokens, a page at a time. It starts
from the state at a page's end, and replays the tokens since from the ring. So a decode step reads
its state, and writes it only once a page. A token's arithmetic is the same in any kind of step.
"""

import torch
import triton
import triton.language as tl

from sidecar.config import PAGE_SIZE
from sidecar.kernels.blocks import cdiv, next_power_of_2
from sidecar.kernels.cache import DeltaWeights, StateCache
from sidecar.kernels.rings import convolved, find_row, locate, read_row, softplus
from sidecar.kernels.states import advanced, load_state

_PAGE = tl.constexpr(PAGE_SIZE)
_MOST_VALUES = 64  # of one program, whose registers hold its part of the state


@triton.jit
def _silu(x):
    return x * tl.sigmoid(x)


@triton.jit
def _unit(x):
    return x * tl.rsqrt(tl.sum(x * x, 1) + 1e-6)[:, None]


@triton.jit
def _inverse(lower):
    """Of the identity plus a strictly lower triangle, by forward substitution."""
    rows, columns = tl.arange(0, _PAGE)[:, None], tl.arange(0, _PAGE)[None, :]
    inverse, upper = (rows == columns).to(tl.float32), tl.trans(lower)
    for row in range(1, _PAGE):
        factors = tl.sum(tl.where(columns == row, upper, 0.0), 1)
        inverse -= tl.where(rows == row, tl.sum(factors[:, None] * inverse, 0)[None, :], 0.0)
    return inverse


@triton.jit
def _delta_rule(
    x_ptr, taps_ptr, log_rates_ptr, step_bias_ptr, states_ptr, rings_ptr, rows_ptr, out_ptr,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    TAPS: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    CHANNELS: tl.constexpr = 2 * KEYS + HEADS * VALUE_DIM
    WIDTH: tl.constexpr = CHANNELS + 2 * HEADS
    RING: tl.constexpr = _PAGE + TAPS - 1
    head = tl.program_id(1)
    row_ptr, count = find_row(rows_ptr, tl.program_id(2))
    if count == 0:
        return
    slot, first_page, start, first_token = read_row(row_ptr)
    end, last_page = start + count, (start + count - 1) // _PAGE
    new_ptr, ring_ptr = x_ptr + first_token * WIDTH, rings_ptr + slot * (RING * WIDTH)
    keys, values = tl.arange(0, BLOCK_K), tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)
    is_key, is_value = keys < KEY_DIM, values < VALUE_DIM
    q_columns = head // (HEADS // KEY_HEADS) * KEY_DIM + keys
    v_columns = 2 * KEYS + head * VALUE_DIM + values
    own = slot * HEADS + head
    state_cells, state = load_state(states_ptr, own, first_page, keys, values, KEY_DIM, VALUE_DIM)
    rate, step_bias = tl.exp(tl.load(log_rates_ptr + head)), tl.load(step_bias_ptr + head)
    places = tl.arange(0, _PAGE)
    for page in range(first_page, last_page + 1):
        positions = page * _PAGE + places
        source = new_ptr, ring_ptr, taps_ptr, positions, start, end
        q = _unit(_silu(convolved(*source, q_columns, is_key, WIDTH, RING, TAPS))) * KEY_DIM**-0.5
        k = _unit(_silu(convolved(*source, KEYS + q_columns, is_key, WIDTH, RING, TAPS)))
        v = _silu(convolved(*source, v_columns, is_value, WIDTH, RING, TAPS))
        rows, live = locate(new_ptr, ring_ptr, positions, start, end, WIDTH, RING)
        b = tl.load(rows + CHANNELS + head, live, 0.0).to(tl.float32)
        a = tl.load(rows + CHANNELS + HEADS + head, live, 0.0).to(tl.float32) + step_bias
        strengths = tl.where(live, tl.sigmoid(b), 0.0)[:, None]
        decays = tl.cumsum(tl.where(live, -rate * softplus(a), 0.0), 0)  # logarithms
        between = tl.exp(tl.minimum(decays[:, None] - decays[None, :], 0.0))
        kept = tl.exp(decays)[:, None]

        overlaps = strengths * between * tl.dot(k, tl.trans(k), input_precision=PRECISION)
        inverse = _inverse(tl.where(places[:, None] > places[None, :], overlaps, 0.0))
        errors = strengths * (v - kept * tl.dot(k, state, input_precision=PRECISION))
        updates = tl.dot(inverse, errors, input_precision=PRECISION)
        scores = between * tl.dot(q, tl.trans(k), input_precision=PRECISION)
        scores = tl.where(places[:, None] >= places[None, :], scores, 0.0)
        out = kept * tl.dot(q, state, input_precision=PRECISION)
        out = tl.dot(scores, updates, out, input_precision=PRECISION)
        cells = ((first_token + positions - start) * HEADS + head)[:, None] * VALUE_DIM + values
        tl.store(out_ptr + cells, out, (live & (positions >= start))[:, None] & is_value[None, :])
        if page < last_page:
            state = advanced(state, k, updates, decays, PRECISION)
    if last_page > first_page:
        tl.store(state_cells, state, is_key[:, None] & is_value[None, :])


def delta_rule(
    x: torch.Tensor,
    weights: DeltaWeights,
    cache: StateCache,
    rows: torch.Tensor,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """`[token, head, value]`, from rows that hold q, k, v, and each head's strength and step.

    It advances the states to each row's last page. The caller then adds `x` to the rings.
    """
    (_, heads, key_dim, value_dim), (channels, _, taps) = cache.states.shape, weights[0].shape
    key_heads = (channels - heads * value_dim) // (2 * key_dim)
    block_k, block_v = (max(next_power_of_2(each), 16) for each in (key_dim, value_dim))
    block_v = min(block_v, _MOST_VALUES)
    if out is None:
        out = x.new_zeros(len(x), heads, value_dim)  # a graph's padding is in no row
    _delta_rule[cdiv(value_dim, block_v), heads, len(rows)](
        x, *weights, *cache, rows, out, key_heads, heads, key_dim, value_dim, taps, block_k,
        block_v, "ieee" if x.itemsize == 4 else "tf32", num_warps=8, num_stages=1,
    )  # fmt: skip
    return out
