"""A copy of the weights on the host, which restores them after a release."""

import torch

from sidecar.memory.device import require_free


class HostBackup:
    """Saves a store's slab to host memory, which is pinned for a GPU, and copies it back."""

    def __init__(self, slab: torch.Tensor, purpose: str) -> None:
        require_free(torch.device("cpu"), slab.nbytes, purpose)
        self._slab = slab
        self._copy = torch.empty(slab.shape, dtype=slab.dtype, device="cpu")
        # Torch's own pinned memory is rounded up to a power of two, and never given back.
        self._is_pinned = slab.is_cuda
        if self._is_pinned:
            cudart = torch.cuda.cudart()
            torch.cuda.check_error(cudart.cudaHostRegister(self._copy.data_ptr(), slab.nbytes, 0))

    def save(self) -> None:
        self._copy.copy_(self._slab)

    def restore(self) -> None:
        self._slab.copy_(self._copy)

    def read(self, view: torch.Tensor) -> torch.Tensor:
        """A copy of what was saved of a view of the slab, which itself may be released."""
        saved = self._copy.view(view.dtype)
        return saved.as_strided(view.shape, view.stride(), view.storage_offset()).clone()

    def close(self) -> None:
        if self._is_pinned:
            torch.cuda.cudart().cudaHostUnregister(self._copy.data_ptr())
            self._is_pinned = False
        self._copy.untyped_storage().resize_(0)
