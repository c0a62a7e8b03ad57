"""Text from a growing list of tokens, and the stop strings in it."""

import os
from bisect import bisect_left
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
        self._stops = tuple(stops)
        self._longest = max(map(len, stops))

    def __call__(self, token: int) -> str | None:
        source = self._detokenizer
        source.text = source.text[-self._longest :]
        num_seen = len(source.text) + len(source.pending.rstrip(UNFINISHED))
        source.extend([token])
        found = first_new_stop(source.text + source.pending, num_seen, self._stops)
        return found[0] if found else None


def first_new_stop(text: str, num_seen: int, stops: tuple[str, ...]) -> tuple[str, int] | None:
    """The stop that ends first after the first `num_seen` characters, and where it starts."""
    for end in range(num_seen + 1, len(text) + 1):
        if text.endswith(stops, 0, end):
            stop = next(each for each in stops if text.endswith(each, 0, end))
            return stop, end - len(stop)
    return None


class PartialStop:
    """Finds the ending of a growing text that may yet become a stop string, and be trimmed."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._longest = sorted(stops), max(map(len, stops), default=0)
        self._start = 0  # what cannot start a stop now never will, so each place is tried once

    def start_in(self, text: str) -> int:
        self._start = max(self._start, len(text) - self._longest)
        while self._start < len(text) and not self._starts_a_stop(text[self._start :]):
            self._start += 1
        return self._start

    def _starts_a_stop(self, ending: str) -> bool:
        place = bisect_left(self._stops, ending)
        return place < len(self._stops) and self._stops[place].startswith(ending)
