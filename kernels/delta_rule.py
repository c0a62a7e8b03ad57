"""The gated delta rule with its convolution, for prefill, decode and drafts alike.

A state stands at a page's end. The ring has the key and the update of each token since, so a decode
step reads its state, and writes it only once a page. A token's arithmetic is the same in any step.

A ring's row holds the layer's input (q, k, v, and each head's strength and step), then the unit
keys, and then the updates.
"""

import torch
import triton
import triton.language as tl

from sidecar.config import PAGE_SIZE
from sidecar.kernels.blocks import cdiv, next_power_of_2
from sidecar.kernels.cache import DeltaWeights, StateCache
from sidecar.kernels.overlap import await_inputs, let_next_start, overlapping, prefetch
from sidecar.kernels.rings import find_row, locate, only_if, read_row, remember, softplus

_PAGE = tl.constexpr(PAGE_SIZE)
_MIXED_CELLS, _MIXED_TOKENS = 1024, 32  # that one program of the convolution takes
_MOST_VALUES = 64  # of one program of the rule
_LINE = tl.constexpr(32)  # cells of a state in one line of the L2 cache


@triton.jit(do_not_specialize=["pieces"])
def _mix_inputs(
    x_ptr, taps_ptr, rings_ptr, rows_ptr, new_ptr, q_ptr, pieces,
    STRIDE: tl.constexpr, KEYS: tl.constexpr, CHANNELS: tl.constexpr, INPUTS: tl.constexpr,
    WIDTH: tl.constexpr, KEY_DIM: tl.constexpr, RING: tl.constexpr, TAPS: tl.constexpr,
    BLOCK_H: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_T: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    """Write the queries, and the new tokens' rows, with their values in place of their updates."""
    DTYPE: tl.constexpr = new_ptr.dtype.element_ty
    let_next_start(OVERLAPS)
    dims = tl.arange(0, BLOCK_K)[None, :]
    columns = (tl.program_id(0) * BLOCK_H + tl.arange(0, BLOCK_H))[:, None] * KEY_DIM + dims
    inside = (dims < KEY_DIM) & (columns < INPUTS)
    mixes = inside & (columns < CHANNELS)
    await_inputs(OVERLAPS)
    row_ptr, count = find_row(rows_ptr, tl.program_id(1))
    slot, _, start, first_token = read_row(row_ptr)
    share = tl.cdiv(count, pieces)
    first = tl.program_id(2) * share
    if first >= count:
        return
    order = tl.arange(0, BLOCK_T)[None, None, :]
    cells = columns[:, :, None] * TAPS + order
    taps = tl.load(taps_ptr + cells, mixes[:, :, None] & (order < TAPS), 0.0).to(tl.float32)
    weights = ()
    for tap in tl.static_range(TAPS):
        weights += (tl.sum(tl.where(order == tap, taps, 0.0), 2),)  # type: ignore[assignment]
    for rank in range(first, tl.minimum(first + share, count)):
        token = first_token + rank
        x = tl.load(x_ptr + token * STRIDE + columns, inside, 0.0).to(DTYPE)
        total = x.to(tl.float32) * weights[TAPS - 1]
        for age in tl.static_range(1, TAPS):
            position = start + rank - age
            old_ptr = rings_ptr + (slot * RING + (position + RING) % RING) * WIDTH
            old = tl.load(old_ptr + columns, only_if((rank < age) & (position >= 0), mixes), 0.0)
            new = tl.load(
                x_ptr + (token - age) * STRIDE + columns, only_if(rank >= age, mixes), 0.0
            )
            seen = tl.where(rank < age, old, new.to(DTYPE))
            total = tl.fma(seen.to(tl.float32), weights[TAPS - 1 - age], total)
        total *= tl.sigmoid(total)
        total *= tl.where(columns < 2 * KEYS, tl.rsqrt(tl.sum(total * total, 1) + 1e-6)[:, None], 1)
        own_ptr = new_ptr + token * WIDTH + columns
        tl.store(own_ptr, x, inside)
        tl.store(q_ptr + token * KEYS + columns, total, inside & (columns < KEYS))
        tl.store(own_ptr + (INPUTS - KEYS), total, mixes & (columns >= KEYS))


@triton.jit
def _delta_rule(
    new_ptr, q_ptr, log_rates_ptr, step_bias_ptr, states_ptr, rings_ptr, rows_ptr, out_ptr,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    INPUTS: tl.constexpr, WIDTH: tl.constexpr, RING: tl.constexpr, BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr, DECODES: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    """A block of one head's values, through a row's tokens. Tiles have a column for each token.

    A prefill keeps its state in registers. Decode loads it where it is used, which leaves room
    for twice the programs.
    """
    DTYPE: tl.constexpr = new_ptr.dtype.element_ty
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    let_next_start(OVERLAPS)
    await_inputs(OVERLAPS)
    head = tl.program_id(1)
    row_ptr, count = find_row(rows_ptr, tl.program_id(2))
    slot, first_page, start, first_token = read_row(row_ptr)
    if count == 0:
        return
    end, last_page = start + count, (start + count - 1) // _PAGE
    new_ptr, ring_ptr = new_ptr + first_token * WIDTH, rings_ptr + slot * (RING * WIDTH)
    keys, places = tl.arange(0, BLOCK_K), tl.arange(0, _PAGE)
    values = tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)
    is_key, is_value = (keys < KEY_DIM)[:, None], (values < VALUE_DIM)[:, None]
    key_columns = (head // (HEADS // KEY_HEADS) * KEY_DIM + keys)[:, None]
    value_columns = (head * VALUE_DIM + values)[:, None]
    states_ptr += (slot * HEADS + head) * (KEY_DIM * VALUE_DIM)
    cells = values[:, None] * KEY_DIM + keys[None, :]
    in_state = is_value & (keys < KEY_DIM)[None, :]
    if not DECODES:
        state = tl.load(states_ptr + cells, only_if(first_page > 0, in_state), 0.0)
    elif OVERLAPS:
        lines = tl.arange(0, BLOCK_V * BLOCK_K // _LINE) * _LINE
        lines += tl.program_id(0) * BLOCK_V * KEY_DIM
        prefetch(states_ptr + tl.minimum(lines, KEY_DIM * VALUE_DIM - 1))
        olds = (first_page * _PAGE + tl.minimum(places, (start + _PAGE - 1) % _PAGE)) % RING * WIDTH
        prefetch(ring_ptr + olds + (INPUTS + KEYS) + head * VALUE_DIM + tl.program_id(0) * BLOCK_V)
    rate, step_bias = tl.exp(tl.load(log_rates_ptr + head)), tl.load(step_bias_ptr + head)
    for page in tl.range(first_page, last_page + 1, disable_licm=True):
        positions = page * _PAGE + places
        rows, live = locate(new_ptr, ring_ptr, positions, start, end, WIDTH, RING)
        tokens = (first_token + positions - start)[None, :]
        is_new = (live & (positions >= start))[None, :]
        b = tl.load(rows + (INPUTS - 2 * HEADS) + head, live, 0.0).to(tl.float32)
        a = tl.load(rows + (INPUTS - HEADS) + head, live, 0.0).to(tl.float32) + step_bias
        k = tl.load(rows[None, :] + INPUTS + key_columns, is_key & live[None, :], 0.0)
        q = tl.load(q_ptr + tokens * KEYS + key_columns, is_key & is_new, 0.0)
        update_cells = rows[None, :] + (INPUTS + KEYS) + value_columns
        updates = tl.load(update_cells, is_value & live[None, :], 0.0)

        strengths = tl.sigmoid(b)[None, :]
        decays = tl.cumsum(tl.where(live, -rate * softplus(a), 0.0), 0)  # logarithms
        between = tl.exp(tl.minimum(decays[None, :] - decays[:, None], 0.0))
        overlaps = strengths * between * tl.dot(tl.trans(k), k, input_precision="ieee")
        overlaps = tl.where(places[:, None] < places[None, :], -overlaps, 0.0).to(DTYPE)
        scores = between * tl.dot(tl.trans(k), q, input_precision="ieee")
        scores = tl.where(places[:, None] <= places[None, :], scores, 0.0).to(DTYPE)
        if DECODES:
            is_stored = only_if(page > 0, in_state)
            state = tl.load(states_ptr + cells, is_stored, 0.0)
        kept, read = tl.exp(decays)[None, :], state.to(DTYPE)
        errors = strengths * (updates - kept * tl.dot(read, k, input_precision="ieee"))
        out = kept * tl.dot(read, q, input_precision="ieee")
        for position in range(tl.maximum(start, page * _PAGE), tl.minimum(end, (page + 1) * _PAGE)):
            solved = tl.dot(updates, overlaps, errors, input_precision="ieee")
            updates = tl.where(positions[None, :] == position, solved.to(DTYPE), updates)
        out = tl.dot(updates, scores, out, input_precision="ieee") * KEY_DIM**-0.5
        tl.store(update_cells, updates, is_value & is_new)
        tl.store(out_ptr + tokens * (HEADS * VALUE_DIM) + value_columns, out, is_value & is_new)
        if page < last_page:
            last = tl.min(decays)
            faded = (updates * tl.exp(last - decays)[None, :]).to(DTYPE)
            if DECODES:  # the policy keeps this load from being merged with the one above
                state = tl.load(states_ptr + cells, is_stored, 0.0, eviction_policy="evict_first")
            state = tl.dot(faded, tl.trans(k), tl.exp(last) * state, input_precision="ieee")
            if DECODES:
                tl.store(states_ptr + cells, state, in_state)
                tl.debug_barrier()
    if not DECODES and last_page > first_page:
        tl.store(states_ptr + cells, state, in_state)


def delta_rule(
    x: torch.Tensor,
    weights: DeltaWeights,
    cache: StateCache,
    rows: torch.Tensor,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """`[token, head, value]`, from rows that hold q, k, v, and each head's strength and step.

    It advances the states to each row's last page, and brings the rings up to date.
    """
    (states, rings), (channels, _, taps) = cache, weights.convolution.shape
    (_, heads, key_dim, value_dim), (_, ring, width) = states.shape, rings.shape
    (tokens, inputs), keys = x.shape, (channels - heads * value_dim) // 2
    block_k, block_v = (max(next_power_of_2(each), 16) for each in (key_dim, value_dim))
    block_h, block_v = cdiv(_MIXED_CELLS, block_k), min(block_v, _MOST_VALUES)
    new, q = rings.new_empty(tokens, width), rings.new_empty(tokens, keys)
    decodes = tokens == len(rows)  # a guess, on which only speed depends
    pieces = 1 if decodes else min(cdiv(tokens, _MIXED_TOKENS), max(512 // len(rows), 8))
    _mix_inputs[cdiv(inputs, block_h * key_dim), len(rows), pieces](
        x, weights.convolution, rings, rows, new, q, pieces, x.stride(0), keys, channels, inputs,
        width, key_dim, ring, taps, block_h, block_k, next_power_of_2(taps), num_stages=1,
        **overlapping(x),
    )  # fmt: skip
    if out is None:
        out = rings.new_empty(tokens, heads, value_dim)
    _delta_rule[cdiv(value_dim, block_v), heads, len(rows)](
        new, q, *weights[1:], *cache, rows, out, keys // key_dim, heads, key_dim, value_dim, inputs,
        width, ring, block_k, block_v, decodes, num_stages=1,
        maxnreg=128 if decodes and rings.itemsize == 2 else None, **overlapping(x),
    )  # fmt: skip
    remember(new, rings, rows)
    return out
