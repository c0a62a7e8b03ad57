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
    kv_dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """For a cache with pages of one token, and a slot for each token in order."""
    kv = cache.kv.detach() if slots is None else cache.kv  # only its shape counts then
    arguments = positions, slots, rope, q_norm, k_norm, eps, offset, norms_values
    return _RopeAndStore.apply(qkv, kv, cache.stored_as(kv_dtype), *arguments)[0]


class _RopeAndStore(torch.autograd.Function):
    """The gradients of keys and values come back through the cache, which is written in place."""

    @staticmethod
    def forward(
        ctx: Any,
        qkv: torch.Tensor,
        kv: torch.Tensor,
        cache: LayerCache,
        positions: torch.Tensor,
        slots: torch.Tensor | None,
        rope: torch.Tensor,
        q_norm: torch.Tensor | None,
        k_norm: torch.Tensor | None,
        eps: float,
        offset: float,
        norms_values: bool,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        q = kernels.rope_and_store(
            qkv, cache, positions, slots, rope, q_norm, k_norm, eps, offset, norms_values
        )
        raw = qkv if norms_values or q_norm is not None else None
        ctx.save_for_backward(raw, positions, rope, q_norm, k_norm)
        ctx.norming, ctx.norms_values = (eps, offset), norms_values
        if slots is None:
            return q, None
        ctx.mark_dirty(kv)
        return q, kv

    @staticmethod
    def backward(ctx: Any, q_grad: torch.Tensor, kv_grad: torch.Tensor | None) -> tuple[Any, ...]:
        (qkv, positions, rope, q_norm, k_norm), (eps, offset) = ctx.saved_tensors, ctx.norming
        (tokens, heads, dim), blocks = q_grad.shape, cdiv(len(q_grad), _TOKENS)
        kv_heads = 0 if kv_grad is None else kv_grad.shape[2]
        out = q_grad.new_empty(tokens, heads + 2 * kv_heads, dim)

        def rotate_back(grad: torch.Tensor, first: int, rope: torch.Tensor, norm: Any) -> Any:
            """Write the gradient of the heads from `first` on, and return that of their norm."""
            raw = sums = None
            if norm is not None:
                raw = qkv[0, :, first * dim :]
                sums = grad.new_empty(blocks * grad.shape[1], dim, dtype=torch.float32)
            _rotate_backward[blocks, grad.shape[1]](
                raw, grad.contiguous(), out[:, first:], positions, rope, norm, sums, tokens, eps,
                offset, out.stride(0), dim, rope.shape[1] // 2, _TOKENS, next_power_of_2(dim // 2),
                num_warps=4 if dim <= 256 else 8,
            )  # fmt: skip
            return None if sums is None else sums.sum(0)

        q_norm_grad, k_norm_grad = rotate_back(q_grad, 0, rope, q_norm), None
        if kv_grad is not None:
            k_grad, v_grad = kv_grad.squeeze(3)
            k_norm_grad = rotate_back(k_grad, heads, rope, k_norm)
            if ctx.norms_values:  # as keys that do not turn, with weights of 1
                rotate_back(v_grad, heads + kv_heads, rope[:, :0], out.new_full((dim,), 1 - offset))
            else:
                out[:, -kv_heads:] = v_grad
        return out.view(1, tokens, -1), *[None] * 5, q_norm_grad, k_norm_grad, None, None, None
