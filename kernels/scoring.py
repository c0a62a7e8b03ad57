"""The logprob of one given token of each row, by arithmetic that no other row affects."""

import torch
import triton
import triton.language as tl

from sidecar.kernels.logit_rows import CHUNK, INF, LOWEST, NUM_SETTINGS, TEMPERATURE
from sidecar.kernels.sampling_state import SamplingState

_DEPTH = tl.constexpr(4)  # chunks at a time, over which each thread keeps its own running sums


@triton.jit
def _logprob(logits_ptr, temperature, token, VOCAB: tl.constexpr):
    inv_temperature = 1 / temperature
    tops, masses = tl.full([CHUNK], LOWEST, tl.float32), tl.zeros([CHUNK], tl.float32)
    for start in tl.range(0, VOCAB, _DEPTH * CHUNK, num_stages=3):
        ids = start + tl.arange(0, _DEPTH)[:, None] * CHUNK + tl.arange(0, CHUNK)[None, :]
        logits = tl.load(logits_ptr + ids, ids < VOCAB, -INF).to(tl.float32)
        new_tops = tl.maximum(tops, tl.max(logits, 0))
        added = tl.sum(tl.exp((logits - new_tops[None, :]) * inv_temperature), 0)
        masses, tops = tl.fma(masses, tl.exp((tops - new_tops) * inv_temperature), added), new_tops
    top = tl.max(tops)
    mass = tl.sum(masses * tl.exp((tops - top) * inv_temperature))
    return tl.fma(tl.load(logits_ptr + token).to(tl.float32) - top, inv_temperature, -tl.log(mass))


@triton.jit
def _score(logits_ptr, temperatures_ptr, tokens_ptr, out_ptr, VOCAB: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    temperature, token = tl.load(temperatures_ptr + row), tl.load(tokens_ptr + row)
    tl.store(out_ptr + row, _logprob(logits_ptr + row * VOCAB, temperature, token, VOCAB))


@triton.jit
def _rescore(logits_ptr, req_slots_ptr, settings_ptr, samples_ptr, VOCAB: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    temperature = tl.load(settings_ptr + tl.load(req_slots_ptr + row) * NUM_SETTINGS + TEMPERATURE)
    token, drawn = tl.load(samples_ptr + 2 * row), tl.load(samples_ptr + 2 * row + 1)
    temperature = tl.where(temperature > 0, temperature, 1.0)
    logprob = _logprob(logits_ptr + row * VOCAB, temperature, token.to(tl.int32), VOCAB)
    tl.store(samples_ptr + 2 * row + 1, logprob, drawn == drawn)


def score(logits: torch.Tensor, temperatures: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    """`log_softmax(logits / temperature)` in fp32, at each row's token."""
    rows, vocab = logits.shape
    out = logits.new_empty(rows, dtype=torch.float32)
    _score[(rows,)](logits, temperatures, tokens, out, vocab, num_warps=16)
    return out


def rescore(
    logits: torch.Tensor, req_slots: torch.Tensor, state: SamplingState, samples: torch.Tensor
) -> None:
    """Give what `sample` wrote the logprobs of `score`. A row that failed keeps its NaN."""
    rows, vocab = logits.shape
    _rescore[(rows,)](logits, req_slots, state.settings, samples, vocab, num_warps=16)
