"""DeepSpeed's engines as the trainer. `docs/deepspeed.md` is the guide."""

import importlib.util

if importlib.util.find_spec("deepspeed") is None:
    raise ModuleNotFoundError("DeepSpeed is not installed: pip install deepspeed", name="deepspeed")

from sidecar.integrations.deepspeed.handover import generating, make_engine, sync_weights
from sidecar.integrations.deepspeed.rollout import SidecarRollout

__all__ = ["SidecarRollout", "generating", "make_engine", "sync_weights"]
