"""Attention over cached latents. Each head's two matrices go to its queries and its outputs."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from sidecar.kernels.blocks import cdiv
from sidecar.kernels.cache import LayerCache

_TOKENS, _BAND, _DEPTH = 32, 64, 32  # for any number of tokens, so that none depends on another


@triton.jit(do_not_specialize=["num_tokens"])
def _by_head(
    x_ptr, weight_ptr, out_ptr, num_tokens,
    X_STRIDES: tl.constexpr, WEIGHT_STRIDES: tl.constexpr, OUT_STRIDES: tl.constexpr,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, TOKENS: tl.constexpr, BAND: tl.constexpr,
    DEPTH: tl.constexpr,
):  # fmt: skip
    tokens = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    head, columns = tl.program_id(1), tl.program_id(2) * BAND + tl.arange(0, BAND)[None, :]
    x_ptr += tokens * X_STRIDES[0] + head * X_STRIDES[1]
    weight_ptr += head * WEIGHT_STRIDES[0] + columns * WEIGHT_STRIDES[2]
    total = tl.zeros([TOKENS, BAND], tl.float32)
    for start in range(0, INPUTS, DEPTH):
        steps = start + tl.arange(0, DEPTH)
        x = tl.load(x_ptr + steps[None, :], (tokens < num_tokens) & (steps < INPUTS)[None, :], 0.0)
        inside = (steps < INPUTS)[:, None] & (columns < OUTPUTS)
        weight = tl.load(weight_ptr + steps[:, None] * WEIGHT_STRIDES[1], inside, 0.0)
        total = tl.dot(x, weight, total, input_precision="ieee")
    out_ptr += tokens * OUT_STRIDES[0] + head * OUT_STRIDES[1] + columns
    tl.store(out_ptr, total, (tokens < num_tokens) & (columns < OUTPUTS))


def _multiply(x: torch.Tensor, weight: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    """`[token, head, input]` by `[head, input, output]`, into the start of each row of `out`."""
    heads, inputs, outputs = weight.shape
    _by_head[cdiv(len(x), _TOKENS), heads, cdiv(outputs, _BAND)](
        x, weight, out, len(x), x.stride(), weight.stride(), out.stride(), inputs, outputs, _TOKENS,
        _BAND, _DEPTH,
    )  # fmt: skip
    return out


def latent_attention(
    attend: Callable[[torch.Tensor, LayerCache], torch.Tensor],
    plain: torch.Tensor,
    turned: torch.Tensor,
    up: torch.Tensor,
    cache: LayerCache,
) -> torch.Tensor:
    """`[token, head, value]`, from the parts of the queries without rope and with it.

    `up`, `[head, key and value, latent]`, would make a head's key and its value from a latent.
    """
    (tokens, heads, dim), rank = plain.shape, up.shape[2]
    q = _multiply(plain, up[:, :dim], plain.new_empty(tokens, heads, cache.kv.shape[-1]))
    q[..., rank:] = turned
    return _multiply(
        attend(q, cache), up[:, dim:].mT, q.new_empty(tokens, heads, up.shape[1] - dim)
    )
