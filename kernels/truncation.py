"""Triton functions that find and weigh the likeliest logits of a row, without reading all of it.

A row is cut into runs, and a first pass notes each run's top logit. What reaches a threshold lies
in the runs whose tops do, so later passes read only a shortlist of runs.
"""

import torch
import triton
import triton.language as tl

from sidecar.kernels.logit_rows import INF, LOWEST, RUN, RUNS_PER_CHUNK, read_runs

_BATCH = tl.constexpr(128)  # runs that are read at once; a pass is bound by the wait for each batch
_NOTES = tl.constexpr(3)  # for each run: its top, a place in the shortlist, and its mass


def new_notes(logits: torch.Tensor, block_chunks: int) -> torch.Tensor:
    size = _NOTES.value * block_chunks * RUNS_PER_CHUNK.value
    return logits.new_empty(len(logits), size, dtype=torch.float32)


@triton.jit
def open_notes(notes_ptr, BLOCK_CHUNKS: tl.constexpr):
    RUNS: tl.constexpr = BLOCK_CHUNKS * RUNS_PER_CHUNK
    tops_ptr = notes_ptr + tl.program_id(0).to(tl.int64) * _NOTES * RUNS
    return tops_ptr, tops_ptr + RUNS, tops_ptr + 2 * RUNS


@triton.jit
def note_tops(notes, chunk, logits):
    tops = tl.max(tl.reshape(logits, [RUNS_PER_CHUNK, RUN]), 1)
    tl.store(notes[0] + chunk * RUNS_PER_CHUNK + tl.arange(0, RUNS_PER_CHUNK), tops)


@triton.jit
def load_tops(notes, CHUNKS: tl.constexpr, BLOCK_CHUNKS: tl.constexpr):
    runs = tl.arange(0, BLOCK_CHUNKS * RUNS_PER_CHUNK)
    return tl.load(notes[0] + runs, runs < CHUNKS * RUNS_PER_CHUNK, -INF)


@triton.jit
def shortlist(notes, is_listed):
    """Write down the runs for the next passes, and return their number."""
    runs, counts = tl.arange(0, is_listed.shape[0]), is_listed.to(tl.int32)
    tl.debug_barrier()
    tl.store(notes[1] + tl.cumsum(counts) - 1, runs.to(tl.float32), is_listed)
    tl.debug_barrier()
    return tl.sum(counts)


@triton.jit
def _read_listed(source, notes, first, num_listed, VOCAB: tl.constexpr):
    places = first + tl.arange(0, _BATCH)
    runs = tl.load(notes[1] + places, places < num_listed, VOCAB // RUN + 1).to(tl.int32)
    return runs, places < num_listed, read_runs(source, runs, VOCAB)[1]


@triton.jit
def split_at(source, notes, num_listed, pivot, top, inv_temperature, VOCAB: tl.constexpr):
    """Of the listed logits that reach `pivot`: the count, the mass and the least. Then the
    greatest of the others."""
    count, mass = tl.zeros([_BATCH], tl.int32), tl.zeros([_BATCH], tl.float32)
    least, greatest = tl.full([_BATCH], INF, tl.float32), tl.full([_BATCH], -INF, tl.float32)
    for first in range(0, num_listed, _BATCH):
        _, _, logits = _read_listed(source, notes, first, num_listed, VOCAB)
        reaches = logits >= pivot
        count += tl.sum(reaches.to(tl.int32), 1)
        mass += tl.sum(tl.where(reaches, tl.exp((logits - top) * inv_temperature), 0.0), 1)
        least = tl.minimum(least, tl.min(tl.where(reaches, logits, INF), 1))
        greatest = tl.maximum(greatest, tl.max(tl.where(reaches, -INF, logits), 1))
    return tl.sum(count), tl.sum(mass), tl.min(least), tl.max(greatest)


@triton.jit
def _floor_of_top_k(tops, k, top):
    """A logit that the tops of at least `k` runs reach, if so many are finite."""
    # Distances are not negative, so their bits order them. The high bits are enough for a floor.
    distances = (top - tops).to(tl.int32, bitcast=True) >> 15
    reach = tl.zeros([], tl.int32)
    for bit in range(16):
        further = reach | (0x8000 >> bit)
        reach = tl.where(tl.sum((distances < further).to(tl.int32)) < k, further, reach)
    return tl.maximum(tl.min(tl.where(distances <= reach, tops, INF)), LOWEST)


@triton.jit
def kth_largest(source, notes, tops, k, top, VOCAB: tl.constexpr):
    """Bisect. Both ends snap to real logits, so each pass rules out at least one value."""
    floor = tl.where(k <= tops.shape[0], _floor_of_top_k(tops, k, top), LOWEST)
    num_listed = shortlist(notes, tops >= floor)
    count, _, low, _ = split_at(source, notes, num_listed, floor, top, 1.0, VOCAB)
    high = top
    while (count > k) & (low < high):
        middle = low / 2 + high / 2
        reached, _mass, least, greatest = split_at(
            source, notes, num_listed, tl.where(middle > low, middle, high), top, 1.0, VOCAB
        )
        count = tl.where(reached >= k, reached, count)
        low = tl.where(reached >= k, least, low)
        high = tl.where(reached >= k, high, greatest)
    return low


@triton.jit
def chunk_masses(source, notes, tops, least, rejected, top, inv_temperature, VOCAB: tl.constexpr):
    """Each chunk's mass, over the logits that reach `least` and exceed `rejected`."""
    is_listed = (tops >= least) & (tops > rejected)
    num_listed = shortlist(notes, is_listed)
    for first in range(0, num_listed, _BATCH):
        runs, is_real, logits = _read_listed(source, notes, first, num_listed, VOCAB)
        kept = (logits >= least) & (logits > rejected)
        masses = tl.sum(tl.where(kept, tl.exp((logits - top) * inv_temperature), 0.0), 1)
        tl.store(notes[2] + runs, masses, is_real)
    tl.debug_barrier()
    by_run = tl.load(notes[2] + tl.arange(0, tops.shape[0]), is_listed, 0.0)
    return tl.sum(tl.reshape(by_run, [tops.shape[0] // RUNS_PER_CHUNK, RUNS_PER_CHUNK]), 1)
