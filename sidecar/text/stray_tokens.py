"""Refuses prompts with tokens that are there by mistake, which the model would silently read."""

import threading
import zlib
from array import array
from collections import OrderedDict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from sidecar.errors import RequestError
from sidecar.protocol.generate import EngineRequest
from sidecar.text.tokenizer import Tokenizer

_REMEMBERED_PREFIXES = 2**17
_START_TOKENS = 8  # by which a sample with an odd start is known again


class StrayTokens:
    """Finds padding, a second BOS, and placeholders whose images were forgotten.

    A model may sample any of these. So it remembers where this engine did, and lets those pass.
    """

    def __init__(
        self,
        tokenizer: Tokenizer | None,
        hf_config: Any,
        eos_ids: frozenset[int],
        placeholders: Collection[int],
    ) -> None:
        starts = _ids(getattr(hf_config, "bos_token_id", None))
        pads = _ids(getattr(hf_config, "pad_token_id", None))
        self._bos_ids, ordinary = starts, set[int]()
        if tokenizer:
            self._bos_ids = _ids([tokenizer.bos_id, tokenizer.cls_id])
            # People pad with the EOS, but not where it also separates the texts of a pair.
            pads |= _ids(tokenizer.pad_id) | (_ids(tokenizer.eos_id) - _ids(tokenizer.sep_id))
            ordinary = {pad for pad in pads if tokenizer.is_text(pad)}
        # One pad token is no sign of padding where it has another meaning too. A chat that is cut
        # from the left may start with a turn's EOS.
        meaningful = starts | self._bos_ids | ordinary | eos_ids
        self._shortest_runs = {pad: 1 + (pad in meaningful) for pad in pads}
        self._placeholders = frozenset(placeholders)
        self._watched = self._placeholders | pads
        self._sampled: OrderedDict[tuple[int, int], None] = OrderedDict()  # by length and checksum
        self._lock = threading.Lock()

    def check(self, engine_requests: Sequence[EngineRequest], inherited: Mapping[str, int]) -> None:
        """`inherited` has, by rid, how many of a prompt's tokens come from its session."""
        distinct = {(id(each.prompt), id(each.images)): each for each in engine_requests}
        for each in distinct.values():
            if each.embeds is None and (problem := self._problem(each, inherited.get(each.rid, 0))):
                raise RequestError(
                    f"{problem}. If these tokens are meant, pass verbatim=True", "prompt"
                )

    def remember(self, engine_request: EngineRequest, output: list[int]) -> None:
        prompt = engine_request.prompt_ids
        if not prompt or (len(prompt) > 1 and self._watched.isdisjoint(output)):
            return
        row = prompt + array("i", output)
        ends = {
            end
            for end, token in enumerate(output, len(prompt) + 1)
            if self._is_padding_before(row, end)
            or (token in self._placeholders and not engine_request.images)
        }
        if len(prompt) == 1 and self._bad_start(row):
            ends.add(min(len(row), _START_TOKENS))
        start = checksum = 0
        with self._lock:
            for end in sorted(ends):
                start, checksum = end, zlib.crc32(row[start:end], checksum)
                self._sampled[end, checksum] = None
                if len(self._sampled) > _REMEMBERED_PREFIXES:
                    self._sampled.popitem(last=False)

    def _problem(self, engine_request: EngineRequest, inherited: int) -> str | None:
        row = engine_request.prompt
        if 0 < inherited < len(row) and self._is_padding_at(row, inherited):
            return f"a turn is padded with {row[inherited]} at its start; take the padding off"
        if (problem := self._bad_start(row)) and not any(
            self._was_sampled(row[:end]) for end in range(2, _START_TOKENS + 1)
        ):
            return problem
        # What follows a token does not change its logprob.
        is_harmless = engine_request.logprobs and engine_request.params.max_new_tokens == 0
        if self._is_padding_before(row, len(row)) and not (is_harmless or self._was_sampled(row)):
            return f"a sequence is padded with {row[-1]} at its end; take the padding off"
        if self._placeholders and not engine_request.images:
            places = np.flatnonzero(np.isin(row, [*self._placeholders]))
            if len(places) and not self._was_sampled(row[: places[-1] + 1]):
                return "a prompt has placeholders for images, but no image_data or video_data"
        return None

    def _bad_start(self, row: array) -> str | None:
        first = row[0]
        if self._is_padding_at(row, 0):
            also = ", or has two BOS tokens" if first in self._bos_ids else ""
            return f"a sequence is padded with {first} at its start{also}; take the padding off"
        if first in self._bos_ids and len(row) > 2 and row[1] == row[2] in self._shortest_runs:
            return f"a text is padded with {row[1]} at its start; take the padding off"
        if first in self._bos_ids and row[:2].count(first) == 2:
            return (
                "a sequence starts with two BOS tokens, as when a tokenizer adds its own to a chat "
                "template's; pass input_ids, made with add_special_tokens=False"
            )
        return None

    def _is_padding_at(self, row: array, start: int) -> bool:
        length = self._shortest_runs.get(row[start], 0)
        return length > 0 and row[start : start + length].count(row[start]) == length

    def _is_padding_before(self, row: array, end: int) -> bool:
        length = self._shortest_runs.get(row[end - 1], 0)
        return 0 < length <= end and row[end - length : end].count(row[end - 1]) == length

    def _was_sampled(self, prefix: array) -> bool:
        return (len(prefix), zlib.crc32(prefix)) in self._sampled


def _ids(given: Any) -> set[int]:
    return {each for each in (given if isinstance(given, list) else [given]) if each is not None}
