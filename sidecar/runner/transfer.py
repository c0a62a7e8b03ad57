"""Copies between host and device that never make the host wait."""

from collections.abc import Mapping

import numpy as np
import torch

Arrays = Mapping[str, np.ndarray]
Inputs = Mapping[str, torch.Tensor]

_ALIGNMENT = 4  # int32s; Triton compiles a kernel again for a pointer that is not 16-byte aligned


def to_device(values: np.ndarray, device: torch.device) -> torch.Tensor:
    tensor = torch.from_numpy(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    """A copy that can be read once the stream has reached this point."""
    return tensor.to("cpu", non_blocking=True, copy=True)


def packed_size(arrays: Arrays) -> int:
    return sum(_padded(array) for array in arrays.values())


def pack(arrays: Arrays, packed: torch.Tensor) -> None:
    """A step's integer arrays end to end, for one copy."""
    cells, start = packed.numpy(), 0
    for array in arrays.values():
        cells[start : start + array.size] = array.ravel()
        start += _padded(array)


def unpack(packed: torch.Tensor, arrays: Arrays) -> Inputs:
    views, start = {}, 0
    for name, array in arrays.items():
        views[name] = packed[start : start + array.size].view(array.shape)
        start += _padded(array)
    return views


def upload(arrays: Arrays, device: torch.device) -> Inputs:
    """Torch recycles the pinned memory safely."""
    packed = torch.empty(packed_size(arrays), dtype=torch.int32, pin_memory=device.type == "cuda")
    pack(arrays, packed)
    return unpack(packed.to(device, non_blocking=True), arrays)


def pad(values: np.ndarray, length: int, filler: int) -> np.ndarray:
    padded = np.full(length, filler, np.int32)
    padded[: len(values)] = values
    return padded


def _padded(array: np.ndarray) -> int:
    return array.size + -array.size % _ALIGNMENT
