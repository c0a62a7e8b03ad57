"""Reads a GPU's properties, once."""

import functools
from typing import Any, NamedTuple

import torch


class Chip(NamedTuple):
    """What the choice of a kernel's tiles needs to know of a GPU."""

    capability: int  # 90 for an H100
    multiprocessors: int
    shared_kib: int  # the most shared memory that one program may take

    @property
    def is_hopper(self) -> bool:
        return self.capability // 10 == 9


_INTERPRETER = Chip(0, 2, 227)


@functools.cache
def of(device: torch.device) -> Chip:
    if device.type != "cuda":
        return _INTERPRETER
    gpu: Any = torch.cuda.get_device_properties(device)
    shared_kib = gpu.shared_memory_per_block_optin // 1024
    return Chip(10 * gpu.major + gpu.minor, gpu.multi_processor_count, shared_kib)
