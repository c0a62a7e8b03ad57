"""Attention over a tree of tokens in depth-first order, with gradients.

A key is seen by the queries from itself up to the end of its subtree. One kernel sums the gradient
of a block of queries, and one that of a block of keys, each over its list of the other's blocks.
So nothing is added atomically, and the gradients are the same in every run.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from sidecar.kernels.attention import LOG2_E, Work, block_dim, invariant_attention_with_lse
from sidecar.kernels.attention_plan import plan_tree_blocks
from sidecar.kernels.cache import LayerCache
from sidecar.kernels.chip import Chip


class BackwardTiling(NamedTuple):
    """A program owns a block of queries or of keys, and visits blocks of the other kind."""

    owned: int
    visited: int
    warps: int
    stages: int


class TreeWork(NamedTuple):
    """The backward pass's plan for the layers of one window, on the device."""

    tiling: BackwardTiling
    ends: torch.Tensor
    key_starts: torch.Tensor  # where each block of queries has its list in `key_blocks`
    key_blocks: torch.Tensor
    query_starts: torch.Tensor
    query_blocks: torch.Tensor


def backward_tiling(dim: int, itemsize: int, gpu: Chip) -> BackwardTiling:
    if dim <= 128 and itemsize == 2 and gpu.capability >= 80:
        return BackwardTiling(128, 64, 8, 3) if gpu.is_hopper else BackwardTiling(64, 32, 4, 2)
    is_small = dim * (itemsize if gpu.capability >= 80 else 4) <= 512 and gpu.shared_kib > 64
    return BackwardTiling(32, 32, 4, 1) if is_small else BackwardTiling(16, 16, 4, 1)


def plan_backward(
    positions: np.ndarray, ends: np.ndarray, window: int | None, tiling: BackwardTiling
) -> dict[str, np.ndarray]:
    """The arrays of `TreeWork`."""
    owners = np.arange(triton.cdiv(len(ends), tiling.owned) + 1)
    queries, keys = plan_tree_blocks(positions, ends, window, tiling.owned, tiling.visited)
    by_query = queries.argsort(kind="stable")
    seeing, seen = plan_tree_blocks(positions, ends, window, tiling.visited, tiling.owned)
    return {
        "ends": ends,
        "key_starts": queries[by_query].searchsorted(owners),
        "key_blocks": keys[by_query],
        "query_starts": seen.searchsorted(owners),
        "query_blocks": seeing,
    }


@triton.jit
def _cells(tokens, head, HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_D: tl.constexpr):
    return (tokens.to(tl.int64)[:, None] * HEADS + head) * DIM + tl.arange(0, BLOCK_D)[None, :]


@triton.jit
def _inside(tokens, num_tokens, DIM: tl.constexpr, BLOCK_D: tl.constexpr):
    return (tokens < num_tokens)[:, None] & (tl.arange(0, BLOCK_D) < DIM)[None, :]


@triton.jit
def _weights(products, lse, visible, SCALE: tl.constexpr, SOFTCAP: tl.constexpr):
    """The softmax, and that times the slope of a score against its product."""
    scores, slopes = products * (SCALE * LOG2_E), SCALE
    if SOFTCAP > 0:
        capped = 1 - 2 / (1 + tl.exp(products * (2 * SCALE / SOFTCAP)))
        scores, slopes = capped * (SOFTCAP * LOG2_E), SCALE * (1 - capped * capped)
    weights = tl.where(visible, tl.exp2(scores - lse), 0.0)
    return weights, weights * slopes


@triton.jit(do_not_specialize=["num_tokens"])
def _query_grads(
    q_ptr, k_ptr, v_ptr, grad_ptr, lse_ptr, deltas_ptr, positions_ptr, ends_ptr, starts_ptr,
    blocks_ptr, out_ptr, q_grad_ptr, num_tokens,
    SCALE: tl.constexpr, SOFTCAP: tl.constexpr, WINDOW: tl.constexpr, KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr, DIM: tl.constexpr, OWNED: tl.constexpr, VISITED: tl.constexpr,
    BLOCK_D: tl.constexpr,
):  # fmt: skip
    """It also writes each query's delta: the product of its output and that one's gradient."""
    HEADS: tl.constexpr = KV_HEADS * GROUP
    head, block = tl.program_id(0), tl.num_programs(1) - 1 - tl.program_id(1)  # long ones first
    queries = block * OWNED + tl.arange(0, OWNED)
    live, rows = queries < num_tokens, head * num_tokens + queries
    cells = _cells(queries, head, HEADS, DIM, BLOCK_D)
    inside = _inside(queries, num_tokens, DIM, BLOCK_D)
    q, grad = tl.load(q_ptr + cells, inside, 0.0), tl.load(grad_ptr + cells, inside, 0.0)
    deltas = tl.sum(tl.load(out_ptr + cells, inside, 0.0).to(tl.float32) * grad, 1)
    tl.store(deltas_ptr + rows, deltas, live)
    lse, positions = tl.load(lse_ptr + rows, live, 0.0), tl.load(positions_ptr + queries, live, 0)
    total = tl.zeros([OWNED, BLOCK_D], tl.float32)
    for visit in range(tl.load(starts_ptr + block), tl.load(starts_ptr + block + 1)):
        keys = tl.load(blocks_ptr + visit) * VISITED + tl.arange(0, VISITED)
        key_cells = _cells(keys, head // GROUP, KV_HEADS, DIM, BLOCK_D)
        exist = _inside(keys, num_tokens, DIM, BLOCK_D)
        k, v = tl.load(k_ptr + key_cells, exist, 0.0), tl.load(v_ptr + key_cells, exist, 0.0)
        ends = tl.load(ends_ptr + keys, keys < num_tokens, 0)
        visible = (keys[None, :] <= queries[:, None]) & (queries[:, None] < ends[None, :])
        if WINDOW:
            key_positions = tl.load(positions_ptr + keys, keys < num_tokens, 0)
            visible &= positions[:, None] - key_positions[None, :] < WINDOW
        products = tl.dot(q, tl.trans(k), input_precision="ieee")
        _, slopes = _weights(products, lse[:, None], visible, SCALE, SOFTCAP)
        pulls = tl.dot(grad, tl.trans(v), input_precision="ieee") - deltas[:, None]
        total = tl.dot((slopes * pulls).to(k.dtype), k, total, input_precision="ieee")
    tl.store(q_grad_ptr + cells, total, inside)


@triton.jit(do_not_specialize=["num_tokens"])
def _key_grads(
    q_ptr, k_ptr, v_ptr, grad_ptr, lse_ptr, deltas_ptr, positions_ptr, ends_ptr, starts_ptr,
    blocks_ptr, k_grad_ptr, v_grad_ptr, num_tokens,
    SCALE: tl.constexpr, SOFTCAP: tl.constexpr, WINDOW: tl.constexpr, KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr, DIM: tl.constexpr, OWNED: tl.constexpr, VISITED: tl.constexpr,
    BLOCK_D: tl.constexpr,
):  # fmt: skip
    kv_head, block = tl.program_id(0), tl.program_id(1)
    keys = block * OWNED + tl.arange(0, OWNED)
    cells = _cells(keys, kv_head, KV_HEADS, DIM, BLOCK_D)
    inside = _inside(keys, num_tokens, DIM, BLOCK_D)
    k, v = tl.load(k_ptr + cells, inside, 0.0), tl.load(v_ptr + cells, inside, 0.0)
    ends = tl.load(ends_ptr + keys, keys < num_tokens, 0)
    key_positions = tl.load(positions_ptr + keys, keys < num_tokens, 0)
    k_total = tl.zeros([OWNED, BLOCK_D], tl.float32)
    v_total = tl.zeros([OWNED, BLOCK_D], tl.float32)
    first, last = tl.load(starts_ptr + block), tl.load(starts_ptr + block + 1)
    for visit in range(first * GROUP, last * GROUP):
        queries = tl.load(blocks_ptr + visit // GROUP) * VISITED + tl.arange(0, VISITED)
        head, live = kv_head * GROUP + visit % GROUP, queries < num_tokens
        query_cells = _cells(queries, head, KV_HEADS * GROUP, DIM, BLOCK_D)
        exist = _inside(queries, num_tokens, DIM, BLOCK_D)
        q = tl.load(q_ptr + query_cells, exist, 0.0)
        grad = tl.load(grad_ptr + query_cells, exist, 0.0)
        lse = tl.load(lse_ptr + head * num_tokens + queries, live, 0.0)
        deltas = tl.load(deltas_ptr + head * num_tokens + queries, live, 0.0)
        visible = (keys[:, None] <= queries[None, :]) & (queries[None, :] < ends[:, None])
        if WINDOW:
            positions = tl.load(positions_ptr + queries, live, 0)
            visible &= positions[None, :] - key_positions[:, None] < WINDOW
        products = tl.dot(k, tl.trans(q), input_precision="ieee")
        weights, slopes = _weights(products, lse[None, :], visible, SCALE, SOFTCAP)
        v_total = tl.dot(weights.to(grad.dtype), grad, v_total, input_precision="ieee")
        pulls = tl.dot(v, tl.trans(grad), input_precision="ieee") - deltas[None, :]
        k_total = tl.dot((slopes * pulls).to(q.dtype), q, k_total, input_precision="ieee")
    tl.store(k_grad_ptr + cells, k_total, inside)
    tl.store(v_grad_ptr + cells, v_total, inside)


def tree_attention(
    q: torch.Tensor, cache: LayerCache, work: Work, tree: TreeWork | None
) -> torch.Tensor:
    """For a cache with pages of one token, and a slot for each token in order."""
    return _TreeAttention.apply(q, cache.kv, cache, work, tree)


class _TreeAttention(torch.autograd.Function):
    """`invariant_attention`, whose `kv` is that of its `cache`."""

    @staticmethod
    def forward(
        ctx: Any, q: torch.Tensor, kv: torch.Tensor, cache: LayerCache, work: Work, tree: TreeWork
    ) -> torch.Tensor:
        out, lse = invariant_attention_with_lse(q, cache, work)
        ctx.save_for_backward(q, kv, out, lse.T.contiguous())
        ctx.scoring = cache.scaling, cache.softcap or 0.0, cache.window or 0
        ctx.positions, ctx.tree, ctx.block_dim = work.positions, tree, block_dim(cache)
        return out

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        (q, kv, out, lse), tree = ctx.saved_tensors, ctx.tree
        (tokens, heads, dim), kv_heads = q.shape, kv.shape[2]
        q_grad, kv_grad = torch.empty_like(q), torch.empty_like(kv)
        owned, visited, warps, stages = tree.tiling
        inputs = q, *kv, grad.contiguous(), lse, torch.empty_like(lse), ctx.positions, tree.ends
        blocks, group = triton.cdiv(tokens, owned), heads // kv_heads
        sizes = tokens, *ctx.scoring, kv_heads, group, dim, owned, visited, ctx.block_dim
        options = {"num_warps": warps, "num_stages": stages}
        _query_grads[heads, blocks](
            *inputs, tree.key_starts, tree.key_blocks, out, q_grad, *sizes, **options
        )
        _key_grads[kv_heads, blocks](
            *inputs, tree.query_starts, tree.query_blocks, *kv_grad, *sizes, **options
        )
        return q_grad, kv_grad, None, None, None
