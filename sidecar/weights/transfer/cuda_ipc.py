"""Shares GPU tensors between processes by CUDA IPC handles, which travel as plain data."""

import ctypes
import math
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Annotated

import msgspec
import torch

from sidecar.errors import NotShared, WeightUpdateError
from sidecar.weights.transfer.bucket import parse_dtype

Count = Annotated[int, msgspec.Meta(ge=0, le=2**48)]
Sizes = Annotated[list[Count], msgspec.Meta(max_length=8)]
_Token = Annotated[bytes, msgspec.Meta(max_length=2**16)] | None

_NOT_SHARED = "cannot be shared through CUDA IPC"
_COUNTER_FILE = re.compile(rb"/torch_\d{1,20}_\d{1,20}_\d{1,20}")
_COUNTERS_PER_FILE = 10_000
_DRIVER_HANDLE_BYTES = 64


class CudaHandle(msgspec.Struct, forbid_unknown_fields=True):
    """The arguments of torch's `rebuild_cuda_tensor`, without its classes."""

    shape: Sizes
    stride: Sizes
    offset: Count
    dtype: Annotated[str, msgspec.Meta(max_length=40)]
    device: Count | Annotated[str, msgspec.Meta(max_length=80)]  # the sender's index, or a UUID
    memory: _Token
    storage_bytes: Count
    storage_offset_bytes: Count
    counter_file: _Token  # the receiver counts down there, and then the sender may free the memory
    counter_offset: Count
    event: _Token
    needs_event_sync: bool


def gpu_uuid(device: torch.device | int) -> str:
    return str(torch.cuda.get_device_properties(device).uuid)


def share_all(pairs: Iterable[tuple[str, torch.Tensor]]) -> list[tuple[str, CudaHandle]]:
    """Make handles. The memory stays allocated until the receiver has let go of it."""
    handles = []
    for name, tensor in pairs:
        try:
            if not tensor.is_cuda:
                raise RuntimeError(f"it is on {tensor.device}")
            handles.append((name, _share(tensor)))
        except RuntimeError as problem:
            give_back([handle for _, handle in handles])
            raise NotShared(f"{name} {_NOT_SHARED}: {str(problem).splitlines()[0]}") from None
    return handles


def _share(tensor: torch.Tensor) -> CudaHandle:
    whole = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
    # Each share adds to a storage something that lasts as long as it does. So share an alias.
    with torch.cuda.device(tensor.device):  # DLPack exports only from the current GPU
        alias = torch.from_dlpack(whole).untyped_storage()
        _, *handles = alias._share_cuda_()
    layout = list(tensor.shape), list(tensor.stride()), int(tensor.storage_offset())
    return CudaHandle(*layout, str(tensor.dtype), gpu_uuid(tensor.device), *handles)


def open_all(handles: Sequence[tuple[str, CudaHandle]], device: torch.device) -> list[torch.Tensor]:
    """Open handles as tensors. If one cannot be opened, the sender gets all of them back."""
    tensors: list[torch.Tensor] = []
    try:
        for name, handle in handles:
            tensors.append(_open(name, handle, device))
    except BaseException:
        give_back([handle for _, handle in handles[len(tensors) :]])
        tensors.clear()
        raise
    return tensors


def give_back(handles: Sequence[CudaHandle]) -> None:
    """Release handles that will never be opened, so that their sender can free the memory."""
    for handle in filter(_has_valid_counter, handles):
        with suppress(RuntimeError):  # without CUDA
            torch.UntypedStorage._release_ipc_counter_cuda(
                handle.counter_file, handle.counter_offset
            )


def _open(name: str, handle: CudaHandle, device: torch.device) -> torch.Tensor:
    dtype = parse_dtype(handle.dtype)
    if len(handle.shape) != len(handle.stride):
        raise WeightUpdateError(f"the shape and the stride of {name} differ in length")
    if handle.shape == [0]:
        return torch.empty(0, dtype=torch.uint8)
    steps = (
        max(size - 1, 0) * step for size, step in zip(handle.shape, handle.stride, strict=True)
    )
    extent = (handle.offset + sum(steps) + 1) * dtype.itemsize
    if max(extent, math.prod(handle.shape)) > handle.storage_bytes:
        raise WeightUpdateError(f"{name} reaches past its storage of {handle.storage_bytes} bytes")
    has_event = len(handle.event or b"") == _DRIVER_HANDLE_BYTES or not handle.needs_event_sync
    has_memory = len(handle.memory or b"") >= _DRIVER_HANDLE_BYTES
    if not (has_memory and has_event and _has_valid_counter(handle)):
        raise WeightUpdateError(f"{name} has no CUDA IPC handle as torch makes them")
    if device.type != "cuda":
        raise WeightUpdateError("CUDA IPC needs an engine on a GPU; send safetensors")
    index = _local_index(name, handle, device)
    try:
        storage = torch.UntypedStorage._new_shared_cuda(
            index, handle.memory, handle.storage_bytes, handle.storage_offset_bytes,
            handle.counter_file, handle.counter_offset, handle.event or b"",
            handle.needs_event_sync,
        )  # fmt: skip
    except RuntimeError as problem:
        _forget_last_error(device)
        raise NotShared(
            f"{name} {_NOT_SHARED}, for which its sender must be alive and on this host: "
            f"{str(problem).splitlines()[0]}"
        ) from None
    tensor = torch.empty(0, dtype=dtype, device=storage.device)
    return tensor.set_(storage, handle.offset, handle.shape, handle.stride)


def require_mapped(name: str, tensor: torch.Tensor) -> None:
    """A read past the sender's allocation would ruin this process's CUDA context."""
    if not tensor.is_cuda:
        return
    storage, driver = tensor.untyped_storage(), ctypes.CDLL("libcuda.so.1")
    address, end = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
    base, size = ctypes.c_uint64(), ctypes.c_size_t()
    with torch.cuda.device(tensor.device):  # the driver asks the current GPU's context
        while address < end:
            if driver.cuMemGetAddressRange_v2(
                ctypes.byref(base), ctypes.byref(size), ctypes.c_uint64(address)
            ):
                raise WeightUpdateError(f"{name} reaches past the memory that its handle shares")
            address = base.value + size.value


def _has_valid_counter(handle: CudaHandle) -> bool:
    """Torch writes to the file that a handle names, at the offset that it gives."""
    is_torchs = _COUNTER_FILE.fullmatch(handle.counter_file or b"")
    return bool(is_torchs) and handle.counter_offset < _COUNTERS_PER_FILE


def _local_index(name: str, handle: CudaHandle, device: torch.device) -> int:
    """The sender numbers GPUs in its own way, so its index is taken to mean the engine's GPU."""
    if isinstance(handle.device, int):
        return device.index
    for index in range(torch.cuda.device_count()):
        if gpu_uuid(index) == handle.device.removeprefix("GPU-"):
            return index
    raise WeightUpdateError(f"{name} is on the GPU {handle.device}, which the server cannot see")


def _forget_last_error(device: torch.device) -> None:
    """CUDA may report a failed call again, at this thread's next launch."""
    with suppress(RuntimeError):
        torch.zeros(1, device=device)
