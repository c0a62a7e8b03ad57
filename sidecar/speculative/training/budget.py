"""Decides how long the head may train at a handover."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

_USEFUL_DRAFTS = 0.1  # of all sampled tokens
_LEAST_GAIN = 0.01  # in agreement
_MOST_HALVINGS = 3


class TrainingBudget:
    """Gives lessons a share of the time that passes. One that overruns pays out of later ones.

    The share halves with each lesson that finds the head neither in use nor getting better.
    """

    def __init__(self, share: float) -> None:
        self._most, self._halvings = share, 0
        self._since: float | None = None  # from when time has yet to be credited
        self._credit = self._best_agreement = 0.0
        self._num_sampled = self._num_drafted = 0

    @property
    def share(self) -> float:
        return self._most / 2**self._halvings

    def note_sample(self, num_tokens: int, num_accepted: int) -> None:
        if self._since is None:
            self._since = perf_counter()
        self._num_sampled += num_tokens
        self._num_drafted += num_accepted

    def seconds_due(self) -> float:
        """They are saved up until `charge`."""
        if self._since is None:
            return 0.0
        now = perf_counter()
        self._credit += (now - self._since) * self.share / (1 - self.share)
        self._since = now
        return self._credit

    @contextmanager
    def standing_still(self) -> Iterator[None]:
        """A lesson that the caller asks for neither costs nor earns."""
        started = perf_counter()
        try:
            yield
        finally:
            if self._since is not None:
                self._since += perf_counter() - started

    def charge(self, agreement: float) -> None:
        """For the time since `seconds_due`. What is left over lapses."""
        assert self._since is not None
        now = perf_counter()
        self._credit, self._since = min(self._credit - (now - self._since), 0.0), now
        is_used = self._num_drafted >= _USEFUL_DRAFTS * self._num_sampled
        if is_better := agreement >= self._best_agreement + _LEAST_GAIN:
            self._best_agreement = agreement
        self._halvings = 0 if is_used or is_better else min(self._halvings + 1, _MOST_HALVINGS)
        self._num_sampled = self._num_drafted = 0
