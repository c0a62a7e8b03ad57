"""Links the ranks of the caller's process group, which serves only to exchange an address."""

import os
import secrets
import socket
from contextlib import ExitStack
from typing import Any

import msgspec
import torch
import torch.distributed as dist

from sidecar.config import EngineConfig
from sidecar.distributed.addresses import machine_id, outward_address
from sidecar.distributed.links import Links
from sidecar.distributed.transport import FollowerSocket, LeaderSocket, Rendezvous
from sidecar.errors import ConfigError

_NOTE_BYTES = 512


def group_size(group: Any) -> int:
    if not isinstance(group, dist.ProcessGroup):
        raise ConfigError(
            "process_group must be one of torch.distributed's groups, with this rank in it, "
            f"not {group!r:.60}"
        )
    return group.size()


def join(group: Any, config: EngineConfig, device: torch.device) -> Links:
    """Each run of `tp_size` ranks makes one engine."""
    size, timeout = config.tp_size, config.dist_timeout
    if group.size() % size:
        raise ConfigError(f"tp_size={size} does not divide the group's {group.size()} ranks")
    if config.nnodes > 1:
        raise ConfigError("nnodes does not go with process_group, whose ranks are there already")
    rank = group.rank() % size
    first = group.rank() - rank
    machines, sizes = zip(*_gather(group, device, [machine_id(), size]), strict=True)
    if len({*sizes}) > 1:
        raise ConfigError(f"the ranks' tp_size differ: {sizes}")
    far = [each for each in range(first, first + size) if machines[each] != machines[first]]
    master, name = os.environ.get("MASTER_ADDR", ""), socket.gethostname()
    hosts = _gather(group, device, far and (outward_address([master, name]) or name))
    with ExitStack() as on_error:
        own, leads = None, [master, *(hosts[each] for each in far), name]
        if rank == 0 and (host := outward_address(leads) if far else "127.0.0.1"):
            own = LeaderSocket(size, Rendezvous(host, 0, secrets.token_hex(), bool(far)))
            on_error.callback(own.close)
        if not (rendezvous := _gather(group, device, own and own.rendezvous)[first]):
            raise ConfigError(
                f"rank {first} knows no address of its own that other machines can reach; set "
                "MASTER_ADDR to the first machine's IP address"
            )
        if own:
            own.accept(timeout)
        on_error.pop_all()
    return Links(own or FollowerSocket(rank, size, Rendezvous(*rendezvous), timeout), timeout)


def _gather(group: Any, device: torch.device, value: Any) -> list[Any]:
    """Each rank's value. As JSON, since torch's gathering of objects would unpickle them."""
    data = bytearray(msgspec.json.encode(value).ljust(_NOTE_BYTES))
    own = torch.frombuffer(data, dtype=torch.uint8)
    if "cpu" not in dist.get_backend_config(group):
        own = own.to(device if device.type == "cuda" else "cuda")
    notes = [torch.empty_like(own) for _ in range(group.size())]
    dist.all_gather(notes, own, group)
    return [msgspec.json.decode(each.cpu().numpy().tobytes()) for each in notes]
