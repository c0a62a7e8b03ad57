"""The set of tokens that top-k, top-p and min-p keep, for trainers that replay the truncation."""

import torch
import triton
import triton.language as tl

from sidecar.kernels import sampling_state
from sidecar.kernels.blocks import cdiv, next_power_of_2
from sidecar.kernels.logit_rows import (
    CHUNK,
    INF,
    LOWEST,
    MIN_P,
    TEMPERATURE,
    TOP_K,
    TOP_P,
    add_chunk,
    open_row,
    read_chunk,
    row_inputs,
)
from sidecar.kernels.sampling_state import SamplingState, words_for
from sidecar.kernels.truncation import (
    kth_largest,
    load_tops,
    new_notes,
    note_tops,
    open_notes,
    shortlist,
    split_at,
)


@triton.jit
def _least_by_top_p(source, notes, tops, top_p, floor, top, inv_temperature, VOCAB: tl.constexpr):
    """Bisect for the least logit that has under `top_p` of the mass above it."""
    num_listed = shortlist(notes, tops >= floor)
    _, total, low, _ = split_at(source, notes, num_listed, floor, top, inv_temperature, VOCAB)
    high = top
    while low < high:
        middle = low / 2 + high / 2
        pivot = tl.where(middle > low, middle, high)
        _count, mass, least, greatest = split_at(
            source, notes, shortlist(notes, tops >= low), pivot, top, inv_temperature, VOCAB
        )
        high = tl.where(mass < top_p * total, greatest, high)
        low = tl.where(mass < top_p * total, low, least)
    return low


@triton.jit
def _nucleus(
    inputs, notes_ptr, words_ptr, log_shares_ptr,
    VOCAB: tl.constexpr, CHUNKS: tl.constexpr, BLOCK_CHUNKS: tl.constexpr, WORDS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    _, settings_ptr, inv_temperature, source = open_row(inputs, VOCAB)
    notes = open_notes(notes_ptr, BLOCK_CHUNKS)
    lowest = tl.full([], LOWEST, tl.float32)
    raw_top, raw_mass = lowest, tl.zeros([], tl.float32)
    for chunk in tl.range(CHUNKS, num_stages=3):
        raw, logits = read_chunk(source, chunk, VOCAB)
        raw_top, raw_mass = add_chunk(raw_top, raw_mass, raw, inv_temperature)
        note_tops(notes, chunk, logits)
    tl.debug_barrier()
    tops = load_tops(notes, CHUNKS, BLOCK_CHUNKS)
    top = tl.maximum(tl.max(tops), LOWEST)

    least = top
    if (raw_mass > 0) & (tl.load(settings_ptr + TEMPERATURE) > 0):  # false for NaN
        top_k, top_p = tl.load(settings_ptr + TOP_K), tl.load(settings_ptr + TOP_P)
        least = lowest
        if top_k > 0:
            least = kth_largest(source, notes, tops, top_k, top, VOCAB)
        if top_p < 1:
            least = _least_by_top_p(source, notes, tops, top_p, least, top, inv_temperature, VOCAB)
        least = tl.maximum(least, top + tl.log(tl.load(settings_ptr + MIN_P)) / inv_temperature)

    kept_top, kept_mass = lowest, tl.zeros([], tl.float32)
    for chunk in tl.range(CHUNKS, num_stages=3):
        raw, logits = read_chunk(source, chunk, VOCAB)
        is_kept = logits >= least
        kept_top, kept_mass = add_chunk(
            kept_top, kept_mass, tl.where(is_kept, raw, -INF), inv_temperature
        )
        bits = tl.reshape(is_kept.to(tl.int32), [CHUNK // 32, 32]) << tl.arange(0, 32)[None, :]
        words = chunk * (CHUNK // 32) + tl.arange(0, CHUNK // 32)
        tl.store(words_ptr + row * WORDS + words, tl.sum(bits, 1), words < WORDS)
    tl.store(
        log_shares_ptr + row, (kept_top - raw_top) * inv_temperature + tl.log(kept_mass / raw_mass)
    )


def nucleus(
    logits: torch.Tensor, req_slots: torch.Tensor, positions: torch.Tensor, state: SamplingState
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's kept tokens as words of bits, and the log of their unadjusted probability.

    Call it before `sample`, which moves the state on.
    """
    rows, vocab = logits.shape
    words = logits.new_empty(rows, words_for(vocab), dtype=torch.int32)
    log_shares = logits.new_empty(rows, dtype=torch.float32)
    chunks = cdiv(vocab, sampling_state.CHUNK)
    block_chunks = next_power_of_2(chunks)
    _nucleus[(rows,)](
        row_inputs(logits, req_slots, positions, state), new_notes(logits, block_chunks), words,
        log_shares, vocab, chunks, block_chunks, words_for(vocab), num_warps=16,
    )  # fmt: skip
    return words, log_shares
