"""Everything between the QKV product and attention: head norms, rope and the KV write."""

import torch
import triton
import triton.language as tl

from sidecar.kernels.overlap import await_inputs, let_next_start, overlapping


@triton.jit
def _load_halves(source, inside, part_size, PARTS: tl.constexpr, HALF: tl.constexpr):
    low = tl.load(source, inside, 0.0).to(tl.float32)
    high = tl.load(source + HALF, inside, 0.0).to(tl.float32)
    for part in tl.static_range(1, PARTS):
        low += tl.load(source + part * part_size, inside, 0.0)
        high += tl.load(source + part * part_size + HALF, inside, 0.0)
    return low, high


@triton.jit
def _rotate_heads(halves, target, inside, cos, sin, norm, eps, HALF: tl.constexpr):
    low, high = halves
    if norm is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + eps)[:, None]
        low *= scale * norm[0]
        high *= scale * norm[1]
    tl.store(target, low * cos - high * sin, inside)
    tl.store(target + HALF, high * cos + low * sin, inside)


@triton.jit
def _rope_and_store(
    qkv_ptr, q_ptr, k_ptr, v_ptr, positions_ptr, slots_ptr, rope_ptr, q_norm_ptr, k_norm_ptr, eps,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr,
    PARTS: tl.constexpr, BLOCK_GROUP: tl.constexpr, BLOCK_HALF: tl.constexpr,
    OVERLAPS: tl.constexpr,
):  # fmt: skip
    let_next_start(OVERLAPS)
    HALF: tl.constexpr = DIM // 2
    token, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    dims = tl.arange(0, BLOCK_HALF)[None, :]
    inside = dims < HALF
    slot = tl.load(slots_ptr + token).to(tl.int64)
    angles_ptr = rope_ptr + tl.load(positions_ptr + token) * DIM + dims
    cos = tl.load(angles_ptr, inside, 0.0).to(tl.float32)
    sin = tl.load(angles_ptr + HALF, inside, 0.0).to(tl.float32)
    q_norm, k_norm = None, None
    if q_norm_ptr is not None:
        q_norm = _load_halves(q_norm_ptr + dims, inside, 0, 1, HALF)
        k_norm = _load_halves(k_norm_ptr + dims, inside, 0, 1, HALF)
    await_inputs(OVERLAPS)

    row_ptr = qkv_ptr + token * (GROUP + 2) * KV_HEADS * DIM
    key_ptr = row_ptr + (GROUP * KV_HEADS + kv_head) * DIM + dims
    members = tl.arange(0, BLOCK_GROUP)[:, None]
    queries = (kv_head * GROUP + members) * DIM + dims
    part_size = tl.num_programs(0) * (GROUP + 2) * KV_HEADS * DIM
    query = _load_halves(row_ptr + queries, inside & (members < GROUP), part_size, PARTS, HALF)
    key = _load_halves(key_ptr, inside, part_size, PARTS, HALF)
    value_low, value_high = _load_halves(key_ptr + KV_HEADS * DIM, inside, part_size, PARTS, HALF)

    _rotate_heads(
        query, q_ptr + token * GROUP * KV_HEADS * DIM + queries,
        inside & (members < GROUP), cos, sin, q_norm, eps, HALF,
    )  # fmt: skip
    cells = ((slot // PAGE * KV_HEADS + kv_head) * PAGE + slot % PAGE) * DIM + dims
    _rotate_heads(key, k_ptr + cells, inside, cos, sin, k_norm, eps, HALF)
    tl.store(v_ptr + cells, value_low, inside)
    tl.store(v_ptr + cells + HALF, value_high, inside)


def rope_and_store(
    qkv: torch.Tensor,
    kv: torch.Tensor,
    positions: torch.Tensor,
    slots: torch.Tensor,
    rope: torch.Tensor,
    q_norm: torch.Tensor | None,
    k_norm: torch.Tensor | None,
    eps: float,
) -> torch.Tensor:
    """Write each token's key and value to its slot, and return queries `[token, head, dim]`.

    `qkv` is in parts, as `project` gives it. `kv` is one layer's cache,
    `[2, page, kv_head, token, dim]`. A row of `rope` holds the cosines and then the sines of one
    position.
    """
    _, _, kv_heads, page_size, dim = kv.shape
    parts, tokens, width = qkv.shape
    heads = width // dim - 2 * kv_heads
    group = heads // kv_heads
    q = kv.new_empty(tokens, heads, dim)
    _rope_and_store[tokens, kv_heads](
        qkv, q, kv[0], kv[1], positions, slots, rope, q_norm, k_norm, eps,
        kv_heads, group, dim, page_size, parts,
        triton.next_power_of_2(group), triton.next_power_of_2(dim // 2), num_warps=1,
        **overlapping(kv),
    )  # fmt: skip
    return q
