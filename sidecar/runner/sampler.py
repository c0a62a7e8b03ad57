"""The requests' sampling settings and penalties, on the device."""

from collections import Counter
from collections.abc import Iterable

import numpy as np
import torch

from sidecar.kernels.sampling_state import GENERATED, SEEN, STOP, SamplingState, Settings, words_for
from sidecar.memory.region import Region
from sidecar.runner.transfer import to_device
from sidecar.scheduler.request import Request


def state_bytes_per_req_slot(vocab_size: int) -> int:
    return 5 * vocab_size + 4 * words_for(vocab_size)


class Sampler:
    """Fills in a request's state when it starts to decode. The kernel then keeps it current."""

    def __init__(
        self, num_req_slots: int, num_draft_req_slots: int, vocab_size: int, region: Region
    ) -> None:
        self.spare_req_slot = num_req_slots  # for padding rows
        self.first_draft_req_slot = num_req_slots + 1  # these hold only a drafted token
        self._device = region.device
        self._vocab_size = vocab_size
        rows = num_req_slots + 1
        self.state = SamplingState(
            settings=region.empty(rows, len(Settings._fields), dtype=torch.float32),
            keys=region.empty(rows, dtype=torch.int64),
            last_tokens=region.empty(rows + num_draft_req_slots, dtype=torch.int32),
            offsets=region.empty(rows, vocab_size, dtype=torch.float32),
            marks=region.empty(rows, vocab_size, dtype=torch.uint8),
            allowed=region.empty(rows, words_for(vocab_size), dtype=torch.int32),
        )
        self.reset()

    def reset(self) -> None:
        """Fresh memory holds garbage. Only the spare request slot is read before it is filled."""
        self.state.last_tokens.zero_()
        self.state.settings.zero_()

    def start(self, requests: list[Request]) -> None:
        """Start from each request's tokens so far, which after a preemption include its output."""
        settings = [_settings(request) for request in requests]
        req_slots = self._ints([request.req_slot for request in requests])
        self.state.settings[req_slots] = to_device(np.array(settings, np.float32), self._device)
        self.state.keys[req_slots] = self._ints([request.noise_key for request in requests])
        adjusted = [each for each, row in zip(requests, settings, strict=True) if row.is_adjusted]
        if adjusted:
            self._fill_tables(adjusted)

    def _fill_tables(self, requests: list[Request]) -> None:
        cells: dict[int, list[int]] = {SEEN: [], GENERATED: [], STOP: []}
        offsets: dict[int, float] = {}
        for request in requests:
            params, row = request.params, request.req_slot * self._vocab_size
            counts = Counter(request.tokens[request.prompt_len :])
            cells[GENERATED] += [row + token for token in counts]
            if params.repetition_penalty != 1:
                seen = set(request.known_tokens)  # an image's placeholder may have no logit
                cells[SEEN] += [row + token for token in seen if token < self._vocab_size]
            if params.min_new_tokens:
                cells[STOP] += [row + token for token in params.stop_token_ids]
            offsets |= {row + token: bias for token, bias in params.logit_bias.items()}
            later = np.float32(params.frequency_penalty)
            first = later + np.float32(params.presence_penalty)
            for token, count in counts.items():  # one charge at a time, to round as the kernel did
                terms = [offsets.get(row + token, 0.0), first, *[later] * (count - 1)]
                offsets[row + token] = np.subtract.reduce(np.array(terms, np.float32))

        req_slots = self._ints([request.req_slot for request in requests])
        self.state.allowed.index_fill_(0, req_slots, -1)
        marks = self.state.marks.index_fill_(0, req_slots, 0).view(-1)
        for bit, marked in cells.items():
            marks[self._ints(marked)] |= bit
        values = to_device(np.fromiter(offsets.values(), np.float32), self._device)
        self.state.offsets.index_fill_(0, req_slots, 0).view(-1)[self._ints(offsets)] = values

    def _ints(self, values: Iterable[int]) -> torch.Tensor:
        return to_device(np.fromiter(values, np.int64), self._device)


def _settings(request: Request) -> Settings:
    params = request.params
    bans_stops = params.min_new_tokens and params.stop_token_ids
    return Settings(
        params.temperature,
        max(params.top_k, 0),
        params.top_p,
        params.min_p,
        params.repetition_penalty,
        params.frequency_penalty,
        params.presence_penalty,
        min_position=min(request.prompt_len - 1 + params.min_new_tokens, request.max_len),
        is_adjusted=bool(
            params.has_penalties or params.logit_bias or bans_stops or request.matcher
        ),
    )
