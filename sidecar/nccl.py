"""A group of NCCL ranks that torch.distributed does not know of."""

from datetime import timedelta
from typing import Any

import torch.distributed as dist

from sidecar.environment import variable_set_to


def join_nccl(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    """Without torch's watchdog, which ends the process when a peer is late or lost."""
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    with variable_set_to("TORCH_NCCL_BLOCKING_WAIT", "1"):
        return dist.ProcessGroupNCCL(store, rank, size, options)
