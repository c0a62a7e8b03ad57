"""Attention over a tree of tokens in depth-first order, with gradients.

A key is seen by the queries from itself up to the end of its subtree. One kernel sums the gradient
of a block of queries, and one that of a block of keys, each over its list of the other's blocks.
A prompt's keys have long lists, which are cut into pieces, and a third kernel sums those. So
nothing is added atomically, and the gradients are the same in every run.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from sidecar.kernels.attention import LOG2_E, Work, block_dim, invariant_attention
from sidecar.kernels.attention_plan import cut_lists, plan_tree_blocks
from sidecar.kernels.blocks import cdiv, next_power_of_2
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
    pieces: torch.Tensor  # each is a block of keys, and a start and an end in `query_blocks`
    piece_starts: torch.Tensor  # where each block of keys has its pieces
    query_blocks: torch.Tensor


def backward_tiling(dim: int, itemsize: int, gpu: Chip) -> BackwardTiling:
    if dim > 256:  # the sums take the registers of 8 warps
        size = 32 if itemsize == 2 and gpu.shared_kib >= 227 else 16
        return BackwardTiling(size, size, 8, 1)
    if dim <= 128 and itemsize == 2 and gpu.capability >= 80:
        return BackwardTiling(128, 64, 8, 3) if gpu.is_hopper else BackwardTiling(64, 32, 4, 2)
    is_small = dim * (itemsize if gpu.capability >= 80 else 4) <= 512 and gpu.shared_kib > 64
    return BackwardTiling(32, 32, 4, 1) if is_small else BackwardTiling(16, 16, 4, 1)


def plan_backward(
    positions: np.ndarray, ends: np.ndarray, window: int | None, tiling: BackwardTiling, count: int
) -> dict[str, np.ndarray]:
    """The arrays of `TreeWork`. `count` pieces would keep the GPU evenly busy."""
    owners = np.arange(cdiv(len(ends), tiling.owned) + 1)
    queries, keys = plan_tree_blocks(positions, ends, window, tiling.owned, tiling.visited)
    by_query = queries.argsort(kind="stable")
    seeing, seen = plan_tree_blocks(positions, ends, window, tiling.visited, tiling.owned)
    pieces, piece_starts = cut_lists(seen.searchsorted(owners), count)
    return {
        "ends": ends,
        "key_starts": queries[by_query].searchsorted(owners),
        "key_blocks": keys[by_query],
        "pieces": pieces,
        "piece_starts": piece_starts,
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
    q_ptr, k_ptr, v_ptr, grad_ptr, lse_ptr, deltas_ptr, positions_ptr, ends_ptr, pieces_ptr,
    blocks_ptr, sums_ptr, num_tokens,
    SCALE: tl.constexpr, SOFTCAP: tl.constexpr, WINDOW: tl.constexpr, KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr, DIM: tl.constexpr, OWNED: tl.constexpr, VISITED: tl.constexpr,
    BLOCK_D: tl.constexpr,
):  # fmt: skip
    kv_head, piece = tl.program_id(0), tl.program_id(1)
    pieces_ptr += 3 * piece
    keys = tl.load(pieces_ptr) * OWNED + tl.arange(0, OWNED)
    cells = _cells(keys, kv_head, KV_HEADS, DIM, BLOCK_D)
    inside = _inside(keys, num_tokens, DIM, BLOCK_D)
    k, v = tl.load(k_ptr + cells, inside, 0.0), tl.load(v_ptr + cells, inside, 0.0)
    ends = tl.load(ends_ptr + keys, keys < num_tokens, 0)
    key_positions = tl.load(positions_ptr + keys, keys < num_tokens, 0)
    k_total = tl.zeros([OWNED, BLOCK_D], tl.float32)
    v_total = tl.zeros([OWNED, BLOCK_D], tl.float32)
    first, last = tl.load(pieces_ptr + 1), tl.load(pieces_ptr + 2)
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
    rows = 2 * piece * OWNED + tl.arange(0, OWNED)
    tl.store(sums_ptr + _cells(rows, kv_head, KV_HEADS, DIM, BLOCK_D), k_total, inside)
    tl.store(sums_ptr + _cells(rows + OWNED, kv_head, KV_HEADS, DIM, BLOCK_D), v_total, inside)


@triton.jit
def _sum_pieces(
    sums_ptr, starts_ptr, out_ptr, OWNED: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    """From `[piece, keys or values, token in the block, WIDTH]` to the cache's shape."""
    token, half, columns = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.arange(0, BLOCK)
    starts_ptr += token // OWNED
    total = tl.zeros([BLOCK], tl.float32)
    for piece in range(tl.load(starts_ptr), tl.load(starts_ptr + 1)):
        row = (2 * piece + half) * OWNED + token % OWNED
        total += tl.load(sums_ptr + row * WIDTH + columns, columns < WIDTH, 0.0)
    out_ptr += (half * tl.num_programs(0) + token) * WIDTH
    tl.store(out_ptr + columns, total, columns < WIDTH)


def tree_attention(
    q: torch.Tensor,
    cache: LayerCache,
    work: Work,
    tree: TreeWork | None,
    kv_dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """For a cache with pages of one token, and a slot for each token in order."""
    return _TreeAttention.apply(q, cache.kv, cache.sinks, cache.stored_as(kv_dtype), work, tree)


class _TreeAttention(torch.autograd.Function):
    """`invariant_attention`, whose `kv` has the memory of its `cache`."""

    @staticmethod
    def forward(
        ctx: Any,
        q: torch.Tensor,
        kv: torch.Tensor,
        sinks: torch.Tensor | None,
        cache: LayerCache,
        work: Work,
        tree: TreeWork,
    ) -> torch.Tensor:
        lse = q.new_empty(q.shape[:2], dtype=torch.float32)
        out = invariant_attention(q, cache, work, lse=lse)
        ctx.save_for_backward(q, kv, sinks, out, lse)
        ctx.kv_dtype, ctx.scales = cache.kv.dtype, cache.scales
        ctx.scoring = cache.scaling, cache.softcap or 0.0, cache.window or 0
        ctx.positions, ctx.tree, ctx.block_dim = work.positions, tree, block_dim(cache)
        return out

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        (q, kv, sinks, out, lse), tree = ctx.saved_tensors, ctx.tree
        if ctx.scales is not None:
            stored = LayerCache(kv).stored_as(ctx.kv_dtype).kv
            kv = stored.to(q.dtype).mul_(ctx.scales.view(2, 1, 1, 1, 1))
        (tokens, heads, dim), kv_heads = q.shape, kv.shape[2]
        q_grad, kv_grad, lse = torch.empty_like(q), torch.empty_like(kv), lse.T.contiguous()
        owned, visited, warps, stages = tree.tiling
        deltas = torch.empty_like(lse)
        inputs = q, *kv, grad.contiguous(), lse, deltas, ctx.positions, tree.ends
        blocks, group = cdiv(tokens, owned), heads // kv_heads
        sizes = tokens, *ctx.scoring, kv_heads, group, dim, owned, visited, ctx.block_dim
        options = {"num_warps": warps, "num_stages": stages}
        _query_grads[heads, blocks](
            *inputs, tree.key_starts, tree.key_blocks, out, q_grad, *sizes, **options
        )
        sums = lse.new_empty(len(tree.pieces), 2, owned, width := kv_heads * dim)
        _key_grads[kv_heads, len(sums)](
            *inputs, tree.pieces, tree.query_blocks, sums, *sizes, **options
        )
        _sum_pieces[tokens, 2](
            sums, tree.piece_starts, kv_grad, owned, width, next_power_of_2(width)
        )
        if sinks is not None:  # each is the score of a key whose value is 0
            sinks = -((sinks.float()[:, None] * LOG2_E.value - lse).exp2() * deltas).sum(1)
        return q_grad, kv_grad, sinks, None, None, None
