"""Head norms, rope and the KV write, with gradients."""

from typing import Any

import torch
import triton
import triton.language as tl

from sidecar.kernels import rope as kernels
from sidecar.kernels.blocks import cdiv, next_power_of_2
from sidecar.kernels.cache import LayerCache

_TOKENS = 32  # of one program


@triton.jit(do_not_specialize=["num_tokens"])
def _rotate_backward(
    raw_ptr, grad_ptr, out_ptr, positions_ptr, rope_ptr, norm_ptr, norm_grads_ptr, num_tokens, eps,
    OFFSET: tl.constexpr, WIDTH: tl.constexpr, DIM: tl.constexpr, TURNED: tl.constexpr,
    TOKENS: tl.constexpr, BLOCK_HALF: tl.constexpr,
):  # fmt: skip
    """`raw_ptr` and `out_ptr` are at the first of these heads, in rows of `WIDTH`."""
    block, head, heads = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    tokens, dims = block * TOKENS + tl.arange(0, TOKENS)[:, None], tl.arange(0, BLOCK_HALF)[None, :]
    live, in_head, turns = tokens < num_tokens, dims < DIM // 2, dims < TURNED
    lows, highs = dims, dims + DIM // 2
    if TURNED < DIM // 2:
        lows, highs = dims + tl.where(turns, 0, TURNED), dims + tl.where(turns, TURNED, DIM // 2)
    inside, cells = live & in_head, tokens * WIDTH + head * DIM
    angles_ptr = rope_ptr + tl.load(positions_ptr + tokens, live, 0) * 2 * TURNED + dims
    cos = tl.load(angles_ptr, turns, 1.0).to(tl.float32)
    sin = tl.load(angles_ptr + TURNED, turns, 0.0).to(tl.float32)
    grad_ptr += (tokens * heads + head) * DIM
    first = tl.load(grad_ptr + lows, inside, 0.0).to(tl.float32)
    second = tl.load(grad_ptr + highs, inside, 0.0).to(tl.float32)
    low_grad, high_grad = first * cos + second * sin, second * cos - first * sin
    if norm_ptr is not None:
        low = tl.load(raw_ptr + cells + lows, inside, 0.0).to(tl.float32)
        high = tl.load(raw_ptr + cells + highs, inside, 0.0).to(tl.float32)
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / DIM + eps)[:, None]
        low, high = tl.where(live, low * scale, 0.0), tl.where(live, high * scale, 0.0)
        norm_grads_ptr += (block * heads + head) * DIM
        tl.store(norm_grads_ptr + lows, tl.sum(low_grad * low, 0)[None, :], in_head)
        tl.store(norm_grads_ptr + highs, tl.sum(high_grad * high, 0)[None, :], in_head)
        low_grad *= tl.load(norm_ptr + lows, in_head, 0.0).to(tl.float32) + OFFSET
        high_grad *= tl.load(norm_ptr + highs, in_head, 0.0).to(tl.float32) + OFFSET
        along = tl.sum(low_grad * low + high_grad * high, 1)[:, None] / DIM
        low_grad, high_grad = (low_grad - low * along) * scale, (high_grad - high * along) * scale
    tl.store(out_ptr + cells + lows, low_grad, inside)
    tl.store(out_ptr + cells + highs, high_grad, inside)


def rope_and_store(qkv: torch.Tensor, cache: LayerCache, *arguments: Any) -> torch.Tensor:
    """For a cache with pages of one token, and a slot for each token in order."""
    return _RopeAndStore.apply(qkv, cache.kv, *arguments)[0]


class _RopeAndStore(torch.autograd.Function):
    """The gradients of keys and values come back through the cache, which is written in place."""

    @staticmethod
    def forward(
        ctx: Any,
        qkv: torch.Tensor,
        kv: torch.Tensor,
        positions: torch.Tensor,
        slots: torch.Tensor,
        rope: torch.Tensor,
        q_norm: torch.Tensor | None,
        k_norm: torch.Tensor | None,
        eps: float,
        offset: float,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        q = kernels.rope_and_store(
            qkv, LayerCache(kv), positions, slots, rope, q_norm, k_norm, eps, offset
        )
        ctx.mark_dirty(kv)
        ctx.save_for_backward(None if q_norm is None else qkv, positions, rope, q_norm, k_norm)
        ctx.norming = eps, offset
        return q, kv

    @staticmethod
    def backward(ctx: Any, q_grad: torch.Tensor, kv_grad: torch.Tensor) -> tuple[Any, ...]:
        qkv, positions, rope, *norms = ctx.saved_tensors
        (tokens, heads, dim), (k_grad, v_grad) = q_grad.shape, kv_grad.squeeze(3)
        out = q_grad.new_empty(tokens, heads + 2 * k_grad.shape[1], dim)
        out[:, -v_grad.shape[1] :] = v_grad
        blocks, norm_grads = cdiv(tokens, _TOKENS), []
        for grad, first, norm in zip((q_grad, k_grad), (0, heads), norms, strict=True):
            raw = sums = None
            if norm is not None:
                raw = qkv[0, :, first * dim :]
                sums = grad.new_empty(blocks * grad.shape[1], dim, dtype=torch.float32)
            _rotate_backward[blocks, grad.shape[1]](
                raw, grad.contiguous(), out[:, first:], positions, rope, norm, sums, tokens,
                *ctx.norming, out.stride(0), dim, rope.shape[1] // 2, _TOKENS,
                next_power_of_2(dim // 2),
            )  # fmt: skip
            norm_grads.append(None if sums is None else sums.sum(0))
        return out.view(1, tokens, -1), None, None, None, None, *norm_grads, None, None
