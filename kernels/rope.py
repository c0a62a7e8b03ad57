"""Everything between the QKV product and attention: head norms, rope and the KV write."""

import torch
import triton
import triton.language as tl


@triton.jit
def _rotate_heads(source, target, inside, cos, sin, norm_ptr, dims, eps, HALF: tl.constexpr):
    low = tl.load(source, inside, 0.0).to(tl.float32)
    high = tl.load(source + HALF, inside, 0.0).to(tl.float32)
    if norm_ptr is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + eps)[:, None]
        low *= scale * tl.load(norm_ptr + dims, dims < HALF, 0.0).to(tl.float32)
        high *= scale * tl.load(norm_ptr + HALF + dims, dims < HALF, 0.0).to(tl.float32)
    tl.store(target, low * cos - high * sin, inside)
    tl.store(target + HALF, high * cos + low * sin, inside)


@triton.jit
def _rope_and_store(
    qkv_ptr, q_ptr, k_ptr, v_ptr, positions_ptr, slots_ptr, rope_ptr, q_norm_ptr, k_norm_ptr, eps,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr,
    BLOCK_GROUP: tl.constexpr, BLOCK_HALF: tl.constexpr,
):  # fmt: skip
    HALF: tl.constexpr = DIM // 2
    token, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    dims = tl.arange(0, BLOCK_HALF)[None, :]
    inside = dims < HALF
    slot = tl.load(slots_ptr + token).to(tl.int64)
    angles_ptr = rope_ptr + tl.load(positions_ptr + token) * DIM + dims
    cos = tl.load(angles_ptr, inside, 0.0).to(tl.float32)
    sin = tl.load(angles_ptr + HALF, inside, 0.0).to(tl.float32)

    row_ptr = qkv_ptr + token * (GROUP + 2) * KV_HEADS * DIM
    key_ptr = row_ptr + (GROUP * KV_HEADS + kv_head) * DIM + dims
    value_low = tl.load(key_ptr + KV_HEADS * DIM, inside)
    value_high = tl.load(key_ptr + KV_HEADS * DIM + HALF, inside)

    members = tl.arange(0, BLOCK_GROUP)[:, None]
    queries = (kv_head * GROUP + members) * DIM + dims
    _rotate_heads(
        row_ptr + queries, q_ptr + token * GROUP * KV_HEADS * DIM + queries,
        inside & (members < GROUP), cos, sin, q_norm_ptr, dims, eps, HALF,
    )  # fmt: skip
    cells = ((slot // PAGE * KV_HEADS + kv_head) * PAGE + slot % PAGE) * DIM + dims
    _rotate_heads(key_ptr, k_ptr + cells, inside, cos, sin, k_norm_ptr, dims, eps, HALF)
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

    `kv` is one layer's cache, `[2, page, kv_head, token, dim]`. A row of `rope` holds the
    cosines and then the sines of one position.
    """
    _, _, kv_heads, page_size, dim = kv.shape
    heads = qkv.shape[1] // dim - 2 * kv_heads
    group = heads // kv_heads
    q = qkv.new_empty(len(qkv), heads, dim)
    _rope_and_store[len(qkv), kv_heads](
        qkv, q, kv[0], kv[1], positions, slots, rope, q_norm, k_norm, eps,
        kv_heads, group, dim, page_size,
        triton.next_power_of_2(group), triton.next_power_of_2(dim // 2), num_warps=1,
    )  # fmt: skip
    return q
