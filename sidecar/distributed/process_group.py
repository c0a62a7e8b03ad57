"""Process groups that torch.distributed does not know of, so that a trainer never meets them."""

import os
import socket
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from sidecar.distributed.addresses import address_toward, ip_of
from sidecar.environment import variable_set_to
from sidecar.errors import ConfigError

# How ranks on one machine open each other's buffers. NCCL reads it once, and compares it nowhere.
CUMEM = "NCCL_CUMEM_ENABLE"


def cumem_setting() -> str:
    return "0" if os.environ.get(CUMEM) == "0" else "1"


def host_store(host: str, port: int, timeout: timedelta) -> dist.TCPStore:
    """Rank 0's store. It listens at `host` alone, where torch would take every interface."""
    try:
        family = socket.AF_INET6 if ":" in (ip := ip_of(host)) else socket.AF_INET
        listener = socket.create_server((ip, port), family=family)
    except (OSError, UnicodeError) as problem:
        raise ConfigError(f"cannot listen on {host!r}, port {port}: {problem}") from None
    return dist.TCPStore(
        ip, listener.getsockname()[1], is_master=True, timeout=timeout, wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )  # fmt: skip


def new_group(
    backend: str, store: dist.Store, rank: int, size: int, timeout: timedelta, store_host: str
) -> Any:
    """A `ProcessGroupNCCL` or a `ProcessGroupGloo`."""
    options: Any
    if backend == "nccl":
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = timeout
        # Without torch's watchdog, which ends the process when a peer is late or lost.
        with variable_set_to("TORCH_NCCL_BLOCKING_WAIT", "1"):
            return dist.ProcessGroupNCCL(store, rank, size, options)
    if os.environ.get("GLOO_SOCKET_IFNAME"):
        return dist.ProcessGroupGloo(store, rank, size, timeout=timeout)
    # Left to itself, gloo tells the others this machine's name, which may mean loopback.
    options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._devices = [dist.ProcessGroupGloo.create_device(hostname=address_toward(store_host))]
    options._timeout = timeout
    return dist.ProcessGroupGloo(store, rank, size, options)
