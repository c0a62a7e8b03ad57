"""Counts the engine's work, for `stats` and the server's metrics."""

from collections import Counter
from collections.abc import Iterable

from sidecar.scheduler.request import Request

_TAIL_SHARE = 0.25


class Totals:
    """Sums that only grow, so that any two readings give the figures of the time between them."""

    def __init__(self) -> None:
        self._sums: Counter[str] = Counter()
        self._peak = 0  # the most running requests since the engine was last idle

    def add_step(self, nanoseconds: int, running: int, unfinished: int) -> None:
        """A step is in the tail if few requests are left, of those that once ran together."""
        self._peak = max(self._peak, running)
        self._sums["step_nanoseconds"] += nanoseconds
        if 0 < unfinished <= _TAIL_SHARE * self._peak:
            self._sums["tail_nanoseconds"] += nanoseconds

    def add_request(self, request: Request, is_last: bool) -> None:
        """One that has ended, or has failed and so has no reason."""
        self._sums["generated_tokens"] += request.num_generated
        if is_last:
            self._peak = 0
        if reason := request.finish_reason:
            self._sums[f"finished_by_{reason['type']}"] += 1
            self._sums["prompt_tokens"] += request.prompt_len
            self._sums["cached_tokens"] += request.cached_tokens
            self._sums["completion_tokens"] += request.num_generated
            if request.num_generated and reason["type"] != "abort":
                self._sums["samples"] += 1
                self._sums["truncated_samples"] += reason["type"] == "length"

    def read(self, unfinished: Iterable[Request]) -> dict[str, int]:
        under_way = sum(each.num_generated for each in unfinished)
        return dict(self._sums + Counter(generated_tokens=under_way))
