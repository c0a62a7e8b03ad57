"""A barrier with a timeout, on torch's store, so that a missing rank leaves no collective hung."""

from contextlib import suppress
from datetime import timedelta

import torch.distributed as dist

TIMEOUT_S = 300  # a rank may be saving a checkpoint; the others' collectives wait 600


def all_ranks_arrive(place: str) -> bool:
    """Whether all ranks reach `place` in time. All that do reach it get the same answer."""
    store, size = dist.distributed_c10d._get_default_store(), dist.get_world_size()
    visit, arrival = divmod(store.add(f"sidecar/1/{place}", 1) - 1, size)
    verdict = f"sidecar/1/{place}/{visit}"
    if arrival < size - 1:
        with suppress(RuntimeError):
            store.wait([verdict], timedelta(seconds=TIMEOUT_S))
    return store.compare_set(verdict, "", "all" if arrival == size - 1 else "some") == b"all"
