"""Memory that can be released and resumed, in torch's ordinary storage."""

import math
from contextlib import AbstractContextManager, nullcontext

import torch

from sidecar.memory.device import require_free


class Region:
    """The tensors of one tag. They survive a release, but their contents and addresses don't."""

    keeps_addresses = False

    def __init__(self, tag: str, device: torch.device) -> None:
        self.tag = tag
        self.device = device
        self.is_resident = True
        self.num_bytes = 0
        self._storages: list[tuple[torch.UntypedStorage, int]] = []

    def empty(self, *shape: int, dtype: torch.dtype) -> torch.Tensor:
        num_bytes = math.prod(shape) * dtype.itemsize
        require_free(self.device, num_bytes, self.tag)
        tensor = torch.empty(shape, dtype=dtype, device=self.device)
        self._storages.append((tensor.untyped_storage(), num_bytes))
        self.num_bytes += num_bytes
        return tensor

    def growing(self, *shape: int, axis: int, dtype: torch.dtype) -> torch.Tensor:
        """Like `empty`. If the region keeps addresses, a resume leaves its memory to `fill`."""
        return self.empty(*shape, dtype=dtype)

    def fill(self, count: int, total: int, spare_bytes: int) -> None:
        """Along each growing tensor's axis, map entry 0 and the next `count / total` of the rest.

        It raises `EngineStateError` unless `spare_bytes` stay free.
        """

    def adopting(self, max_bytes: int) -> AbstractContextManager[None]:
        """A scope for graph capture. Here the graphs own their activations."""
        return nullcontext()

    def release(self) -> None:
        for storage, _ in self._storages:
            storage.resize_(0)
        self.is_resident = False

    def resume(self) -> None:
        require_free(self.device, self.num_bytes, self.tag)
        try:
            for storage, num_bytes in self._storages:
                storage.resize_(num_bytes)
        except BaseException:
            self.release()
            raise
        self.is_resident = True
