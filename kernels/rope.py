"""Everything between the QKV product and attention: head norms, rope and the KV write."""

import torch
import triton
import triton.language as tl

from sidecar.kernels.activation import sum_parts
from sidecar.kernels.blocks import next_power_of_2
from sidecar.kernels.cache import LayerCache
from sidecar.kernels.eight_bits import narrow
from sidecar.kernels.overlap import await_inputs, let_next_start, overlapping


@triton.jit
def _load_halves(source, halves, inside, part_size, PARTS: tl.constexpr):
    return (
        sum_parts(source + halves[0], inside, part_size, PARTS),
        sum_parts(source + halves[1], inside, part_size, PARTS),
    )


@triton.jit
def _store_halves(target, halves, values, inside, scale, FORMAT: tl.constexpr):
    low, high = values
    if FORMAT != "":
        low, high = narrow(low / scale, FORMAT), narrow(high / scale, FORMAT)
    tl.store(target + halves[0], low, inside)
    tl.store(target + halves[1], high, inside)


@triton.jit
def _inverse_rms(values, eps, DIM: tl.constexpr):
    low, high = values
    return tl.rsqrt(tl.sum(low * low + high * high, 1) / DIM + eps)[:, None]


@triton.jit
def _rotate(values, cos, sin, norm, eps, OFFSET: tl.constexpr, DIM: tl.constexpr):
    low, high = values
    if norm is not None:
        scale = _inverse_rms(values, eps, DIM)
        low *= scale * (norm[0] + OFFSET)
        high *= scale * (norm[1] + OFFSET)
    return low * cos - high * sin, high * cos + low * sin


@triton.jit
def _rope_and_store(
    qkv_ptr, q_ptr, k_ptr, v_ptr, scales_ptr, positions_ptr, slots_ptr, rope_ptr, q_norm_ptr,
    k_norm_ptr, map_ptr, eps,
    OFFSET: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr,
    TURNED: tl.constexpr, PAGE: tl.constexpr, PARTS: tl.constexpr, FORMAT: tl.constexpr,
    NORMS_VALUES: tl.constexpr, BLOCK_GROUP: tl.constexpr, BLOCK_HALF: tl.constexpr,
    OVERLAPS: tl.constexpr,
):  # fmt: skip
    STORES: tl.constexpr = slots_ptr is not None
    HEADS: tl.constexpr = GROUP + 2 * STORES  # in a row, for each KV head
    let_next_start(OVERLAPS)
    token, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    dims = tl.arange(0, BLOCK_HALF)[None, :]
    inside, turns = dims < DIM // 2, dims < TURNED
    halves = dims, dims + DIM // 2
    if TURNED < DIM // 2:  # the dimensions that rope leaves alone pair up too, at no angle
        halves = dims + tl.where(turns, 0, TURNED), dims + tl.where(turns, TURNED, DIM // 2)
    if STORES:
        slot = tl.load(slots_ptr + token).to(tl.int64)
        if map_ptr is not None:
            slot = tl.load(map_ptr + slot // PAGE).to(tl.int64) * PAGE + slot % PAGE
    angles_ptr = rope_ptr + tl.load(positions_ptr + token) * 2 * TURNED + dims
    cos = tl.load(angles_ptr, turns, 1.0).to(tl.float32)
    sin = tl.load(angles_ptr + TURNED, turns, 0.0).to(tl.float32)
    q_norm, k_norm, k_scale, v_scale = None, None, 1.0, 1.0
    if q_norm_ptr is not None:
        q_norm = _load_halves(q_norm_ptr, halves, inside, 0, 1)
    if k_norm_ptr is not None:
        k_norm = _load_halves(k_norm_ptr, halves, inside, 0, 1)
    if scales_ptr is not None:
        k_scale, v_scale = tl.load(scales_ptr), tl.load(scales_ptr + 1)
    await_inputs(OVERLAPS)

    row_ptr = qkv_ptr + token * HEADS * KV_HEADS * DIM
    key_ptr = row_ptr + (GROUP * KV_HEADS + kv_head) * DIM
    members = tl.arange(0, BLOCK_GROUP)[:, None]
    queries, in_group = (kv_head * GROUP + members) * DIM, inside & (members < GROUP)
    part_size = tl.num_programs(0) * HEADS * KV_HEADS * DIM
    query = _load_halves(row_ptr + queries, halves, in_group, part_size, PARTS)
    if STORES:  # all loads come before any arithmetic, so that they wait together
        key = _load_halves(key_ptr, halves, inside, part_size, PARTS)
        value = _load_halves(key_ptr + KV_HEADS * DIM, halves, inside, part_size, PARTS)

    query = _rotate(query, cos, sin, q_norm, eps, OFFSET, DIM)
    if STORES:
        key = _rotate(key, cos, sin, k_norm, eps, OFFSET, DIM)
        if NORMS_VALUES:
            scale = _inverse_rms(value, eps, DIM)
            value = value[0] * scale, value[1] * scale
        cell = ((slot // PAGE * KV_HEADS + kv_head) * PAGE + slot % PAGE) * DIM
    _store_halves(q_ptr + token * GROUP * KV_HEADS * DIM + queries, halves, query, in_group, 1, "")
    if STORES:
        _store_halves(k_ptr + cell, halves, key, inside, k_scale, FORMAT)
        _store_halves(v_ptr + cell, halves, value, inside, v_scale, FORMAT)


def rope_and_store(
    qkv: torch.Tensor,
    cache: LayerCache,
    positions: torch.Tensor,
    slots: torch.Tensor | None,
    rope: torch.Tensor,
    q_norm: torch.Tensor | None = None,
    k_norm: torch.Tensor | None = None,
    eps: float = 0.0,
    offset: float = 0.0,
    norms_values: bool = False,
) -> torch.Tensor:
    """Write each token's key and value to its slot, and return queries `[token, head, dim]`.

    `qkv` is in parts, as `project` gives it. A row of `rope` holds the cosines and then the sines
    of one position, in the queries' dtype. If it is shorter than a head, the rest does not turn.
    Without `slots`, `qkv` has only queries. With `norms_values`, values take a norm of no weight.
    """
    kv = cache.kv.view(torch.uint8) if cache.format else cache.kv
    _, _, kv_heads, page_size, dim = kv.shape
    parts, tokens, width = qkv.shape
    heads = width // dim - (0 if slots is None else 2 * kv_heads)
    group = heads // kv_heads
    q = rope.new_empty(tokens, heads, dim)
    _rope_and_store[tokens, kv_heads](
        qkv, q, kv[0], kv[1], cache.scales, positions, slots, rope, q_norm, k_norm, cache.page_map,
        eps, offset, kv_heads, group, dim, rope.shape[1] // 2, page_size, parts, cache.format,
        norms_values, next_power_of_2(group), next_power_of_2(dim // 2),
        num_warps=1 if dim <= 256 else 4, **overlapping(kv),
    )  # fmt: skip
    return q
