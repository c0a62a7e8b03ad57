"""Addresses on a GPU that get memory piece by piece, through the driver's virtual memory calls.

torch_memory_saver cannot do this: it maps an allocation whole, and ends the process if that fails.
"""

import weakref
from typing import Any

import numpy as np
import torch
from cuda.bindings import driver

from sidecar.errors import EngineStateError


class AddressRange:
    """Reserved addresses. A kernel that touches one without memory ends the CUDA context."""

    def __init__(self, num_bytes: int, device: torch.device) -> None:
        self.num_bytes, self._device = num_bytes, device
        self._kind, self._access = driver.CUmemAllocationProp(), driver.CUmemAccessDesc()
        self._kind.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for each in (self._kind, self._access):
            each.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
            each.location.id = device.index
        least = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        self._granule = _call("cuMemGetAllocationGranularity", self._kind, least)
        self._is_mapped = np.zeros(-(-num_bytes // self._granule), bool)
        self.size = size = len(self._is_mapped) * self._granule  # whole granules
        self._start = int(_call("cuMemAddressReserve", size, 0, 0, 0))
        self._pieces: list[tuple[int, int]] = []  # addresses and sizes
        self.__cuda_array_interface__ = {
            "data": (self._start, False), "shape": (num_bytes,), "typestr": "|u1", "version": 2,
        }  # fmt: skip
        weakref.finalize(self, _free, self._start, size, self._pieces).atexit = False

    def as_tensor(self) -> torch.Tensor:
        """Its bytes, of which the first must be mapped. The tensor keeps the range alive."""
        return torch.as_tensor(self, device=self._device)

    def lacking(self, stride: int, length: int) -> list[tuple[int, int]]:
        """The offsets and sizes to `map`, for `length` bytes at each multiple of `stride`."""
        is_wanted = np.zeros(len(self._is_mapped), bool)
        for start in range(0, self.num_bytes, stride):
            is_wanted[start // self._granule : -(-(start + length) // self._granule)] = True
        edges = np.flatnonzero(np.diff(is_wanted & ~self._is_mapped, prepend=False, append=False))
        runs = (edges * self._granule).reshape(-1, 2).tolist()
        return [(start, end - start) for start, end in runs]

    def map(self, offset: int, size: int) -> None:
        address, memory = self._start + offset, _call("cuMemCreate", size, self._kind, 0)
        try:
            _call("cuMemMap", address, size, 0, memory, 0)
        finally:
            _call("cuMemRelease", memory)  # it lasts as long as it is mapped
        try:
            _call("cuMemSetAccess", address, size, [self._access], 1)
        except EngineStateError:
            _call("cuMemUnmap", address, size)
            raise
        self._pieces.append((address, size))
        self._is_mapped[offset // self._granule : (offset + size) // self._granule] = True

    def unmap(self) -> None:
        self._is_mapped[:] = False
        while self._pieces:
            _call("cuMemUnmap", *self._pieces.pop())


def _call(name: str, *arguments: Any) -> Any:
    status, *results = getattr(driver, name)(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise EngineStateError(f"{name} failed with {status.name}")
    return results[0] if results else None


def _free(start: int, size: int, pieces: list[tuple[int, int]]) -> None:
    """It heeds no error, as it may run in a forked child or after a fault of the device."""
    for piece in pieces:
        driver.cuMemUnmap(*piece)
    driver.cuMemAddressFree(start, size)
