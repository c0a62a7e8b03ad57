"""Checks a sample's text for stop strings, token by token."""

from bisect import bisect_left
from collections.abc import Sequence

from sidecar.text.detokenizer import UNFINISHED, Decode, Detokenizer


class StopChecker:
    """Called with each new token, it returns the stop string that the token completes, if any."""

    def __init__(self, decode: Decode, prompt: Sequence[int], stops: Sequence[str]) -> None:
        self._detokenizer = Detokenizer(decode, prompt)
        self._stops = tuple(stops)
        self._longest = max(map(len, stops))

    def __call__(self, token: int) -> str | None:
        source = self._detokenizer
        source.text = source.text[-self._longest :]
        num_seen = len(source.text) + len(source.pending.rstrip(UNFINISHED))
        source.extend([token])
        found = first_new_stop(source.whole, num_seen, self._stops)
        return found[0] if found else None


def first_new_stop(text: str, num_seen: int, stops: tuple[str, ...]) -> tuple[str, int] | None:
    """The stop that ends first after the first `num_seen` characters, and where it starts."""
    for end in range(num_seen + 1, len(text) + 1):
        if text.endswith(stops, 0, end):
            stop = next(each for each in stops if text.endswith(each, 0, end))
            return stop, end - len(stop)
    return None


class PartialStop:
    """Finds the ending that a stream must hold back, as it may yet become a stop string."""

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
