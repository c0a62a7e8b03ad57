"""One try at a row's group, from its start on the sampler's loop to its rewards."""

import inspect
import math
from collections.abc import Callable
from typing import Any

from sidecar.client.loop import LoopThread
from sidecar.errors import RequestError
from sidecar.lang import State
from sidecar.rollouts.group import Group
from sidecar.rollouts.sampling import RowSampler, all_or_none

Reward = Callable[[Any, Any], Any]  # of a row, and one reply or state


class Attempt:
    """Samples a row in the background. In the end it `has_outputs`, or an `error`."""

    def __init__(self, index: int, row: Any, reward: Reward | None, num_updates: int) -> None:
        self.index, self.row, self._reward = index, row, reward
        self.started_at = num_updates
        self.has_outputs = False
        self.error: BaseException | None = None
        self._outputs: list[Any] = []
        self._rewards: list[Any] | None = None

    def start(self, loop: LoopThread, sampler: RowSampler, wake: Callable[[], None]) -> None:
        def end() -> None:
            self.has_outputs = self.error is None
            wake()

        self.job = loop.job(self._run(sampler))
        self.job.start(end)

    def group(self, num_updates: int) -> Group:
        """A plain reward function runs here, on the caller's thread, where signals work."""
        self.job.tell_warnings()
        if self._rewards is None:
            reward = self._reward
            self._rewards = [reward(self.row, each) for each in self._outputs] if reward else []
        states = [each for each in self._outputs if isinstance(each, State)]
        samples = [each.trajectory() for each in states] or self._outputs
        rewards = [*map(_finite, self._rewards)]
        return Group(self.index, self.row, samples, rewards, num_updates - self.started_at, states)

    async def _run(self, sampler: RowSampler) -> None:
        try:
            self._outputs = await sampler.sample(self.index, self.row)
            if (reward := self._reward) and inspect.iscoroutinefunction(reward):
                self._rewards = await all_or_none(reward(self.row, each) for each in self._outputs)
        except BaseException as problem:  # SystemExit too, which would end the loop
            self.error = problem


def _finite(reward: Any) -> float:
    try:
        if math.isfinite(reward):
            return float(reward)
    except (TypeError, ValueError):
        pass
    raise RequestError(f"a reward must be a finite number, not {reward!r:.60}", "reward")
