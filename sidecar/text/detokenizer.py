"""Text from a growing list of tokens, and the stop strings in it."""

import os
from collections.abc import Callable, Sequence

Decode = Callable[[list[int]], str]

_CONTEXT_TOKENS = 5
UNFINISHED = "\ufffd"  # what the first bytes of a character decode to
_MAX_PENDING_TOKENS = 32


class Detokenizer:
    """Decodes new tokens after the few before them, which decide on spaces and characters.

    `text` only ever grows. `pending` follows it, and may still change.
    """

    def __init__(self, decode: Decode, prompt: Sequence[int]) -> None:
        self.text = ""
        self.pending = ""
        self._decode = decode
        self._context = list(prompt[-_CONTEXT_TOKENS:])
        self._context_text = decode(self._context)
        self._unsettled: list[int] = []

    def extend(self, tokens: Sequence[int]) -> None:
        self._unsettled += tokens
        whole = self._decode(self._context + self._unsettled)
        if whole.startswith(self._context_text):
            self.pending = whole[len(self._context_text) :]
        elif self._context_text.endswith(UNFINISHED):  # the prompt ends within a character
            self.pending = whole[len(os.path.commonprefix([whole, self._context_text])) :]
        else:  # byte fallback lets a stray byte spoil the characters before it
            self.pending = self._decode(self._unsettled)
        if not self.pending:  # skipped tokens make no context
            return
        if not self.pending.endswith(UNFINISHED):
            self._settle(len(self._unsettled), self.pending)
        elif len(self._unsettled) > _MAX_PENDING_TOKENS:
            self._settle_garbage(whole)

    def _settle(self, count: int, text: str) -> None:
        self.text += text
        self.pending = self.pending[len(text) :]
        self._context, self._unsettled = self._unsettled[:count], self._unsettled[count:]
        self._context_text = self._decode(self._context)

    def _settle_garbage(self, whole: str) -> None:
        """Invalid bytes never become a character, and decoding them again each step is slow."""
        count = len(self._unsettled) - _CONTEXT_TOKENS
        older = self._decode(self._context + self._unsettled[:count])
        if whole.startswith(older):
            self._settle(count, self.pending[: len(self.pending) - len(whole) + len(older)])


class StopWatcher:
    """Called with each token, it returns the stop string that the token completes, if any."""

    def __init__(self, decode: Decode, prompt: Sequence[int], stops: Sequence[str]) -> None:
        self._detokenizer = Detokenizer(decode, prompt)
        self._stops = stops
        self._longest = max(map(len, stops))

    def __call__(self, token: int) -> str | None:
        source = self._detokenizer
        source.text = source.text[-self._longest :]
        before = source.text + source.pending
        source.extend([token])
        text = source.text + source.pending
        ends = {
            stop: start + len(stop)
            for stop in self._stops
            if (start := find_new(text, stop, before)) >= 0
        }
        return min(ends, key=ends.__getitem__, default=None)


def find_new(text: str, stop: str, before: str) -> int:
    """Where `stop` first starts, among the places that the text `before` did not have yet."""
    num_seen = len(before.rstrip(UNFINISHED))
    return text.find(stop, max(num_seen - len(stop) + 1, 0))


def without_partial_stop(text: str, stops: Sequence[str]) -> str:
    """Hold back an ending that may still grow into a stop string, and be trimmed."""
    longest = max(map(len, stops), default=0)
    for start in range(max(len(text) - longest + 1, 0), len(text)):
        if any(stop.startswith(text[start:]) for stop in stops):
            return text[:start]
    return text
