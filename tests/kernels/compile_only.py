"""Compile every kernel for the GPU architecture in argv, on a machine without one.

It replaces Triton's driver, so it runs in a process of its own. Each line of output is a kernel's
name and its shared memory in bytes.
"""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from sidecar.kernels import attention, attention_plan, linear, overlap
from sidecar.kernels.fetch import fetch
from sidecar.kernels.ops import triton_ops
from sidecar.kernels.sampling_state import SamplingState


class AbsentGpu:
    def get_current_target(self):
        return GPUTarget("cuda", int(sys.argv[1]), 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_instead_of_launching(kernel, grid):
    def compile_for(*args, **options):
        compiled = kernel.warmup(*args, grid=grid, **options)
        print(compiled.name, compiled.metadata.shared)

    return compile_for


def main():
    triton.runtime.driver.set_active(AbsentGpu())
    JITFunction.__getitem__ = compile_instead_of_launching
    ops, ints = triton_ops(), torch.zeros(4, 6, dtype=torch.int32)
    x, floats = torch.zeros(4, 1024, dtype=torch.bfloat16), torch.zeros(4, 1024)
    is_hopper = sys.argv[1] == "90"
    overlap.can_overlap = lambda _: is_hopper
    linear._hopper_multiprocessors = lambda _: 132 * is_hopper
    weight = x.new_zeros(6144, 1024)
    for rows in (x, x.new_zeros(64, 1024)):
        ops.gate(rows, weight, None)
        parts = ops.project(rows, weight[:1024], x[0])
    fetch(ints, ints, 4)
    ops.add_rms_norm(parts, floats, x, 1e-6)
    ops.rope_and_store(parts, x.new_zeros(2, 1, 2, 16, 128), ints, ints, x, x, x, 1e-6)
    ops.rope_and_store(x[None], x.new_zeros(2, 1, 2, 16, 64), ints, ints, x, None, None, 1e-6)
    state = SamplingState(floats, ints.long(), ints, floats, ints.byte(), ints)
    ops.sample(x.new_zeros(4, 151_936), ints, ints, state, floats)
    ops.nucleus(x.new_zeros(4, 151_936), ints, ints, state)
    for dtype, dim, window in [(x.dtype, 128, None), (x.dtype, 256, 9), (torch.float32, 64, 9)]:
        q, kv = torch.zeros(4, 4, dim, dtype=dtype), torch.zeros(2, 1, 2, 16, dim, dtype=dtype)
        tiling = attention_plan.prefill_tiling(2, dim, dtype.itemsize)
        attention.prefill_attention(q, kv, ints, ints, ints, window, tiling)
        tiling = attention_plan.decode_tiling(2, dim, dtype.itemsize, 2, 132)
        attention.decode_attention(q, kv, ints, ints, ints, ints, window, tiling)


if __name__ == "__main__":
    main()
