"""Decides how much of the KV pool has memory: after a resume, only as much as it has filled."""

from sidecar.errors import EngineStateError
from sidecar.memory.device import empty_cache
from sidecar.memory.region import Region


class PoolGrowth:
    """Maps the pool's first pages, which are handed out first, and more as they are needed.

    Each growth costs some driver calls for each layer. So it takes few and large strides, and the
    first goes as far as the rollout before.
    """

    def __init__(self, region: Region, num_pages: int, first_pages: int, spare_bytes: int) -> None:
        """A resume maps `first_pages`. Growth leaves `spare_bytes` free, for activations."""
        self._region, self._spare_bytes = region, spare_bytes
        self.num_pages = self.num_mapped = num_pages
        self._first_pages = min(first_pages, num_pages)
        self._peak = self._last_peak = 0

    def resume(self) -> None:
        self._peak, self._last_peak = 0, self._peak
        self._map(self._first_pages, 0)

    def cover(self, peak: int) -> None:
        """Map the first `peak` pages. If they do not fit, map what does, and raise."""
        self._peak = max(self._peak, peak := min(peak, self.num_pages))
        if peak <= self.num_mapped:
            return
        is_known = peak <= self._last_peak
        wanted = min(self._last_peak * 5 // 4 if is_known else 2 * peak, self.num_pages)
        try:
            return self._map(wanted, self._spare_bytes)
        except EngineStateError as problem:
            refusal = problem
        empty_cache(self._region.device)
        while wanted > self.num_mapped:  # halve the way to the most that fit
            middle = (self.num_mapped + wanted + 1) // 2
            try:
                self._map(middle, self._spare_bytes)
            except EngineStateError:
                wanted = middle - 1
        if peak > self.num_mapped:
            raise refusal

    def _map(self, count: int, spare_bytes: int) -> None:
        self._region.fill(count, self.num_pages, spare_bytes)
        self.num_mapped = count
