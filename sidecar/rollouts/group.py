"""The samples of one row of a dataset, and the filter that most loops want."""

from dataclasses import dataclass
from typing import Any

from sidecar.errors import ConfigError
from sidecar.lang import State


@dataclass(frozen=True)
class Group:
    """One row's finished samples."""

    index: int  # the row's place among all rows
    row: Any
    samples: list[Any]  # replies, or a program's trajectories
    rewards: list[float]  # none without a reward function
    staleness: int  # the weight updates since it was started
    states: list[State]  # of a program's runs


def rewards_differ(group: Group) -> bool:
    """Whether a group has a gradient: with equal rewards, each advantage is 0."""
    if not group.rewards:
        raise ConfigError("rewards_differ needs the sampler to have a reward function")
    return len({*group.rewards}) > 1
