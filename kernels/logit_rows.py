"""Triton functions that read one row of logits, as its request slot adjusts them."""

import torch
import triton
import triton.language as tl

from sidecar.kernels import sampling_state
from sidecar.kernels.sampling_state import SamplingState, Settings

CHUNK = tl.constexpr(sampling_state.CHUNK)
RUN = tl.constexpr(128)  # adjacent tokens, which are read together or not at all
RUNS_PER_CHUNK = tl.constexpr(CHUNK.value // RUN.value)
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
def open_row(inputs, VOCAB):
    """This program's request slot, settings and inverse temperature, and what `read_runs` needs."""
    logits_ptr, req_slots_ptr, positions_ptr, settings_ptr, offsets_ptr, marks_ptr, allowed_ptr = (
        inputs
    )
    row = tl.program_id(0).to(tl.int64)
    req_slot = tl.load(req_slots_ptr + row).to(tl.int64)
    settings_ptr += req_slot * NUM_SETTINGS
    temperature = tl.load(settings_ptr + TEMPERATURE)
    is_early = tl.load(positions_ptr + row) < tl.load(settings_ptr + MIN_POSITION)
    source = (
        logits_ptr + row * VOCAB, offsets_ptr + req_slot * VOCAB, marks_ptr + req_slot * VOCAB,
        tl.load(settings_ptr + IS_ADJUSTED) > 0, tl.load(settings_ptr + REPETITION),
        tl.where(is_early, STOP, 0), allowed_ptr + req_slot * ((VOCAB + 31) // 32),
    )  # fmt: skip
    return req_slot, settings_ptr, 1 / tl.where(temperature > 0, temperature, 1.0), source


def row_inputs(
    logits: torch.Tensor, req_slots: torch.Tensor, positions: torch.Tensor, state: SamplingState
) -> tuple[torch.Tensor, ...]:
    """What `open_row` takes."""
    return logits, req_slots, positions, state.settings, state.offsets, state.marks, state.allowed


@triton.jit
def read_runs(source, runs, VOCAB: tl.constexpr):
    """`[run, token]` logits as the model gave them, and after penalties, bias and bans."""
    logits_ptr, offsets_ptr, marks_ptr, is_adjusted, repetition, banned, allowed_ptr = source
    ids = runs[:, None] * RUN + tl.arange(0, RUN)[None, :]
    raw = tl.load(logits_ptr + ids, ids < VOCAB, -INF).to(tl.float32)
    logits = raw
    if is_adjusted:
        marks = tl.load(marks_ptr + ids, ids < VOCAB, 0)
        penalised = tl.where(raw > 0, raw / repetition, raw * repetition)
        logits = tl.where((marks & SEEN) != 0, penalised, raw)
        logits += tl.load(offsets_ptr + ids, ids < VOCAB, 0.0)
        places = runs[:, None] * (RUN // 32) + tl.arange(0, RUN // 32)[None, :]
        words = tl.load(allowed_ptr + places, places * 32 < VOCAB, 0)
        bits = tl.reshape(words[:, :, None] >> tl.arange(0, 32)[None, None, :], ids.shape)
        logits = tl.where(((bits & 1) != 0) & ((marks & banned) == 0), logits, -INF)
    return raw, logits


@triton.jit
def read_chunk(source, chunk, VOCAB: tl.constexpr):
    raw, logits = read_runs(source, tl.arange(0, RUNS_PER_CHUNK) + chunk * RUNS_PER_CHUNK, VOCAB)
    return tl.reshape(raw, [CHUNK]), tl.reshape(logits, [CHUNK])


@triton.jit
def top_and_mass(logits, inv_temperature):
    top = tl.maximum(tl.max(logits), LOWEST)
    return top, tl.sum(tl.exp((logits - top) * inv_temperature))


@triton.jit
def add_chunk(top, mass, logits, inv_temperature):
    chunk_top, chunk_mass = top_and_mass(logits, inv_temperature)
    new_top = tl.maximum(top, chunk_top)
    mass *= tl.exp((top - new_top) * inv_temperature)
    return new_top, mass + chunk_mass * tl.exp((chunk_top - new_top) * inv_temperature)
