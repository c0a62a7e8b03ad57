"""Tensors that a server was sent: safetensors files, or handles to the sender's GPU memory."""

from typing import Annotated, Any

import msgspec
import torch
from safetensors import SafetensorError, safe_open

from sidecar.errors import WeightUpdateError
from sidecar.weights.transfer import cuda_ipc
from sidecar.weights.transfer.cuda_ipc import Count, CudaHandle, Sizes

MAX_TENSORS = 2**17
Name = Annotated[str, msgspec.Meta(max_length=1024)]
Handles = Annotated[list[tuple[Name, CudaHandle]], msgspec.Meta(max_length=MAX_TENSORS)]


class BucketEntry(msgspec.Struct):
    """Where one tensor lies in a flattened bucket."""

    name: Name
    shape: Sizes
    dtype: Annotated[str, msgspec.Meta(max_length=40)]
    start_idx: Count
    end_idx: Count


class Payload(msgspec.Struct):
    """One update's tensors, as the server hands them to the worker."""

    files: list[str] = []
    handles: Handles = []
    # If set, the one handle is a flattened bucket, and this is its table of contents.
    bucket: Annotated[list[BucketEntry], msgspec.Meta(max_length=MAX_TENSORS)] | None = None

    def open(self, device: torch.device) -> Any:
        """Named tensors, or a bucket. Nothing is copied."""
        names = [name for name, _ in self.handles]
        named = list(zip(names, cuda_ipc.open_all(self.handles, device), strict=True))
        for name, tensor in named:
            cuda_ipc.require_mapped(name, tensor)
        if self.bucket is not None:
            return {"flattened_tensor": named[0][1], "metadata": self.bucket}
        for number, file in enumerate(self.files, 1):
            try:
                with safe_open(file, "pt") as shard:
                    named += [(name, shard.get_tensor(name)) for name in shard.offset_keys()]
            except (SafetensorError, RuntimeError, OSError, TypeError, ValueError) as problem:
                raise WeightUpdateError(
                    f"safetensors file {number} is not valid: {problem}"
                ) from None
        return named
