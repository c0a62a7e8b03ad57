"""Whether all ranks have come to one place, found out with no collective that could hang."""

from contextlib import suppress
from datetime import timedelta

import torch.distributed as dist

PATIENCE_S = 300  # a rank may be saving a checkpoint; the others' collectives wait 600


def do_all_ranks_come(place: str) -> bool:
    """All that come get the same answer."""
    store, size = dist.distributed_c10d._get_default_store(), dist.get_world_size()
    visit, arrival = divmod(store.add(f"sidecar/1/{place}", 1) - 1, size)
    verdict = f"sidecar/1/{place}/{visit}"
    if arrival < size - 1:
        with suppress(RuntimeError):
            store.wait([verdict], timedelta(seconds=PATIENCE_S))
    return store.compare_set(verdict, "", "all" if arrival == size - 1 else "some") == b"all"
