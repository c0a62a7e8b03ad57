"""Regions that keep their addresses, through torch_memory_saver.

The library calls `exit(1)` on a repeated pause or resume, on a failed allocation, and when one of
its pools is destroyed. This module makes sure that it meets none of these.
"""

import ctypes
import math
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch

from sidecar.environment import variable_set_to
from sidecar.errors import ConfigError, how_to_install
from sidecar.memory.device import PIECE_BYTES, require_free
from sidecar.memory.region import Region

if TYPE_CHECKING:
    from sidecar.memory.address_range import AddressRange

_MARGIN_BYTES = 128 * 2**20  # for the allocator's rounding and the driver's page tables


class SaverRegion(Region):
    """A region whose addresses survive a release, so that CUDA graphs do too."""

    keeps_addresses = True

    def __init__(self, tag: str, device: torch.device) -> None:
        super().__init__(tag, device)
        self._saver = _start_saver()
        self._unique_tag = f"sidecar-{tag}-{uuid.uuid4().hex}"  # tags span the whole process
        self._large: list[AddressRange] = []
        self._growing: list[tuple[AddressRange, int, int]] = []  # with an axis's length and stride

    def empty(self, *shape: int, dtype: torch.dtype) -> torch.Tensor:
        if (num_bytes := math.prod(shape) * dtype.itemsize) <= PIECE_BYTES:
            with self.adopting(num_bytes):
                return torch.empty(shape, dtype=dtype, device=self.device)
        self._large.append(addresses := self._mapped_range(num_bytes))
        self.num_bytes += num_bytes
        return addresses.as_tensor().view(dtype).view(shape)

    def growing(self, *shape: int, axis: int, dtype: torch.dtype) -> torch.Tensor:
        addresses = self._mapped_range(num_bytes := math.prod(shape) * dtype.itemsize)
        self._growing.append((addresses, shape[axis], num_bytes // math.prod(shape[: axis + 1])))
        return addresses.as_tensor().view(dtype).view(shape)

    def fill(self, count: int, total: int, spare_bytes: int) -> None:
        pieces = [
            (addresses, *piece)
            for addresses, length, stride in self._growing
            for piece in addresses.lacking(
                length * stride, (1 + -(-(length - 1) * count // total)) * stride
            )
        ]
        require_free(self.device, sum(size for *_, size in pieces) + spare_bytes, self.tag)
        for addresses, offset, size in pieces:
            _map(addresses, offset, size)

    @contextmanager
    def adopting(self, max_bytes: int) -> Iterator[None]:
        """Whatever this thread allocates in the scope, up to `max_bytes`, joins the region."""
        require_free(self.device, max_bytes + _MARGIN_BYTES, self.tag)
        reserved = torch.cuda.memory_reserved(self.device)
        try:
            with self._saver.region(tag=self._unique_tag):
                yield
        finally:
            self.num_bytes += max(torch.cuda.memory_reserved(self.device) - reserved, 0)

    def release(self) -> None:
        if self.is_resident:
            self._saver.pause(self._unique_tag)
            self.is_resident = False
            for addresses in (*self._large, *(each[0] for each in self._growing)):
                addresses.unmap()

    def resume(self) -> None:
        if not self.is_resident:
            require_free(self.device, self.num_bytes + _MARGIN_BYTES, self.tag)
            self._saver.resume(self._unique_tag)
            self.is_resident = True
            try:
                for addresses in self._large:
                    _map(addresses, 0, addresses.size)
            except BaseException:
                self.release()
                raise

    def _mapped_range(self, num_bytes: int) -> "AddressRange":
        from sidecar.memory.address_range import AddressRange

        require_free(self.device, num_bytes + _MARGIN_BYTES, self.tag)
        addresses = AddressRange(num_bytes, self.device)
        _map(addresses, 0, addresses.size)
        return addresses


def _map(addresses: "AddressRange", offset: int, size: int) -> None:
    for start in range(offset, offset + size, PIECE_BYTES):
        addresses.map(start, min(PIECE_BYTES, offset + size - start))


def _start_saver() -> Any:
    try:
        from torch_memory_saver import TorchMemorySaver
    except ImportError as problem:
        advice = how_to_install("gpu", "torch_memory_saver")
        raise ConfigError(f"for enable_memory_saver, {advice}") from problem
    saver = TorchMemorySaver()
    saver.hook_mode = "torch"  # needs no LD_PRELOAD
    # Its pools must outlive even the interpreter. Once paused, they hold only addresses.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(saver))

    # It refuses expandable segments on its first use, by this variable alone, although its own
    # pools never use them. Torch has read the variable by now.
    with variable_set_to("PYTORCH_CUDA_ALLOC_CONF", None):
        saver.pause(f"sidecar-nothing-{uuid.uuid4().hex}")
    return saver
