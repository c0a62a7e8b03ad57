"""Paged causal attention, driven by the work lists of `attention_plan`.

Prefill, extend and decode share one inner loop. A tile's rows are (token, query head) pairs of
one KV head, so keys are read once for all the heads, and all the samples, that share them.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from sidecar.kernels.attention_plan import ITEM_FIELDS, Tiling
from sidecar.kernels.blocks import next_power_of_2
from sidecar.kernels.cache import LayerCache
from sidecar.kernels.eight_bits import widen, widened_step
from sidecar.kernels.overlap import (
    adopt_inputs,
    await_inputs,
    let_next_start,
    overlapping,
    prefetch,
)

_ITEM_FIELDS = tl.constexpr(ITEM_FIELDS)
# Stands for minus infinity in a running maximum, where the real one would give NaN.
_LOWEST = tl.constexpr(-1e30)
_CARRIED_SUMS = tl.constexpr(16)  # room for a lane's maximum and mass that keeps the rest aligned
_PARTS_AT_ONCE = 8
LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _cells(
    pages, map_ptr, keys, kv_head, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr
):
    """A column of where each key starts."""
    if map_ptr is not None:
        pages = tl.load(map_ptr + pages)
    return (((pages.to(tl.int64) * KV_HEADS + kv_head) * PAGE + keys % PAGE) * DIM)[:, None]


@triton.jit
def _sum_in_any_order(weights):
    """Each row's sum of up to 128 weights from 0 to 1. In fixed point, it is any tile's."""
    steps = (weights + 1.0).to(tl.int32, bitcast=True) - 0x3F800000  # the bits of 1.0
    return tl.sum(steps, 1).to(tl.float32) * 2.0**-23


@triton.jit
def _attend_tile(
    item_ptr, kv_head, q_ptr, k_ptr, v_ptr, scales_ptr, table_ptr, positions_ptr, out_ptr, lse_ptr,
    parts_ptr, last_keys_ptr, carry_ptr, map_ptr, sinks_ptr,
    SCALE: tl.constexpr, SOFTCAP: tl.constexpr, WINDOW: tl.constexpr, FORMAT: tl.constexpr,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, EXTRA: tl.constexpr,
    BLOCK_E: tl.constexpr, PLACE: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    """A cell of an 8-bit cache is a pair of dimensions, so even and odd ones are kept apart.

    With `EXTRA`, all heads share latents. Each is a value, and with so many more numbers a key.
    """
    IS_PAIRED: tl.constexpr = FORMAT != ""
    CELLS: tl.constexpr = DIM // 2 if IS_PAIRED else DIM
    BLOCK_C: tl.constexpr = BLOCK_D // 2 if IS_PAIRED else BLOCK_D
    STORED_HEADS: tl.constexpr = 1 if EXTRA else KV_HEADS
    CAP: tl.constexpr = SOFTCAP * LOG2_E
    first, count = tl.load(item_ptr), tl.load(item_ptr + 1)
    start, end = tl.load(item_ptr + 2), tl.load(item_ptr + 3)
    pages_ptr = table_ptr + tl.load(item_ptr + 4)

    lanes = tl.arange(0, BLOCK_M)
    live = lanes < count * GROUP
    tokens, heads = first + lanes // GROUP, kv_head * GROUP + lanes % GROUP
    dims, within = tl.arange(0, BLOCK_D)[None, :], tl.arange(0, BLOCK_C)[None, :]
    rows = tokens.to(tl.int64) * KV_HEADS * GROUP + heads
    q_ptr += rows[:, None] * (DIM + EXTRA)
    stored_head, extras = 0 if EXTRA else kv_head, DIM + tl.arange(0, BLOCK_E)[None, :]
    positions = tl.load(positions_ptr + tokens, live, end)
    last_keys = positions
    if last_keys_ptr is not None:
        last_keys = tl.load(last_keys_ptr + tokens, live, end)
    if parts_ptr is not None:
        parts = tl.load(parts_ptr + tokens, live, 0) + tl.load(item_ptr + 5)
        rows = parts.to(tl.int64) * KV_HEADS * GROUP + heads
    if WINDOW:
        oldest = tl.min(tl.where(live, positions, 2**30)) - WINDOW + 1
        if parts_ptr is None:  # blocks then start at the same keys whatever else the tile holds
            start = tl.maximum(start, oldest // BLOCK_N * BLOCK_N)
        else:
            start = tl.maximum(start, oldest)
    if OVERLAPS and (parts_ptr is not None or (carry_ptr is not None and BLOCK_M == 16)):
        early = tl.minimum(start + tl.arange(0, BLOCK_N), end - 1)
        early_pages = tl.load(pages_ptr + early // PAGE)
        firsts = _cells(early_pages, map_ptr, early, stored_head, STORED_HEADS, CELLS + EXTRA, PAGE)
        lines = firsts + tl.arange(0, (BLOCK_C + 63) // 64)[None, :] * 64 % CELLS
        prefetch(k_ptr + lines)
        prefetch(v_ptr + lines)
    # With drafts, the host knows only an upper bound of the end.
    end = tl.minimum(end, tl.max(tl.where(live, last_keys, 0)) + 1)
    scale = SCALE * LOG2_E
    if IS_PAIRED:
        WIDENED: tl.constexpr = widened_step(FORMAT)
        scale, v_scale = tl.load(scales_ptr) * (scale * WIDENED), tl.load(scales_ptr + 1) * WIDENED
    if PLACE == "second":
        adopt_inputs(OVERLAPS)
    else:
        await_inputs(OVERLAPS)
    q = tl.load(q_ptr + dims, live[:, None] & (dims < DIM), 0.0)
    if EXTRA:
        extra_q = tl.load(q_ptr + extras, live[:, None] & (extras < DIM + EXTRA), 0.0)
    if IS_PAIRED:
        q, odd_q = tl.split(tl.reshape(q.to(tl.float16), [BLOCK_M, BLOCK_C, 2]))

    top = tl.full([BLOCK_M], _LOWEST, tl.float32)
    mass = tl.zeros([BLOCK_M], tl.float32)
    total = tl.zeros([BLOCK_M, BLOCK_C], tl.float32)
    odd_total = tl.zeros([BLOCK_M, BLOCK_C], tl.float32)
    if carry_ptr is not None:
        sums_ptr = carry_ptr + rows * (BLOCK_D + _CARRIED_SUMS)
        totals_ptr = sums_ptr[:, None] + _CARRIED_SUMS + within
        goes_on = lanes < tl.where(tl.load(item_ptr + 2) > 0, count * GROUP, 0)
        top, mass = tl.load(sums_ptr, goes_on, _LOWEST), tl.load(sums_ptr + 1, goes_on, 0.0)
        total = tl.load(totals_ptr, goes_on[:, None], 0.0)
        if IS_PAIRED:
            odd_total = tl.load(totals_ptr + BLOCK_C, goes_on[:, None], 0.0)
    for block_start in range(start, end, BLOCK_N):
        keys = block_start + tl.arange(0, BLOCK_N)
        written = keys < end  # slots past the end may hold NaN, so they are never loaded
        if WINDOW and map_ptr is not None:  # and so may freed ones
            written &= keys >= oldest
        pages = tl.load(pages_ptr + keys // PAGE, written, 0)
        starts = _cells(pages, map_ptr, keys, stored_head, STORED_HEADS, CELLS + EXTRA, PAGE)
        cells, wanted = starts + within, written[:, None] & (within < CELLS)
        k = tl.load(k_ptr + cells, wanted, 0)
        v = k if EXTRA else tl.load(v_ptr + cells, wanted, 0)

        visible = keys[None, :] <= tl.minimum(last_keys, end - 1)[:, None]
        if WINDOW:
            visible &= keys[None, :] > positions[:, None] - WINDOW
        if IS_PAIRED:
            k, odd_k = widen(tl.trans(k), FORMAT)
            v, odd_v = widen(v, FORMAT)
            scores = tl.dot(q, k, tl.dot(odd_q, odd_k)) * scale
        elif EXTRA:
            extra_k = tl.load(k_ptr + starts + extras, written[:, None] & (extras < DIM + EXTRA), 0)
            scores = tl.dot(extra_q, tl.trans(extra_k), input_precision="ieee")
            scores = tl.dot(q, tl.trans(k), scores, input_precision="ieee") * scale
        else:
            scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        if SOFTCAP > 0:
            scores = CAP - 2 * CAP / (1 + tl.exp(scores * (2 / CAP)))  # CAP * tanh(scores / CAP)
        scores = tl.where(visible, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        if carry_ptr is not None and q.dtype != tl.float32:
            mass = tl.fma(mass, decay, _sum_in_any_order(weights))
        else:
            mass = mass * decay + tl.sum(weights, 1)
        total = tl.dot(weights.to(v.dtype), v, total * decay[:, None], input_precision="ieee")
        if IS_PAIRED:
            odd_total = tl.dot(weights.to(v.dtype), odd_v, odd_total * decay[:, None])
        top = new_top

    if carry_ptr is not None:
        hands_on = lanes < tl.load(item_ptr + 5) * count * GROUP
        tl.store(sums_ptr, top, hands_on)
        tl.store(sums_ptr + 1, mass, hands_on)
        tl.store(totals_ptr, total, hands_on[:, None])
        if IS_PAIRED:
            tl.store(totals_ptr + BLOCK_C, odd_total, hands_on[:, None])
    if IS_PAIRED:
        total = tl.interleave(total, odd_total) * v_scale
    if sinks_ptr is not None and parts_ptr is None:
        mass += tl.exp2(tl.load(sinks_ptr + heads).to(tl.float32) * LOG2_E - top)
    mass = tl.where(mass == 0, 1.0, mass)  # the window hid every key of this item
    tl.store(
        out_ptr + rows[:, None] * DIM + dims, total / mass[:, None], live[:, None] & (dims < DIM)
    )
    if lse_ptr is not None:
        tl.store(lse_ptr + rows, top + tl.log2(mass), live)


@triton.jit
def _attend(
    items_ptr, q_ptr, k_ptr, v_ptr, scales_ptr, table_ptr, positions_ptr, out_ptr, lse_ptr,
    parts_ptr, last_keys_ptr, carry_ptr, map_ptr, sinks_ptr,
    SCALE: tl.constexpr, SOFTCAP: tl.constexpr, WINDOW: tl.constexpr, FORMAT: tl.constexpr,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr,
    NARROW_M: tl.constexpr, WIDE_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
    EXTRA: tl.constexpr, BLOCK_E: tl.constexpr, PLACE: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    """`PLACE` is "first" or "second" of two launches that run side by side, or else empty."""
    if PLACE == "first":
        await_inputs(OVERLAPS)
    let_next_start(OVERLAPS)
    item_ptr = items_ptr + tl.program_id(0) // KV_HEADS * _ITEM_FIELDS
    kv_head = tl.program_id(0) % KV_HEADS
    lanes = tl.load(item_ptr + 1) * GROUP
    if NARROW_M < WIDE_M:  # noqa: SIM102 (decided at compile time)
        if lanes > NARROW_M:
            _attend_tile(
                item_ptr, kv_head, q_ptr, k_ptr, v_ptr, scales_ptr, table_ptr, positions_ptr,
                out_ptr, lse_ptr, parts_ptr, last_keys_ptr, carry_ptr, map_ptr,
                sinks_ptr, SCALE, SOFTCAP, WINDOW, FORMAT, KV_HEADS, GROUP, DIM, PAGE, WIDE_M,
                BLOCK_N, BLOCK_D, EXTRA, BLOCK_E, PLACE, OVERLAPS,
            )  # fmt: skip
    if (lanes > 0) & (lanes <= NARROW_M):
        _attend_tile(
            item_ptr, kv_head, q_ptr, k_ptr, v_ptr, scales_ptr, table_ptr, positions_ptr, out_ptr,
            lse_ptr, parts_ptr, last_keys_ptr, carry_ptr, map_ptr, sinks_ptr, SCALE,
            SOFTCAP, WINDOW, FORMAT, KV_HEADS, GROUP, DIM, PAGE, NARROW_M, BLOCK_N, BLOCK_D, EXTRA,
            BLOCK_E, PLACE, OVERLAPS,
        )  # fmt: skip
    if tl.program_id(0) == 0:  # one program must wait, even if all are padding
        await_inputs(OVERLAPS)


@triton.jit
def _merge_parts(
    partial_ptr, lse_ptr, parts_ptr, sinks_ptr, out_ptr,
    HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_D: tl.constexpr,
    FILLS_PADDING: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    let_next_start(OVERLAPS)
    token, head = tl.program_id(0), tl.program_id(1)
    start, end = tl.load(parts_ptr + token), tl.load(parts_ptr + token + 1)
    await_inputs(OVERLAPS)
    dims = tl.arange(0, BLOCK_D)
    top = tl.full([], _LOWEST, tl.float32)
    mass = tl.zeros([], tl.float32)
    total = tl.zeros([BLOCK_D], tl.float32)
    for block_start in range(start, end, BLOCK_P):
        parts = block_start + tl.arange(0, BLOCK_P)
        rows = parts.to(tl.int64) * HEADS + head
        lse = tl.load(lse_ptr + rows, parts < end, -float("inf"))
        wanted = (parts < end)[:, None] & (dims < DIM)[None, :]
        partial = tl.load(partial_ptr + rows[:, None] * DIM + dims[None, :], wanted, 0.0)
        new_top = tl.maximum(top, tl.max(lse))
        weights, decay = tl.exp2(lse - new_top), tl.exp2(top - new_top)
        mass = mass * decay + tl.sum(weights)
        total = total * decay + tl.sum(partial * weights[:, None], 0)
        top = new_top
    if sinks_ptr is not None:
        mass += tl.exp2(tl.load(sinks_ptr + head).to(tl.float32) * LOG2_E - top)
    mass = tl.where(mass == 0, 1.0, mass)  # a padding row has no parts
    if (start < end) | FILLS_PADDING:
        tl.store(out_ptr + (token * HEADS + head) * DIM + dims, total / mass, dims < DIM)


class Work(NamedTuple):
    """One step's plan, as `attention_plan` made it, on the device."""

    tiling: Tiling
    page_table: torch.Tensor
    positions: torch.Tensor
    items: torch.Tensor
    part_starts: torch.Tensor | None = None
    last_keys: torch.Tensor | None = None  # that each token sees, if not its own


def _launch(
    q: torch.Tensor,
    cache: LayerCache,
    work: Work,
    out: torch.Tensor,
    lse: torch.Tensor | None = None,
    carry: torch.Tensor | None = None,
    place: str = "",
) -> None:
    tiling, page_table, positions, items, part_starts, last_keys = work
    (page_size, width), dim = cache.kv.shape[3:], cache.value_dim
    kv_heads, extra = q.shape[1] // tiling.group, width - dim
    kv = cache.kv.view(torch.int16) if cache.format else cache.kv
    _attend[(len(items) * kv_heads,)](
        items, q, kv[0], kv[-1], cache.scales, page_table, positions, out, lse, part_starts,
        last_keys, carry, cache.page_map, cache.sinks, cache.scaling,
        cache.softcap or 0.0, cache.window or 0, cache.format, kv_heads, tiling.group, dim,
        page_size, tiling.narrow_lanes, tiling.wide_lanes, tiling.keys, block_dim(cache), extra,
        next_power_of_2(max(extra, 16)), place, num_warps=tiling.warps, num_stages=tiling.stages,
        **overlapping(q),
    )  # fmt: skip


def block_dim(cache: LayerCache) -> int:
    return max(next_power_of_2(cache.value_dim), 32 if cache.format else 16)


def _output(q: torch.Tensor, cache: LayerCache) -> torch.Tensor:
    return q.new_empty(*q.shape[:2], cache.value_dim)


def prefill_attention(q: torch.Tensor, cache: LayerCache, work: Work) -> torch.Tensor:
    """Attention of new tokens to their cached prefix and to each other, by `plan_prefill`."""
    _launch(q, cache, work, out := _output(q, cache))
    return out


def invariant_attention(
    q: torch.Tensor,
    cache: LayerCache,
    work: Work,
    shared: Work | None = None,
    lse: torch.Tensor | None = None,
    prefill: Work | None = None,
) -> torch.Tensor:
    """A query's result depends on its own keys alone, which it meets in order and in fixed blocks.

    The `shared` work runs first, and hands its running sums on unrounded. `lse` gets each
    query's log-sum-exp, in base 2. A `prefill` of later tokens runs beside `work`.
    """
    # Prefill gets a carry too, so that both compile to the same arithmetic.
    sums = len(work.items) if shared else 1, q.shape[1], block_dim(cache) + _CARRIED_SUMS.value
    out, carry = _output(q, cache), q.new_empty(sums, dtype=torch.float32)
    if shared:
        _launch(q, cache, shared, out, carry=carry)
    if prefill:
        _launch(q, cache, prefill, out, lse, carry, "first")
    _launch(q, cache, work, out, lse, carry, "second" if prefill else "")
    return out


def decode_attention(
    q: torch.Tensor, cache: LayerCache, work: Work, prefill: Work | None = None
) -> torch.Tensor:
    """Attention of one token a row, by `plan_decode`: in parts, merged by log-sum-exp.

    A `prefill` of later tokens runs beside it: that waits for arithmetic, and this for memory.
    """
    assert work.part_starts is not None
    rows, heads, dim = len(work.part_starts) - 1, q.shape[1], cache.value_dim
    out, max_parts = _output(q, cache), work.tiling.max_parts(rows)
    partial = q.new_empty(max_parts, heads, dim, dtype=torch.float32)
    lse = q.new_empty(max_parts, heads, dtype=torch.float32)
    if prefill:
        _launch(q, cache, prefill, out, place="first")
    _launch(q, cache, work, partial, lse, place="second" if prefill else "")
    _merge_parts[rows, heads](
        partial, lse, work.part_starts, cache.sinks, out, heads, dim, _PARTS_AT_ONCE,
        next_power_of_2(dim), not prefill, num_warps=1, **overlapping(q),
    )  # fmt: skip
    return out
