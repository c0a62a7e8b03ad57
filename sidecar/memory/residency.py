"""The tags by which memory is released and resumed."""

from collections.abc import Collection, Iterable

import torch

from sidecar.errors import RequestError, suggest
from sidecar.memory.device import empty_cache
from sidecar.memory.region import Region
from sidecar.memory.saver import SaverRegion

WEIGHTS, KV_CACHE, CUDA_GRAPH = TAGS = ("weights", "kv_cache", "cuda_graph")


def parse_tags(tags: Iterable[str] | None) -> set[str]:
    if not isinstance(tags, Iterable | None):
        raise RequestError(f"tags must be a list of {TAGS}, not {type(tags).__name__}")
    names = [tags] if isinstance(tags, str) else list(tags or TAGS)
    for name in names:
        if name not in TAGS:
            raise RequestError(f"memory tag {name!r} is not one of {TAGS}{suggest(name, TAGS)}")
    return set(names)


class Residency:
    """Holds the region of each tag, and knows which are released."""

    def __init__(self, device: torch.device, uses_saver: bool) -> None:
        self.device = device
        self._kind = SaverRegion if uses_saver and device.type == "cuda" else Region
        self.keeps_addresses = self._kind.keeps_addresses
        self.regions: dict[str, Region] = {}

    @property
    def released(self) -> list[str]:
        return [tag for tag, region in self.regions.items() if not region.is_resident]

    def new_region(self, tag: str) -> Region:
        """An empty region, in place of the tag's old one."""
        if tag in self.regions:
            self.regions[tag].release()
        self.regions[tag] = self._kind(tag, self.device)
        return self.regions[tag]

    def release(self, tags: Collection[str]) -> None:
        """No work that touches these tags may be in flight."""
        for tag, region in self.regions.items():
            if tag in tags:
                region.release()
        empty_cache(self.device)
