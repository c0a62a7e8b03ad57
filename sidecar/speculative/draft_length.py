"""How many tokens to draft: the number that makes the most tokens a second, by measurement."""

import math
import statistics
from collections import defaultdict, deque

import numpy as np

from sidecar.speculative.drafts import Draft

_TRIALS_REMEMBERED = 400
_DOUBTS = 6  # imagined trials that failed, so that one lucky hit counts for little
_LEAST_GAIN = 1.05
_LEAST_TIMINGS, _MOST_TIMINGS = 3, 9
# A step grows with its context, and what was once slow may since have been compiled.
_PLAIN_STEPS_VALID, _DRAFTING_STEPS_VALID = 300, 1500
_GUESSED_OVERHEAD = 0.1  # of a step, since the host can no longer work ahead of the device


class Acceptance:
    """Tracks how often a draft has a first, second, ... node, and how often that is accepted."""

    def __init__(self, max_nodes: int) -> None:
        self._counts, self._trials = np.zeros((2, max_nodes)), 0.0

    def record(self, draft: Draft, path: list[int]) -> None:
        kept = 1 - 1 / _TRIALS_REMEMBERED
        self._counts *= kept
        self._trials = self._trials * kept + 1
        self._counts[0, : len(draft.tokens)] += 1
        self._counts[1, [node - 1 for node in path]] += 1

    def expected(self) -> np.ndarray:
        """Drafted and accepted tokens of one request, if drafts are cut to 1, 2, ... nodes."""
        return self._counts.cumsum(1) / (self._trials + _DOUBTS)


class DraftLengthTuner:
    """Chooses the size of each step's drafts, from their acceptance and the steps' times.

    `free_rows` is about how many rows take as long to compute as the weights take to read.
    """

    def __init__(self, max_nodes: int, max_rows: int, free_rows: int) -> None:
        self.acceptance = Acceptance(max_nodes)
        self._max_rows, self._free_rows = max_rows, free_rows
        self._now = 0  # in steps
        # By the class of rows and the size of drafts: seconds for 0, and else times a plain step.
        self._timings: dict[tuple[int, int], deque[tuple[int, float]]] = defaultdict(
            lambda: deque(maxlen=_MOST_TIMINGS)
        )

    def choose(self, rows: int) -> int:
        """The most nodes in each draft of the next step, or 0."""
        drafted, accepted = self.acceptance.expected()
        if 1 + accepted[-1] < _LEAST_GAIN or self._measured(rows, 0) is None:
            return 0
        guesses = _GUESSED_OVERHEAD + drafted * rows / (rows + self._free_rows)
        costs = np.array([self._measured(rows, size + 1) or np.nan for size in range(len(drafted))])
        if (is_known := ~np.isnan(costs)).any():  # the guesses are as far off for other sizes
            guesses *= max((costs - 1)[is_known].sum() / guesses[is_known].sum(), 0)
        gains = (1 + accepted) / np.where(is_known, costs, 1 + guesses)
        gains[rows * (1 + drafted) > self._max_rows] = 0
        if gains.max() < _LEAST_GAIN:
            return 0
        return 1 + int(np.argmax(gains >= 0.99 * gains.max()))

    def record(self, rows: int, size: int, seconds: float) -> None:
        self._now += 1
        if unit := self._measured(rows, 0) if size else 1.0:
            self._timings[_class_of(rows), size].append((self._now, seconds / unit))

    def _measured(self, rows: int, size: int) -> float | None:
        """A median, as a step may have waited for anything."""
        since = self._now - (_DRAFTING_STEPS_VALID if size else _PLAIN_STEPS_VALID)
        recent = [each for when, each in self._timings[_class_of(rows), size] if when > since]
        return statistics.median(recent) if len(recent) >= _LEAST_TIMINGS else None


def _class_of(rows: int) -> int:
    return round(2 * math.log2(rows))
