"""DeepSpeed's engines as the trainer. `docs/scaling.md` is the guide."""

import importlib.util

from sidecar.errors import how_to_install

if importlib.util.find_spec("deepspeed") is None:
    raise ModuleNotFoundError(how_to_install("deepspeed", "deepspeed"), name="deepspeed")

from sidecar.integrations.deepspeed.handover import generating, make_engine, sync_weights
from sidecar.integrations.deepspeed.rollout import SidecarRollout

__all__ = ["SidecarRollout", "generating", "make_engine", "sync_weights"]
