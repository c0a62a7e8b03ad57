"""The driver's virtual memory calls on the host's memory: to touch what is unmapped is a fault."""

import ctypes
import mmap
import sys
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch

from sidecar.memory import residency, saver
from sidecar.runner.resolved_config import ResolvedConfig


def use_host_driver(monkeypatch):
    """Engines on the CPU then map their pools as they do on a GPU."""
    monkeypatch.setitem(sys.modules, "cuda.bindings", MagicMock())
    from sidecar.memory import address_range

    reserved = {}

    def protect(address, size, flags):
        assert not ctypes.CDLL(None).mprotect(*map(ctypes.c_size_t, (address, size)), flags)

    def call(name, *arguments):
        match name, *arguments:
            case "cuMemGetAllocationGranularity", *_:
                return mmap.PAGESIZE
            case "cuMemAddressReserve", size, *_:
                cells = torch.frombuffer(mmap.mmap(-1, size), dtype=torch.uint8)
                reserved[cells.data_ptr()] = cells
                protect(cells.data_ptr(), size, 0)
                return cells.data_ptr()
            case "cuMemSetAccess", address, size, *_:
                protect(address, size, mmap.PROT_READ | mmap.PROT_WRITE)
            case "cuMemUnmap", address, size:
                protect(address, size, 0)

    def as_tensor(self):
        return reserved[self.__cuda_array_interface__["data"][0]][: self.num_bytes]

    library = SimpleNamespace(region=lambda tag: nullcontext(), pause=id, resume=id)
    monkeypatch.setattr(address_range, "_call", call)
    monkeypatch.setattr(address_range, "_free", lambda *_: None)
    monkeypatch.setattr(address_range.AddressRange, "as_tensor", as_tensor)
    monkeypatch.setattr(saver, "_start_saver", lambda: library)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 0)
    monkeypatch.setattr(residency, "Region", saver.SaverRegion)
    monkeypatch.setattr(ResolvedConfig, "lets_pool_grow", True)
