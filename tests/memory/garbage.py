"""Sets all bits of the memory that an engine gets: NaN in every float type, and -1 as an index."""

import pytest
import torch

from sidecar.memory.region import Region
from sidecar.memory.saver import SaverRegion


@pytest.fixture
def resumed_memory_is_nan(monkeypatch):
    for kind in (Region, SaverRegion):

        def empty(self, *shape, dtype, real=kind.empty):
            tensor = real(self, *shape, dtype=dtype)
            self.__dict__.setdefault("tensors", []).append(tensor)
            tensor.view(torch.uint8).fill_(255)
            return tensor

        def resume(self, real=kind.resume):
            real(self)
            for tensor in self.tensors:
                tensor.view(torch.uint8).fill_(255)

        monkeypatch.setattr(kind, "empty", empty)
        monkeypatch.setattr(kind, "resume", resume)
    if torch.cuda.is_available():
        mapped_memory_is_nan(monkeypatch)


def mapped_memory_is_nan(monkeypatch):
    from sidecar.memory.address_range import AddressRange

    def map_nan(self, offset, size, real=AddressRange.map):
        real(self, offset, size)
        self.as_tensor()[offset : offset + size] = 255
        if torch.cuda.is_available():  # a resume that fails unmaps at once what it has mapped
            torch.cuda.current_stream().synchronize()

    monkeypatch.setattr(AddressRange, "map", map_nan)
