"""Tensor parallelism under a data-parallel trainer, where each rank has prompts of its own."""

from typing import Any

import torch.distributed as dist


def tp_arguments(tp_size: Any) -> dict[str, Any]:
    """The arguments that make one engine of each `tp_size` trainer ranks, if there are several."""
    if tp_size in (None, 1) or not (dist.is_initialized() and dist.get_world_size() > 1):
        return {}
    return {"process_group": dist.group.WORLD, "gather_prompts": True}
