"""Sampling without a sort.

One pass over the logits sums each chunk of the vocabulary. That gives the logprob's normaliser,
and lets a draw pick a chunk and then a token in it, both by Gumbel-max. Only truncated rows are
read again, in part: top-k bisects for its threshold, and top-p rejects a draw that has too much
mass above it and draws again among the likelier tokens.
"""

import torch
import triton
import triton.language as tl

from sidecar.kernels import sampling_state
from sidecar.kernels.blocks import cdiv, next_power_of_2
from sidecar.kernels.logit_rows import (
    CHUNK,
    FREQUENCY,
    GENERATED,
    INF,
    LOWEST,
    MIN_P,
    PRESENCE,
    SEEN,
    TEMPERATURE,
    TOP_K,
    TOP_P,
    open_row,
    read_chunk,
    row_inputs,
    top_and_mass,
)
from sidecar.kernels.sampling_state import SamplingState
from sidecar.kernels.truncation import (
    chunk_masses,
    kth_largest,
    load_tops,
    new_notes,
    note_tops,
    open_notes,
)

_GOLDEN = tl.constexpr(sampling_state.GOLDEN)
_MIX_1 = tl.constexpr(sampling_state.MIX_1)
_MIX_2 = tl.constexpr(sampling_state.MIX_2)


@triton.jit
def _mix(key, counter):
    x = key + counter.to(tl.uint64) * tl.full([], _GOLDEN, tl.uint64)
    x = (x ^ (x >> 30)) * tl.full([], _MIX_1, tl.uint64)
    x = (x ^ (x >> 27)) * tl.full([], _MIX_2, tl.uint64)
    return x ^ (x >> 31)


@triton.jit
def _gumbel(key, counters):
    uniform = ((_mix(key, counters) >> 32).to(tl.uint32).to(tl.float32) + 0.5) * 2.0**-32
    uniform = tl.minimum(uniform, 1 - 2.0**-24)
    # Small values decide whether rare tokens win; the series keeps all 32 bits of them.
    exponential = tl.where(uniform < 1e-3, uniform * (1 + uniform / 2), -tl.log(1 - uniform))
    return -tl.log(exponential)


@triton.jit
def _sum_chunks(
    inputs, sums_ptr, notes_ptr,
    VOCAB: tl.constexpr, CHUNKS: tl.constexpr, BLOCK_CHUNKS: tl.constexpr,
):  # fmt: skip
    _, _, inv_temperature, source = open_row(inputs, VOCAB)
    raw, logits = read_chunk(source, tl.program_id(1), VOCAB)
    note_tops(open_notes(notes_ptr, BLOCK_CHUNKS), tl.program_id(1), logits)
    raw_top, raw_mass = top_and_mass(raw, inv_temperature)
    top, mass = raw_top, raw_mass
    if source[3]:
        top, mass = top_and_mass(logits, inv_temperature)
    sums_ptr += tl.program_id(0) * 4 * CHUNKS + tl.program_id(1)
    tl.store(sums_ptr, raw_top)
    tl.store(sums_ptr + CHUNKS, raw_mass)
    tl.store(sums_ptr + 2 * CHUNKS, top)
    tl.store(sums_ptr + 3 * CHUNKS, mass)


@triton.jit
def _draw(source, key, masses, least, rejected, top, inv_temperature, chunks, VOCAB: tl.constexpr):
    """A token among those that `masses` sums, and its adjusted logit."""
    chunk = tl.argmax(tl.log(masses) + _gumbel(key, VOCAB + chunks), 0)
    _, logits = read_chunk(source, chunk, VOCAB)
    within = tl.arange(0, CHUNK)
    scores = (logits - top) * inv_temperature + _gumbel(key, chunk * CHUNK + within)
    best = tl.argmax(tl.where((logits >= least) & (logits > rejected), scores, -INF), 0)
    return chunk * CHUNK + best, tl.max(tl.where(within == best, logits, -INF))


@triton.jit
def _sample(
    inputs, sums_ptr, notes_ptr, keys_ptr, last_tokens_ptr, out_ptr,
    VOCAB: tl.constexpr, CHUNKS: tl.constexpr, BLOCK_CHUNKS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    req_slot, settings_ptr, inv_temperature, source = open_row(inputs, VOCAB)
    notes = open_notes(notes_ptr, BLOCK_CHUNKS)
    runs = load_tops(notes, CHUNKS, BLOCK_CHUNKS)
    chunks = tl.arange(0, BLOCK_CHUNKS)
    sums_ptr += row * 4 * CHUNKS + chunks
    raw_tops = tl.load(sums_ptr, chunks < CHUNKS, LOWEST)
    raw_masses = tl.load(sums_ptr + CHUNKS, chunks < CHUNKS, 0.0)
    tops = tl.load(sums_ptr + 2 * CHUNKS, chunks < CHUNKS, LOWEST)
    masses = tl.load(sums_ptr + 3 * CHUNKS, chunks < CHUNKS, 0.0)
    raw_top, top = tl.max(raw_tops), tl.max(tops)
    raw_mass = tl.sum(raw_masses * tl.exp((raw_tops - raw_top) * inv_temperature))
    masses *= tl.exp((tops - top) * inv_temperature)

    token = tl.zeros([], tl.int32)
    is_finite = (raw_mass > 0) & (tl.sum(masses) > 0)  # false for NaN
    if is_finite:
        if tl.load(settings_ptr + TEMPERATURE) == 0:
            chunk = tl.argmax(tops, 0)
            _, logits = read_chunk(source, chunk, VOCAB)
            # No argmax: Triton 3.6 lets a reshape reorder its values if a reduction comes next.
            is_top = logits == tl.max(logits)
            token = chunk * CHUNK + tl.min(tl.where(is_top, tl.arange(0, CHUNK), CHUNK))
        else:
            top_k, top_p = tl.load(settings_ptr + TOP_K), tl.load(settings_ptr + TOP_P)
            least = tl.full([], LOWEST, tl.float32)
            rejected = least
            if top_k > 0:
                least = kth_largest(source, notes, runs, top_k, top, VOCAB)
                masses = chunk_masses(
                    source, notes, runs, least, rejected, top, inv_temperature, VOCAB
                )
            nucleus = top_p * tl.sum(masses)
            least_by_min_p = top + tl.log(tl.load(settings_ptr + MIN_P)) / inv_temperature
            if least_by_min_p > least:
                least = least_by_min_p
                masses = chunk_masses(
                    source, notes, runs, least, rejected, top, inv_temperature, VOCAB
                )

            key = tl.load(keys_ptr + req_slot).to(tl.uint64, bitcast=True)
            key = _mix(key, tl.load(inputs[2] + row))
            is_open = is_finite
            while is_open:
                token, rejected = _draw(
                    source, key, masses, least, rejected, top, inv_temperature, chunks, VOCAB
                )
                is_open = (top_p < 1) & (rejected < top)
                if is_open:
                    masses = chunk_masses(
                        source, notes, runs, least, rejected, top, inv_temperature, VOCAB
                    )
                    is_open = tl.sum(masses) >= nucleus
                    key = _mix(key, tl.full([], VOCAB + CHUNKS, tl.int32))

    logits_ptr, offsets_ptr, marks_ptr, is_adjusted, _repetition, _banned, _allowed_ptr = source
    logprob = (tl.load(logits_ptr + token).to(tl.float32) - raw_top) * inv_temperature - tl.log(
        raw_mass
    )
    tl.store(out_ptr + 2 * row, token.to(tl.float32))
    tl.store(out_ptr + 2 * row + 1, tl.where(is_finite, logprob, float("nan")))
    tl.store(last_tokens_ptr + req_slot, token)
    if is_adjusted:
        marks = tl.load(marks_ptr + token)
        charge = tl.where((marks & GENERATED) != 0, 0.0, tl.load(settings_ptr + PRESENCE))
        charge += tl.load(settings_ptr + FREQUENCY)
        tl.store(offsets_ptr + token, tl.load(offsets_ptr + token) - charge)
        tl.store(marks_ptr + token, marks | SEEN | GENERATED)


def sample(
    logits: torch.Tensor,
    req_slots: torch.Tensor,
    positions: torch.Tensor,
    state: SamplingState,
    out: torch.Tensor,
) -> None:
    """Draw the token that follows `positions`, and write `(token, logprob)` rows to fp32 `out`.

    The logprob is of the unadjusted logits over the temperature. A row that is not finite gives
    token 0 and NaN. `logits` are left as they are.
    """
    rows, vocab = logits.shape
    chunks = cdiv(vocab, sampling_state.CHUNK)
    block_chunks = max(next_power_of_2(chunks), 2)
    sums = logits.new_empty(rows, 4, chunks, dtype=torch.float32)
    shared = row_inputs(logits, req_slots, positions, state), sums, new_notes(logits, block_chunks)
    _sum_chunks[rows, chunks](*shared, vocab, chunks, block_chunks, num_warps=8)
    _sample[(rows,)](
        *shared, state.keys, state.last_tokens, out, vocab, chunks, block_chunks, num_warps=16
    )
