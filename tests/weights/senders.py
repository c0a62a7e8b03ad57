"""The sending side of weight updates, as other frameworks write it."""

from datetime import timedelta
from types import SimpleNamespace

import torch
import torch.distributed as dist


def flattened(tensors):
    """As slime packs them: bytes, and indices in bytes."""
    metadata, end = [], 0
    for name, tensor in tensors.items():
        start, end = end, end + tensor.nbytes
        metadata.append(
            SimpleNamespace(
                name=name, shape=tensor.shape, dtype=tensor.dtype, start_idx=start, end_idx=end
            )
        )
    flat = torch.cat([tensor.data.flatten().view(torch.uint8) for tensor in tensors.values()])
    return {"flattened_tensor": flat, "metadata": metadata}


def trainers_group(port, name, backend, world_size=2):
    """As slime and OpenRLHF make theirs."""
    store = dist.PrefixStore(name, dist.TCPStore("127.0.0.1", port, world_size, is_master=True))
    group, _ = dist.distributed_c10d._new_process_group_helper(
        world_size, 0, [], backend, store, group_name=name, timeout=timedelta(seconds=60)
    )
    dist.distributed_c10d._world.pg_group_ranks[group] = {rank: rank for rank in range(world_size)}
    return group
