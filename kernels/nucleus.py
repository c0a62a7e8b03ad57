"""The set of tokens that top-k, top-p and min-p keep, for trainers that replay the truncation."""

import torch
import triton
import triton.language as tl

from sidecar.kernels import sampling_state
from sidecar.kernels.logit_rows import (
    CHUNK,
    INF,
    LOWEST,
    MIN_P,
    TEMPERATURE,
    TOP_K,
    TOP_P,
    kth_largest,
    open_row,
    read_chunk,
    top_and_mass,
)
from sidecar.kernels.sampling_state import SamplingState, words_for


@triton.jit
def _add_chunk(top, mass, logits, coldness):
    chunk_top, chunk_mass = top_and_mass(logits, coldness)
    new_top = tl.maximum(top, chunk_top)
    mass *= tl.exp((top - new_top) * coldness)
    return new_top, mass + chunk_mass * tl.exp((chunk_top - new_top) * coldness)


@triton.jit
def _weigh_at(source, pivot, top, coldness, VOCAB: tl.constexpr, CHUNKS: tl.constexpr):
    """The mass of the logits that reach `pivot`, the least of those, and the greatest other."""
    mass = tl.zeros([CHUNK], tl.float32)
    least = tl.full([CHUNK], INF, tl.float32)
    greatest = tl.full([CHUNK], -INF, tl.float32)
    for chunk in tl.range(CHUNKS, num_stages=3):
        _, logits = read_chunk(source, chunk, VOCAB)
        reaches = logits >= pivot
        mass += tl.where(reaches, tl.exp((logits - top) * coldness), 0.0)
        least = tl.minimum(least, tl.where(reaches, logits, INF))
        greatest = tl.maximum(greatest, tl.where(reaches, -INF, logits))
    return tl.sum(mass), tl.min(least), tl.max(greatest)


@triton.jit
def _least_by_top_p(source, top_p, floor, top, coldness, VOCAB: tl.constexpr, CHUNKS: tl.constexpr):
    """Bisect for the least logit that has under `top_p` of the mass above it."""
    total, low, _ = _weigh_at(source, floor, top, coldness, VOCAB, CHUNKS)
    high = top
    while low < high:
        middle = low / 2 + high / 2
        mass, least, greatest = _weigh_at(
            source, tl.where(middle > low, middle, high), top, coldness, VOCAB, CHUNKS
        )
        high = tl.where(mass < top_p * total, greatest, high)
        low = tl.where(mass < top_p * total, low, least)
    return low


@triton.jit
def _nucleus(
    logits_ptr, seats_ptr, positions_ptr, settings_ptr, offsets_ptr, marks_ptr, allowed_ptr,
    words_ptr, log_shares_ptr, VOCAB: tl.constexpr, CHUNKS: tl.constexpr, WORDS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    _, settings_ptr, coldness, source = open_row(
        logits_ptr,
        seats_ptr,
        positions_ptr,
        settings_ptr,
        offsets_ptr,
        marks_ptr,
        allowed_ptr,
        VOCAB,
    )
    lowest = tl.full([], LOWEST, tl.float32)
    raw_top, raw_mass, top = lowest, tl.zeros([], tl.float32), lowest
    for chunk in tl.range(CHUNKS, num_stages=3):
        raw, logits = read_chunk(source, chunk, VOCAB)
        raw_top, raw_mass = _add_chunk(raw_top, raw_mass, raw, coldness)
        top = tl.maximum(top, tl.max(logits))

    least = top
    if (raw_mass > 0) & (tl.load(settings_ptr + TEMPERATURE) > 0):  # false for NaN
        top_k, top_p = tl.load(settings_ptr + TOP_K), tl.load(settings_ptr + TOP_P)
        least = lowest
        if top_k > 0:
            least = kth_largest(source, top_k, top, VOCAB, CHUNKS)
        if top_p < 1:
            least = _least_by_top_p(source, top_p, least, top, coldness, VOCAB, CHUNKS)
        least = tl.maximum(least, top + tl.log(tl.load(settings_ptr + MIN_P)) / coldness)

    kept_top, kept_mass = lowest, tl.zeros([], tl.float32)
    for chunk in tl.range(CHUNKS, num_stages=3):
        raw, logits = read_chunk(source, chunk, VOCAB)
        is_kept = logits >= least
        kept_top, kept_mass = _add_chunk(
            kept_top, kept_mass, tl.where(is_kept, raw, -INF), coldness
        )
        bits = tl.reshape(is_kept.to(tl.int32), [CHUNK // 32, 32]) << tl.arange(0, 32)[None, :]
        words = chunk * (CHUNK // 32) + tl.arange(0, CHUNK // 32)
        tl.store(words_ptr + row * WORDS + words, tl.sum(bits, 1), words < WORDS)
    tl.store(log_shares_ptr + row, (kept_top - raw_top) * coldness + tl.log(kept_mass / raw_mass))


def nucleus(
    logits: torch.Tensor, seats: torch.Tensor, positions: torch.Tensor, state: SamplingState
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's kept tokens as words of bits, and the log of their unadjusted probability.

    Call it before `sample`, which moves the state on.
    """
    rows, vocab = logits.shape
    words = logits.new_empty(rows, words_for(vocab), dtype=torch.int32)
    log_shares = logits.new_empty(rows, dtype=torch.float32)
    _nucleus[(rows,)](
        logits, seats, positions, state.settings, state.offsets, state.marks, state.allowed,
        words, log_shares, vocab, triton.cdiv(vocab, sampling_state.CHUNK), words_for(vocab),
        num_warps=8,
    )  # fmt: skip
    return words, log_shares
