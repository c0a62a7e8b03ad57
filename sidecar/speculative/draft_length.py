"""How many tokens to draft: the number that makes the most tokens a second, by measurement."""

import math
import statistics
from collections import defaultdict, deque

import numpy as np

_TRIALS_REMEMBERED = 400
_HOPED_RATE, _HOPED_TRIALS = 0.75, 4  # imagined, so that drafts get their chance
_FIRST_PATIENCE, _LAST_PATIENCE = 128, 1024  # steps without drafts, until they get another
_GAIN_TO_START, _GAIN_TO_GO_ON = 1.08, 1.05  # a start costs a step or more
_LEAST_TIMINGS, _MOST_TIMINGS = 3, 9
# A step grows with its context, and what was once slow may since have been compiled.
_PLAIN_STEPS_VALID, _DRAFTING_STEPS_VALID = 300, 5000
_STEPS_ON_A_GUESS = 64  # in one class of rows, after which it times plain steps to compare
_GUESSED_OVERHEAD = 0.01


class Acceptance:
    """Tracks how often a draft's first, second, ... token is right, if those before it were."""

    def __init__(self, max_size: int) -> None:
        self._depths = np.arange(max_size)[:, None]
        self._trials, self._hits = self._counts = np.zeros((2, max_size))
        self.hope()

    def hope(self) -> None:
        self._counts[:] = 0
        self._trials[0], self._hits[0] = _HOPED_TRIALS, _HOPED_TRIALS * _HOPED_RATE

    def record(self, sizes: np.ndarray, accepted: np.ndarray) -> None:
        self._counts *= math.exp(-np.count_nonzero(sizes) / _TRIALS_REMEMBERED)
        self._trials += ((sizes > self._depths) & (accepted >= self._depths)).sum(1)
        self._hits += (accepted > self._depths).sum(1)

    def expected(self) -> np.ndarray:
        """The tokens that a step makes for a request, if it drafts 1, 2, ... of them."""
        trials, hits = self._counts.tolist()
        rates = [hits[0] / trials[0]]
        for tried, right in zip(trials[1:], hits[1:], strict=True):  # if rare, as the one before
            rates.append((right + _HOPED_TRIALS * rates[-1]) / (tried + _HOPED_TRIALS))
        return 1 + np.cumprod(rates).cumsum()


class DraftLengthTuner:
    """Chooses the size of each step's drafts, from their acceptance and the steps' times.

    `free_rows` is about how many rows take as long to compute as the weights take to read.
    """

    def __init__(self, max_size: int, max_rows: int, free_rows: int) -> None:
        self.acceptance = Acceptance(max_size)
        self._sizes = np.arange(1, max_size + 1)
        self._max_rows, self._free_rows = max_rows, free_rows
        self._now = self._rollout_start = 0  # in steps
        self._patience, self._num_plain, self._num_drafting = _FIRST_PATIENCE, 0, 0  # in a row
        self._on_a_guess: dict[int, int] = defaultdict(int)  # steps, by the class of rows
        # By the class of rows and the size of drafts: seconds for 0, and else times a plain step.
        self._timings: dict[tuple[int, int], deque[tuple[int, float]]] = defaultdict(
            lambda: deque(maxlen=_MOST_TIMINGS)
        )

    def start_rollout(self) -> None:
        """The samples that ran longest in the one before say little about this one's."""
        if self._now - self._rollout_start >= _FIRST_PATIENCE:
            self.acceptance.hope()
            self._rollout_start, self._num_plain = self._now, 0

    def choose(self, rows: int, token_cost: float) -> int:
        """The size of the next step's drafts, or 0. A token takes about `token_cost` to guess."""
        if self._num_plain >= self._patience:  # the text, or the head, may have changed
            self.acceptance.hope()
            self._patience, self._num_plain = min(2 * self._patience, _LAST_PATIENCE), 0
        size, kind = self._best(rows, token_cost), _class_of(rows)
        self._num_plain = 0 if size else self._num_plain + 1
        self._num_drafting = self._num_drafting + 1 if size else 0
        if self._num_drafting == _FIRST_PATIENCE:  # that took more than hope
            self._patience = _FIRST_PATIENCE
        if not size or self._measured(rows, size) or self._measured(rows, 0):
            self._on_a_guess[kind] = 0
            return size
        self._on_a_guess[kind] += 1
        return size if self._on_a_guess[kind] <= _STEPS_ON_A_GUESS else 0

    def record(self, rows: int, size: int, seconds: float) -> None:
        self._now += 1
        if unit := self._measured(rows, 0) if size else 1.0:
            self._timings[_class_of(rows), size].append((self._now, seconds / unit))

    def _best(self, rows: int, token_cost: float) -> int:
        least = _GAIN_TO_GO_ON if self._num_drafting else _GAIN_TO_START
        if (tokens := self.acceptance.expected())[-1] < least:
            return 0
        guesses = _GUESSED_OVERHEAD + self._sizes * (token_cost + rows / (rows + self._free_rows))
        costs = np.array([self._measured(rows, size) or np.nan for size in self._sizes.tolist()])
        if (is_known := ~np.isnan(costs)).any():  # the guesses are as far off for other sizes
            guesses *= max((costs - 1)[is_known].sum() / guesses[is_known].sum(), 0.5)
        gains = tokens / np.where(is_known, costs, 1 + guesses)
        gains[rows * (1 + self._sizes) > self._max_rows] = 0
        if gains.max() < least:
            return 0
        return 1 + int(np.argmax(gains >= 0.995 * gains.max()))

    def _measured(self, rows: int, size: int) -> float | None:
        """A median, as a step may have waited for anything."""
        since = self._now - (_DRAFTING_STEPS_VALID if size else _PLAIN_STEPS_VALID)
        recent = [each for when, each in self._timings[_class_of(rows), size] if when > since]
        return statistics.median(recent) if len(recent) >= _LEAST_TIMINGS else None


def _class_of(rows: int) -> int:
    return round(2 * math.log2(rows))
