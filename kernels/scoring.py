"""The logprob of one given token of each row, by arithmetic that no other row affects."""

import torch
import triton
import triton.language as tl

from sidecar.kernels.logit_rows import CHUNK, INF, LOWEST, add_chunk


@triton.jit
def _score(logits_ptr, temperatures_ptr, tokens_ptr, out_ptr, VOCAB: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    logits_ptr += row * VOCAB
    inv_temperature = 1 / tl.load(temperatures_ptr + row)
    top, mass = tl.full([], LOWEST, tl.float32), tl.zeros([], tl.float32)
    for start in tl.range(0, VOCAB, CHUNK, num_stages=3):
        ids = start + tl.arange(0, CHUNK)
        logits = tl.load(logits_ptr + ids, ids < VOCAB, -INF).to(tl.float32)
        top, mass = add_chunk(top, mass, logits, inv_temperature)
    logit = tl.load(logits_ptr + tl.load(tokens_ptr + row)).to(tl.float32)
    tl.store(out_ptr + row, (logit - top) * inv_temperature - tl.log(mass))


def score(logits: torch.Tensor, temperatures: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    """`log_softmax(logits / temperature)` in fp32, at each row's token."""
    rows, vocab = logits.shape
    out = logits.new_empty(rows, dtype=torch.float32)
    _score[(rows,)](logits, temperatures, tokens, out, vocab, num_warps=16)
    return out
