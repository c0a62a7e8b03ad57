"""verl's rollout, as `rollout.name=sidecar`. Importing this registers it. See `docs/scaling.md`."""

import importlib.util

if importlib.util.find_spec("verl") is None:
    raise ModuleNotFoundError("verl must be installed: pip install verl", name="verl")

from sidecar.integrations.verl.replica import SidecarReplica
from sidecar.integrations.verl.rollout import SidecarRollout
from sidecar.integrations.verl.teacher import allow_top_k
from verl.workers.rollout.base import _ROLLOUT_REGISTRY
from verl.workers.rollout.replica import RolloutReplicaRegistry

__all__ = ["SidecarReplica", "SidecarRollout"]

_ROLLOUT_REGISTRY["sidecar", "async"] = f"{__name__}.SidecarRollout"  # it has no `register`
RolloutReplicaRegistry.register("sidecar", lambda: SidecarReplica)
allow_top_k()
