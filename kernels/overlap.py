"""Programmatic dependent launch: from Hopper on, a kernel may start while the one before it ends.

Before `await_inputs`, a kernel writes nothing, and reads only what no kernel of its step writes:
weights, positions, slots and work lists. Each launch has a program that calls it, so a kernel's
end implies the end of all before it.

Two kernels that need nothing of each other can run side by side. The first lets the next start
only after its own `await_inputs`, and the second then needs `adopt_inputs` alone until its end.
"""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from sidecar.kernels import chip


def overlapping(tensor: torch.Tensor) -> dict[str, bool]:
    """The arguments of a launch on the tensor's device."""
    if chip.of(tensor.device).capability >= 90:
        return {"OVERLAPS": True, "launch_pdl": True}
    return {"OVERLAPS": False}


@triton.jit
def let_next_start(OVERLAPS: tl.constexpr):
    if OVERLAPS:
        gdc_launch_dependents()


@triton.jit
def await_inputs(OVERLAPS: tl.constexpr):
    if OVERLAPS:
        gdc_wait()


@triton.jit
def adopt_inputs(OVERLAPS: tl.constexpr):
    """See the inputs that the kernel before has awaited, and not older lines of the L1 cache."""
    if OVERLAPS:
        tl.inline_asm_elementwise("fence.acq_rel.gpu; mov.u32 $0, 0;", "=r", [], tl.int32, False, 1)


@triton.jit
def prefetch(pointers):
    """Start to bring each pointer's line of 128 bytes into the L2 cache."""
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [pointers], tl.int32, False, 1
    )
