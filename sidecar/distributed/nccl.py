"""A group of NCCL ranks that torch.distributed does not know of."""

import os
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from sidecar.environment import variable_set_to

# How ranks on one machine open each other's buffers. NCCL reads it once, and compares it nowhere.
CUMEM = "NCCL_CUMEM_ENABLE"


def join_nccl(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    """Without torch's watchdog, which ends the process when a peer is late or lost."""
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    with variable_set_to("TORCH_NCCL_BLOCKING_WAIT", "1"):
        return dist.ProcessGroupNCCL(store, rank, size, options)


def cumem_setting() -> str:
    return "0" if os.environ.get(CUMEM) == "0" else "1"


def keep_graphs_unregistered() -> None:
    """NCCL would tie a graph's buffers to their physical pages, which a resume replaces.

    The variable stays set, since NCCL reads it late, and then keeps it for the whole process.
    """
    os.environ["NCCL_GRAPH_REGISTER"] = "0"
