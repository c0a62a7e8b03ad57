"""A group of gloo ranks that torch.distributed does not know of."""

import os
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from sidecar.distributed.addresses import address_toward


def join_gloo(store: dist.Store, rank: int, size: int, timeout: timedelta, first_host: str) -> Any:
    """Left to itself, gloo tells the others this machine's name, which may mean loopback."""
    if os.environ.get("GLOO_SOCKET_IFNAME"):
        return dist.ProcessGroupGloo(store, rank, size, timeout=timeout)
    options: Any = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._devices = [dist.ProcessGroupGloo.create_device(hostname=address_toward(first_host))]
    options._timeout = timeout
    return dist.ProcessGroupGloo(store, rank, size, options)
