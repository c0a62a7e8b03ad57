"""Triton functions that read one row of logits, chunk by chunk, as its seat adjusts them."""

import triton
import triton.language as tl

from sidecar.kernels import sampling_state
from sidecar.kernels.sampling_state import Settings

CHUNK = tl.constexpr(sampling_state.CHUNK)
SEEN = tl.constexpr(sampling_state.SEEN)
GENERATED = tl.constexpr(sampling_state.GENERATED)
STOP = tl.constexpr(sampling_state.STOP)

NUM_SETTINGS = tl.constexpr(len(Settings._fields))
TEMPERATURE = tl.constexpr(Settings._fields.index("temperature"))
TOP_K = tl.constexpr(Settings._fields.index("top_k"))
TOP_P = tl.constexpr(Settings._fields.index("top_p"))
MIN_P = tl.constexpr(Settings._fields.index("min_p"))
REPETITION = tl.constexpr(Settings._fields.index("repetition_penalty"))
FREQUENCY = tl.constexpr(Settings._fields.index("frequency_penalty"))
PRESENCE = tl.constexpr(Settings._fields.index("presence_penalty"))
MIN_POSITION = tl.constexpr(Settings._fields.index("min_position"))
IS_ADJUSTED = tl.constexpr(Settings._fields.index("is_adjusted"))

INF = tl.constexpr(float("inf"))
LOWEST = tl.constexpr(-1e30)  # below any real logit, and safe to subtract


@triton.jit
def open_row(
    logits_ptr, seats_ptr, positions_ptr, settings_ptr, offsets_ptr, marks_ptr, allowed_ptr, VOCAB
):
    """This program's seat, its settings, its inverse temperature, and what `read_chunk` needs."""
    row = tl.program_id(0).to(tl.int64)
    seat = tl.load(seats_ptr + row).to(tl.int64)
    settings_ptr += seat * NUM_SETTINGS
    temperature = tl.load(settings_ptr + TEMPERATURE)
    is_early = tl.load(positions_ptr + row) < tl.load(settings_ptr + MIN_POSITION)
    source = (
        logits_ptr + row * VOCAB, offsets_ptr + seat * VOCAB, marks_ptr + seat * VOCAB,
        tl.load(settings_ptr + IS_ADJUSTED) > 0, tl.load(settings_ptr + REPETITION),
        tl.where(is_early, STOP, 0), allowed_ptr + seat * ((VOCAB + 31) // 32),
    )  # fmt: skip
    return seat, settings_ptr, 1 / tl.where(temperature > 0, temperature, 1.0), source


@triton.jit
def read_chunk(source, chunk, VOCAB: tl.constexpr):
    """A chunk's logits as the model gave them, and after penalties, bias and bans."""
    logits_ptr, offsets_ptr, marks_ptr, is_adjusted, repetition, banned, allowed_ptr = source
    ids = chunk * CHUNK + tl.arange(0, CHUNK)
    raw = tl.load(logits_ptr + ids, ids < VOCAB, -INF).to(tl.float32)
    logits = raw
    if is_adjusted:
        marks = tl.load(marks_ptr + ids, ids < VOCAB, 0)
        penalised = tl.where(raw > 0, raw / repetition, raw * repetition)
        logits = tl.where((marks & SEEN) != 0, penalised, raw)
        logits += tl.load(offsets_ptr + ids, ids < VOCAB, 0.0)
        words = tl.load(allowed_ptr + (ids >> 5), ids < VOCAB, 0)
        is_allowed = ((words >> (ids & 31)) & 1) != 0
        logits = tl.where(is_allowed & ((marks & banned) == 0), logits, -INF)
    return raw, logits


@triton.jit
def top_and_mass(logits, coldness):
    top = tl.maximum(tl.max(logits), LOWEST)
    return top, tl.sum(tl.exp((logits - top) * coldness))


@triton.jit
def split_at(source, pivot, VOCAB: tl.constexpr, CHUNKS: tl.constexpr):
    """How many logits reach `pivot`, the least of those, and the greatest of the others."""
    count = tl.zeros([CHUNK], tl.int32)
    least = tl.full([CHUNK], INF, tl.float32)
    greatest = tl.full([CHUNK], -INF, tl.float32)
    for chunk in tl.range(CHUNKS, num_stages=3):
        _, logits = read_chunk(source, chunk, VOCAB)
        reaches = logits >= pivot
        count += reaches.to(tl.int32)
        least = tl.minimum(least, tl.where(reaches, logits, INF))
        greatest = tl.maximum(greatest, tl.where(reaches, -INF, logits))
    return tl.sum(count), tl.min(least), tl.max(greatest)


@triton.jit
def kth_largest(source, k, top, VOCAB: tl.constexpr, CHUNKS: tl.constexpr):
    """Bisect. Both ends snap to real logits, so each pass rules out at least one value."""
    count, low, _ = split_at(source, LOWEST, VOCAB, CHUNKS)
    high = top
    while (count > k) & (low < high):
        middle = low / 2 + high / 2
        reached, least, greatest = split_at(
            source, tl.where(middle > low, middle, high), VOCAB, CHUNKS
        )
        count = tl.where(reached >= k, reached, count)
        low = tl.where(reached >= k, least, low)
        high = tl.where(reached >= k, high, greatest)
    return low


@triton.jit
def chunk_masses(source, least, rejected, top, coldness, chunks, VOCAB: tl.constexpr, CHUNKS):
    """Each chunk's mass, over the logits that reach `least` and exceed `rejected`."""
    masses = tl.zeros(chunks.shape, tl.float32)
    for chunk in tl.range(CHUNKS, num_stages=3):
        _, logits = read_chunk(source, chunk, VOCAB)
        kept = (logits >= least) & (logits > rejected)
        mass = tl.sum(tl.where(kept, tl.exp((logits - top) * coldness), 0.0))
        masses = tl.where(chunks == chunk, mass, masses)
    return masses
