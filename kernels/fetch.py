"""A copy from pinned host memory. As a kernel, it needs no switch to the copy engine."""

import torch
import triton
import triton.language as tl

from sidecar.kernels.blocks import cdiv

_BLOCK = 1024


@triton.jit(do_not_specialize=["count"])
def _fetch(source_ptr, target_ptr, count, BLOCK: tl.constexpr):
    cells = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target_ptr + cells, tl.load(source_ptr + cells, cells < count), cells < count)


def fetch(pinned: torch.Tensor, target: torch.Tensor, count: int) -> None:
    """Torch does not know of this read, so the caller keeps `pinned` as it is until it is done."""
    _fetch[(cdiv(count, _BLOCK),)](pinned, target, count, _BLOCK)
