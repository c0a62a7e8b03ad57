"""The logprob of one token of each row of logits, and the row's entropy, with gradients."""

from typing import Any

import torch
import triton
import triton.language as tl

from sidecar.kernels.blocks import cdiv
from sidecar.kernels.logit_rows import CHUNK
from sidecar.kernels.scoring import score


@triton.jit
def _logprobs(logits_ptr, ids, token, logprob, inv_temperature, VOCAB: tl.constexpr):
    """Those of `ids`, from the token's, so that no second pass needs to find the row's sum."""
    logit = tl.load(logits_ptr + token).to(tl.float32)
    logits = tl.load(logits_ptr + ids, ids < VOCAB, 0.0).to(tl.float32)
    return tl.where(ids < VOCAB, (logits - logit) * inv_temperature + logprob, -1e4)


@triton.jit
def _entropy(logits_ptr, tokens_ptr, logprobs_ptr, out_ptr, inv_temperature, VOCAB: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    token, logprob = tl.load(tokens_ptr + row), tl.load(logprobs_ptr + row)
    total = tl.zeros([CHUNK], tl.float32)
    for start in tl.range(0, VOCAB, CHUNK, num_stages=3):
        ids = start + tl.arange(0, CHUNK)
        logprobs = _logprobs(logits_ptr + row * VOCAB, ids, token, logprob, inv_temperature, VOCAB)
        total -= tl.exp(logprobs) * logprobs
    tl.store(out_ptr + row, tl.sum(total))


@triton.jit
def _score_backward(
    logits_ptr, tokens_ptr, logprobs_ptr, entropies_ptr, grad_ptr, entropy_grad_ptr, out_ptr,
    inv_temperature, VOCAB: tl.constexpr,
):  # fmt: skip
    row, ids = tl.program_id(0).to(tl.int64), tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    token, logprob = tl.load(tokens_ptr + row), tl.load(logprobs_ptr + row)
    logprobs = _logprobs(logits_ptr + row * VOCAB, ids, token, logprob, inv_temperature, VOCAB)
    shares = tl.exp(logprobs)
    grad = tl.load(grad_ptr + row) * ((ids == token).to(tl.float32) - shares)
    if entropies_ptr is not None:
        entropy = tl.load(entropies_ptr + row)
        grad -= tl.load(entropy_grad_ptr + row) * shares * (logprobs + entropy)
    tl.store(out_ptr + row * VOCAB + ids, grad * inv_temperature, ids < VOCAB)


class Score(torch.autograd.Function):
    """`score` at one temperature, and on request the entropies."""

    @staticmethod
    def forward(
        ctx: Any, logits: torch.Tensor, tokens: torch.Tensor, temperature: float, has_entropy: bool
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        (rows, vocab), entropies, ctx.inv_temperature = logits.shape, None, 1 / temperature
        logprobs = score(logits, logits.new_full([rows], temperature, dtype=torch.float32), tokens)
        if has_entropy:
            entropies = torch.empty_like(logprobs)
            _entropy[(rows,)](
                logits, tokens, logprobs, entropies, ctx.inv_temperature, vocab, num_warps=8
            )
        ctx.save_for_backward(logits, tokens, logprobs, entropies)
        return logprobs, entropies

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[Any, ...]:
        saved = ctx.saved_tensors
        out, (rows, vocab) = torch.empty_like(saved[0]), saved[0].shape
        _score_backward[rows, cdiv(vocab, CHUNK.value)](
            *saved, *(None if each is None else each.contiguous() for each in grads), out,
            ctx.inv_temperature, vocab, num_warps=8,
        )  # fmt: skip
        return out, None, None, None
