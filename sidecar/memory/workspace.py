"""A stream for capturing CUDA graphs, whose cuBLAS workspace nobody else can get.

Torch keeps a workspace for each thread and stream, and a graph records its address. Any code in the
process may free them all, as `torch.compile(mode="reduce-overhead")` does. So ours come from a
private pool, where freed memory stays mapped and is lent to no tensor of the trainer's.
"""

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

_NON_BLOCKING = 1  # or a capture would forbid other threads the default stream


@contextmanager
def capture_stream() -> Iterator[None]:
    """What is captured in the scope must be replayed on the stream that is current before it."""
    stream, pool = _companion(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        with torch.cuda.use_mem_pool(pool) if pool else nullcontext():
            x = torch.zeros(16, 16, dtype=torch.float16, device=stream.device)
            torch.addmm(x[0], x, x @ x)  # a bias takes cuBLASLt, which may have its own workspace
        stream.synchronize()
        yield


@functools.cache
def _companion(replaying: torch.cuda.Stream) -> tuple[torch.cuda.Stream, torch.cuda.MemPool | None]:
    """They last as long as torch's own 32 streams and their workspaces: for the process's life.

    The stream is a new one, since any of torch's may have a workspace in ordinary memory already.
    """
    handle = ctypes.c_void_p()
    if status := ctypes.CDLL("libcuda.so.1").cuStreamCreate(ctypes.byref(handle), _NON_BLOCKING):
        raise RuntimeError(f"could not create a CUDA stream: error {status}")
    # With cudaMallocAsync, torch has neither pools nor that mode of compiling.
    pool = torch.cuda.MemPool() if torch.cuda.get_allocator_backend() == "native" else None
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(pool))  # a forked child's exit must not free it
    return torch.cuda.ExternalStream(handle.value, replaying.device), pool
