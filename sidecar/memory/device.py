"""What a device has free, and how to hand back what torch has cached."""

import psutil
import torch

from sidecar.errors import EngineStateError

# The driver zeroes freed memory before it lends it again. One huge allocation waits for all of
# that, and several smaller ones take what is ready.
PIECE_BYTES = 2**30


def current_gpu() -> int:
    """This thread's, without starting CUDA in a process that has not used it."""
    return torch.cuda.current_device() if torch.cuda.is_initialized() else 0


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return psutil.virtual_memory().available


def total_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total


def empty_cache(device: torch.device) -> None:
    """Torch keeps freed blocks for the stream that used them, where nobody else can have them."""
    if device.type == "cuda":
        torch.cuda.empty_cache()


def require_free(device: torch.device, num_bytes: int, purpose: str) -> None:
    if (free := free_bytes(device)) < num_bytes:
        raise EngineStateError(
            f"not enough memory for {purpose}: it takes {gib(num_bytes)}, "
            f"and {device} has {gib(free)} free"
        )


def gib(num_bytes: float) -> str:
    return f"{num_bytes / 2**30:.2f} GiB"
