"""Sampling without a sort.

One pass over the logits sums each chunk of the vocabulary. That gives the logprob's normaliser,
and lets a draw pick a chunk and then a token in it, both by Gumbel-max. Only truncated rows are
read again: top-k bisects for its threshold, and top-p rejects a draw that has too much mass above
it and draws again among the likelier tokens.
"""

import torch
import triton
import triton.language as tl

from sidecar.kernels import sampling_state
from sidecar.kernels.sampling_state import SamplingState, Settings

_CHUNK = tl.constexpr(sampling_state.CHUNK)
_GOLDEN = tl.constexpr(sampling_state.GOLDEN)
_MIX_1 = tl.constexpr(sampling_state.MIX_1)
_MIX_2 = tl.constexpr(sampling_state.MIX_2)
_SEEN = tl.constexpr(sampling_state.SEEN)
_GENERATED = tl.constexpr(sampling_state.GENERATED)
_STOP = tl.constexpr(sampling_state.STOP)

_NUM_SETTINGS = tl.constexpr(len(Settings._fields))
_TEMPERATURE = tl.constexpr(Settings._fields.index("temperature"))
_TOP_K = tl.constexpr(Settings._fields.index("top_k"))
_TOP_P = tl.constexpr(Settings._fields.index("top_p"))
_MIN_P = tl.constexpr(Settings._fields.index("min_p"))
_REPETITION = tl.constexpr(Settings._fields.index("repetition_penalty"))
_FREQUENCY = tl.constexpr(Settings._fields.index("frequency_penalty"))
_PRESENCE = tl.constexpr(Settings._fields.index("presence_penalty"))
_MIN_POSITION = tl.constexpr(Settings._fields.index("min_position"))
_IS_ADJUSTED = tl.constexpr(Settings._fields.index("is_adjusted"))

_INF = tl.constexpr(float("inf"))
_LOWEST = tl.constexpr(-1e30)  # below any real logit, and safe to subtract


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
def _open_row(logits_ptr, seats_ptr, positions_ptr, settings_ptr, offsets_ptr, marks_ptr, VOCAB):
    """This program's seat, its settings, its inverse temperature, and what `_read_chunk` needs."""
    row = tl.program_id(0).to(tl.int64)
    seat = tl.load(seats_ptr + row).to(tl.int64)
    settings_ptr += seat * _NUM_SETTINGS
    temperature = tl.load(settings_ptr + _TEMPERATURE)
    is_early = tl.load(positions_ptr + row) < tl.load(settings_ptr + _MIN_POSITION)
    source = (
        logits_ptr + row * VOCAB, offsets_ptr + seat * VOCAB, marks_ptr + seat * VOCAB,
        tl.load(settings_ptr + _IS_ADJUSTED) > 0, tl.load(settings_ptr + _REPETITION),
        tl.where(is_early, _STOP, 0),
    )  # fmt: skip
    return seat, settings_ptr, 1 / tl.where(temperature > 0, temperature, 1.0), source


@triton.jit
def _read_chunk(source, chunk, VOCAB: tl.constexpr):
    """A chunk's logits as the model gave them, and after penalties, bias and bans."""
    logits_ptr, offsets_ptr, marks_ptr, is_adjusted, repetition, banned = source
    ids = chunk * _CHUNK + tl.arange(0, _CHUNK)
    raw = tl.load(logits_ptr + ids, ids < VOCAB, -_INF).to(tl.float32)
    logits = raw
    if is_adjusted:
        marks = tl.load(marks_ptr + ids, ids < VOCAB, 0)
        penalised = tl.where(raw > 0, raw / repetition, raw * repetition)
        logits = tl.where((marks & _SEEN) != 0, penalised, raw)
        logits += tl.load(offsets_ptr + ids, ids < VOCAB, 0.0)
        logits = tl.where((marks & banned) != 0, -_INF, logits)
    return raw, logits


@triton.jit
def _top_and_mass(logits, coldness):
    top = tl.maximum(tl.max(logits), _LOWEST)
    return top, tl.sum(tl.exp((logits - top) * coldness))


@triton.jit
def _sum_chunks(
    logits_ptr, seats_ptr, positions_ptr, settings_ptr, offsets_ptr, marks_ptr, sums_ptr,
    VOCAB: tl.constexpr, CHUNKS: tl.constexpr,
):  # fmt: skip
    _, _, coldness, source = _open_row(
        logits_ptr, seats_ptr, positions_ptr, settings_ptr, offsets_ptr, marks_ptr, VOCAB
    )
    raw, logits = _read_chunk(source, tl.program_id(1), VOCAB)
    raw_top, raw_mass = _top_and_mass(raw, coldness)
    top, mass = raw_top, raw_mass
    if source[3]:
        top, mass = _top_and_mass(logits, coldness)
    sums_ptr += tl.program_id(0) * 4 * CHUNKS + tl.program_id(1)
    tl.store(sums_ptr, raw_top)
    tl.store(sums_ptr + CHUNKS, raw_mass)
    tl.store(sums_ptr + 2 * CHUNKS, top)
    tl.store(sums_ptr + 3 * CHUNKS, mass)


@triton.jit
def _split_at(source, pivot, VOCAB: tl.constexpr, CHUNKS: tl.constexpr):
    """How many logits reach `pivot`, the least of those, and the greatest of the others."""
    count = tl.zeros([_CHUNK], tl.int32)
    least = tl.full([_CHUNK], _INF, tl.float32)
    greatest = tl.full([_CHUNK], -_INF, tl.float32)
    for chunk in tl.range(CHUNKS, num_stages=3):
        _, logits = _read_chunk(source, chunk, VOCAB)
        reaches = logits >= pivot
        count += reaches.to(tl.int32)
        least = tl.minimum(least, tl.where(reaches, logits, _INF))
        greatest = tl.maximum(greatest, tl.where(reaches, -_INF, logits))
    return tl.sum(count), tl.min(least), tl.max(greatest)


@triton.jit
def _kth_largest(source, k, top, VOCAB: tl.constexpr, CHUNKS: tl.constexpr):
    """Bisect. Both ends snap to real logits, so each pass rules out at least one value."""
    count, low, _ = _split_at(source, _LOWEST, VOCAB, CHUNKS)
    high = top
    while (count > k) & (low < high):
        middle = low / 2 + high / 2
        reached, least, greatest = _split_at(
            source, tl.where(middle > low, middle, high), VOCAB, CHUNKS
        )
        count = tl.where(reached >= k, reached, count)
        low = tl.where(reached >= k, least, low)
        high = tl.where(reached >= k, high, greatest)
    return low


@triton.jit
def _masses(source, least, rejected, top, coldness, chunks, VOCAB: tl.constexpr, CHUNKS):
    """Each chunk's mass, over the logits that reach `least` and exceed `rejected`."""
    masses = tl.zeros(chunks.shape, tl.float32)
    for chunk in tl.range(CHUNKS, num_stages=3):
        _, logits = _read_chunk(source, chunk, VOCAB)
        kept = (logits >= least) & (logits > rejected)
        mass = tl.sum(tl.where(kept, tl.exp((logits - top) * coldness), 0.0))
        masses = tl.where(chunks == chunk, mass, masses)
    return masses


@triton.jit
def _draw(source, key, masses, least, rejected, top, coldness, chunks, VOCAB: tl.constexpr):
    """A token among those that `masses` sums, and its adjusted logit."""
    chunk = tl.argmax(tl.log(masses) + _gumbel(key, VOCAB + chunks), 0)
    _, logits = _read_chunk(source, chunk, VOCAB)
    within = tl.arange(0, _CHUNK)
    scores = (logits - top) * coldness + _gumbel(key, chunk * _CHUNK + within)
    best = tl.argmax(tl.where((logits >= least) & (logits > rejected), scores, -_INF), 0)
    return chunk * _CHUNK + best, tl.max(tl.where(within == best, logits, -_INF))


@triton.jit
def _sample(
    logits_ptr, seats_ptr, positions_ptr, settings_ptr, offsets_ptr, marks_ptr, sums_ptr,
    keys_ptr, last_tokens_ptr, out_ptr,
    VOCAB: tl.constexpr, CHUNKS: tl.constexpr, BLOCK_CHUNKS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    seat, settings_ptr, coldness, source = _open_row(
        logits_ptr, seats_ptr, positions_ptr, settings_ptr, offsets_ptr, marks_ptr, VOCAB
    )
    chunks = tl.arange(0, BLOCK_CHUNKS)
    sums_ptr += row * 4 * CHUNKS + chunks
    raw_tops = tl.load(sums_ptr, chunks < CHUNKS, _LOWEST)
    raw_masses = tl.load(sums_ptr + CHUNKS, chunks < CHUNKS, 0.0)
    tops = tl.load(sums_ptr + 2 * CHUNKS, chunks < CHUNKS, _LOWEST)
    masses = tl.load(sums_ptr + 3 * CHUNKS, chunks < CHUNKS, 0.0)
    raw_top, top = tl.max(raw_tops), tl.max(tops)
    raw_mass = tl.sum(raw_masses * tl.exp((raw_tops - raw_top) * coldness))
    masses *= tl.exp((tops - top) * coldness)

    token = tl.zeros([], tl.int32)
    is_finite = (raw_mass > 0) & (tl.sum(masses) > 0)  # false for NaN
    if is_finite:
        if tl.load(settings_ptr + _TEMPERATURE) == 0:
            chunk = tl.argmax(tops, 0)
            _, logits = _read_chunk(source, chunk, VOCAB)
            token = chunk * _CHUNK + tl.argmax(logits, 0)
        else:
            top_k, top_p = tl.load(settings_ptr + _TOP_K), tl.load(settings_ptr + _TOP_P)
            least = tl.full([], _LOWEST, tl.float32)
            rejected = least
            if top_k > 0:
                least = _kth_largest(source, top_k, top, VOCAB, CHUNKS)
                masses = _masses(source, least, rejected, top, coldness, chunks, VOCAB, CHUNKS)
            nucleus = top_p * tl.sum(masses)
            least_by_min_p = top + tl.log(tl.load(settings_ptr + _MIN_P)) / coldness
            if least_by_min_p > least:
                least = least_by_min_p
                masses = _masses(source, least, rejected, top, coldness, chunks, VOCAB, CHUNKS)

            key = tl.load(keys_ptr + seat).to(tl.uint64, bitcast=True)
            key = _mix(key, tl.load(positions_ptr + row))
            is_open = is_finite
            while is_open:
                token, rejected = _draw(
                    source, key, masses, least, rejected, top, coldness, chunks, VOCAB
                )
                is_open = (top_p < 1) & (rejected < top)
                if is_open:
                    masses = _masses(source, least, rejected, top, coldness, chunks, VOCAB, CHUNKS)
                    is_open = tl.sum(masses) >= nucleus
                    key = _mix(key, tl.full([], VOCAB + CHUNKS, tl.int32))

    logits_ptr, offsets_ptr, marks_ptr, is_adjusted, _repetition, _banned = source
    logprob = (tl.load(logits_ptr + token).to(tl.float32) - raw_top) * coldness - tl.log(raw_mass)
    tl.store(out_ptr + 2 * row, token.to(tl.float32))
    tl.store(out_ptr + 2 * row + 1, tl.where(is_finite, logprob, float("nan")))
    tl.store(last_tokens_ptr + seat, token)
    if is_adjusted:
        marks = tl.load(marks_ptr + token)
        charge = tl.where((marks & _GENERATED) != 0, 0.0, tl.load(settings_ptr + _PRESENCE))
        charge += tl.load(settings_ptr + _FREQUENCY)
        tl.store(offsets_ptr + token, tl.load(offsets_ptr + token) - charge)
        tl.store(marks_ptr + token, marks | _SEEN | _GENERATED)


def sample(
    logits: torch.Tensor,
    seats: torch.Tensor,
    positions: torch.Tensor,
    state: SamplingState,
    out: torch.Tensor,
) -> None:
    """Draw the token that follows `positions`, and write `(token, logprob)` rows to fp32 `out`.

    The logprob is of the unadjusted logits over the temperature. A row that is not finite gives
    token 0 and NaN. `logits` are left as they are.
    """
    rows, vocab = logits.shape
    chunks = triton.cdiv(vocab, sampling_state.CHUNK)
    sums = logits.new_empty(rows, 4, chunks, dtype=torch.float32)
    shared = (logits, seats, positions, state.settings, state.offsets, state.marks, sums)
    _sum_chunks[rows, chunks](*shared, vocab, chunks, num_warps=4)
    _sample[(rows,)](
        *shared, state.keys, state.last_tokens, out,
        vocab, chunks, max(triton.next_power_of_2(chunks), 2), num_warps=8,
    )  # fmt: skip
