"""`sampling`, `scoring` and `nucleus` in torch. With the same noise, they draw the same tokens."""

import math

import torch
from torch.nn import functional

from sidecar.kernels.sampling_state import (
    CHUNK,
    GENERATED,
    GOLDEN,
    MIX_1,
    MIX_2,
    SEEN,
    STOP,
    SamplingState,
    Settings,
)


def sample(
    logits: torch.Tensor,
    req_slots: torch.Tensor,
    positions: torch.Tensor,
    state: SamplingState,
    out: torch.Tensor,
) -> None:
    settings = [Settings(*row) for row in state.settings[req_slots].tolist()]
    temperatures = out.new_tensor([row.temperature for row in settings])
    scales = temperatures.masked_fill(temperatures == 0, 1.0)[:, None]
    adjusted = logits.to(torch.float32, copy=True)
    logprobs = (adjusted / scales).log_softmax(1)
    rows = list(zip(req_slots.tolist(), positions.tolist(), settings, strict=True))
    for row_logits, (req_slot, position, setting) in zip(adjusted, rows, strict=True):
        if setting.is_adjusted:
            _adjust(row_logits, state, req_slot, position, setting)

    tops, tokens = adjusted.max(1)
    is_finite = tops.isfinite() & ~logprobs[:, 0].isnan()
    drawn = (is_finite & (temperatures > 0)).nonzero()[:, 0]
    if len(drawn):
        scores = ((adjusted - tops[:, None]) / scales)[drawn]
        keys = _mix(state.keys[req_slots], positions.long())[drawn]
        tokens[drawn] = _draw_truncated(scores, keys, [settings[row] for row in drawn.tolist()])
    tokens *= is_finite

    out[:, 0] = tokens
    out[:, 1] = logprobs.gather(1, tokens[:, None])[:, 0].masked_fill(~is_finite, math.nan)
    state.last_tokens[req_slots] = tokens.int()
    for token, (req_slot, _, setting) in zip(tokens.tolist(), rows, strict=True):
        if setting.is_adjusted:
            is_first = not state.marks[req_slot, token] & GENERATED
            charge = setting.frequency_penalty + is_first * setting.presence_penalty
            state.offsets[req_slot, token] -= charge
            state.marks[req_slot, token] |= SEEN | GENERATED


def sample_each_alone(
    logits: torch.Tensor,
    req_slots: torch.Tensor,
    positions: torch.Tensor,
    state: SamplingState,
    out: torch.Tensor,
) -> None:
    for row in range(len(logits)):
        sample(logits[row, None], req_slots[row, None], positions[row, None], state, out[row, None])


def score(logits: torch.Tensor, temperatures: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    rows = zip(logits, temperatures, tokens, strict=True)
    return torch.stack([(row.float() / scale).log_softmax(0)[token] for row, scale, token in rows])


def rescore(
    logits: torch.Tensor, req_slots: torch.Tensor, state: SamplingState, samples: torch.Tensor
) -> None:
    scales = [Settings(*row).temperature or 1.0 for row in state.settings[req_slots].tolist()]
    tokens, drawn = samples.unbind(1)
    scores = score(logits, samples.new_tensor(scales), tokens.long())
    drawn.copy_(torch.where(drawn.isnan(), drawn, scores))


def nucleus(
    logits: torch.Tensor, req_slots: torch.Tensor, positions: torch.Tensor, state: SamplingState
) -> tuple[torch.Tensor, torch.Tensor]:
    words, log_shares = [], []
    for raw, req_slot, position in zip(
        logits.float(), req_slots.tolist(), positions.tolist(), strict=True
    ):
        setting, adjusted = Settings(*state.settings[req_slot].tolist()), raw.clone()
        if setting.is_adjusted:
            _adjust(adjusted, state, req_slot, position, setting)
        is_kept = (adjusted >= _least_kept(adjusted, setting)) & (adjusted > -math.inf)
        log_shares.append((raw / (setting.temperature or 1.0)).log_softmax(0)[is_kept].logsumexp(0))
        bits = functional.pad(is_kept.int(), (0, -len(raw) % 32)).view(-1, 32)
        words.append((bits << torch.arange(32, device=raw.device)).sum(1).int())
    return torch.stack(words), torch.stack(log_shares)


def _least_kept(logits: torch.Tensor, setting: Settings) -> torch.Tensor:
    ranked = logits.sort(descending=True).values
    if setting.temperature == 0 or not ranked[0].isfinite():
        return ranked[0]
    if 0 < setting.top_k < len(ranked):
        ranked = ranked[ranked >= ranked[int(setting.top_k) - 1]]
    weights = ((ranked - ranked[0]).double() / setting.temperature).exp()
    is_kept = weights >= setting.min_p
    if setting.top_p < 1:
        is_kept &= weights.cumsum(0) - weights < setting.top_p * weights.sum()
    return ranked[max(int(is_kept.sum()), 1) - 1]


def _adjust(
    logits: torch.Tensor, state: SamplingState, req_slot: int, position: int, setting: Settings
) -> None:
    offsets, marks = state.offsets[req_slot], state.marks[req_slot]
    penalty = setting.repetition_penalty
    penalised = torch.where(logits > 0, logits / penalty, logits * penalty)
    logits.copy_(torch.where((marks & SEEN) != 0, penalised, logits) + offsets)
    if position < setting.min_position:
        logits.masked_fill_((marks & STOP) != 0, -math.inf)
    bits = state.allowed[req_slot, :, None] >> torch.arange(32, device=logits.device) & 1
    logits.masked_fill_(bits.flatten()[: len(logits)] == 0, -math.inf)


def _draw_truncated(
    scores: torch.Tensor, keys: torch.Tensor, settings: list[Settings]
) -> torch.Tensor:
    """Draw from log-weights whose maximum is 0, after top-k, top-p and min-p in that order."""
    vocab = scores.shape[1]
    nuclei = scores.new_full((len(scores),), math.inf)
    for index, (row, setting) in enumerate(zip(scores, settings, strict=True)):
        if 0 < setting.top_k < vocab:
            row.masked_fill_(row < row.topk(int(setting.top_k)).values[-1], -math.inf)
        if setting.top_p < 1:
            nuclei[index] = setting.top_p * row.exp().sum()
        if setting.min_p > 0:
            row.masked_fill_(row < math.log(setting.min_p), -math.inf)

    tokens = _draw(scores, keys)
    open_rows = nuclei.isfinite().nonzero()[:, 0]
    while len(open_rows):
        rest = scores[open_rows]
        rest.masked_fill_(rest <= rest.gather(1, tokens[open_rows, None]), -math.inf)
        mass = rest.exp().sum(1)
        is_rejected = (mass >= nuclei[open_rows]) & (mass > 0)
        open_rows = open_rows[is_rejected]
        keys = _mix(keys, keys.new_tensor(vocab + math.ceil(vocab / CHUNK)))
        tokens[open_rows] = _draw(rest[is_rejected], keys[open_rows])
    return tokens


def _draw(scores: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    rows, vocab = scores.shape
    width = min(CHUNK, vocab)
    chunked = functional.pad(scores, (0, -vocab % width), value=-math.inf).unflatten(1, (-1, width))
    chunks, within = (torch.arange(size, device=scores.device) for size in chunked.shape[1:])
    chunk = (chunked.exp().sum(2).log() + _gumbel(keys, vocab + chunks)).argmax(1)
    candidates = chunked[torch.arange(rows, device=scores.device), chunk]
    return chunk * CHUNK + (candidates + _gumbel(keys, chunk[:, None] * CHUNK + within)).argmax(1)


def _gumbel(keys: torch.Tensor, counters: torch.Tensor) -> torch.Tensor:
    uniform = (_shift_right(_mix(keys[:, None], counters), 32).float() + 0.5) * 2.0**-32
    return -(-torch.log1p(-uniform.clamp(max=1 - 2.0**-24))).log()


def _mix(keys: torch.Tensor, counters: torch.Tensor) -> torch.Tensor:
    """splitmix64, in int64 because torch has no arithmetic on uint64."""
    x = keys + counters * (GOLDEN - 2**64)
    x = (x ^ _shift_right(x, 30)) * (MIX_1 - 2**64)
    x = (x ^ _shift_right(x, 27)) * (MIX_2 - 2**64)
    return x ^ _shift_right(x, 31)


def _shift_right(x: torch.Tensor, bits: int) -> torch.Tensor:
    return (x >> bits) & (2 ** (64 - bits) - 1)
