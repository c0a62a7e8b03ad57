"""Groups of samples for a hand-written RL loop. `docs/loop.md` is the guide."""

from sidecar.rollouts.batch import Batch, collate
from sidecar.rollouts.group import Group, rewards_differ
from sidecar.rollouts.sampler import GroupSampler

__all__ = ["Batch", "Group", "GroupSampler", "collate", "rewards_differ"]
