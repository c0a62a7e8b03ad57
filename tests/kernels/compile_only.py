"""Compile every kernel for the GPU architecture in argv, on a machine without one.

It replaces Triton's driver, so it runs in a process of its own. Each line of output is a kernel's
name and its shared memory in bytes.
"""

import re
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from sidecar.kernels import attention, attention_plan, linear, overlap
from sidecar.kernels.cache import LayerCache
from sidecar.kernels.fetch import fetch
from sidecar.kernels.matrix import Matrix
from sidecar.kernels.ops import triton_ops
from sidecar.kernels.routing import Factors, Mixture
from sidecar.kernels.sampling_state import SamplingState
from tests.kernels.matrices import quantized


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
        shuffled = re.findall(r"(%\S+) = tt.reshape \S+ allow_reorder", compiled.asm["ttir"])
        indexed = re.findall(r'"tt.reduce"\((%\S+),', compiled.asm["ttir"])
        assert not {*shuffled} & {*indexed}, f"{compiled.name} takes an argmax in any order"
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
        ops.gate(rows, Matrix(weight), "silu")
        parts = ops.project(rows, Matrix(weight[:1024], x[0]))
    schemes = ["int8", "int4-weights", *["fp8"] * (sys.argv[1] != "80")]
    for scheme in schemes:
        ops.gate(x.new_zeros(200, 1024), quantized(weight[:200], scheme), "gelu")
    experts = Matrix(weight.view(3, 2048, 1024)), Matrix(weight[:3072].view(3, 1024, 1024))
    for rows in (x, x.new_zeros(200, 1024)):
        ops.mix_experts(rows, Mixture(x[:3], *experts, 2, True, "silu"), ints, ints.short())
    factors = Factors(x.new_zeros(1, 256, 1024), x.new_zeros(1, 1024, 256), (1024,))
    ops.add_adapters(parts, x, factors, ints.new_zeros(1, 65))
    fetch(ints, ints, 4)
    ops.add_rms_norm(parts, floats, x, 1e-6, 1.0, x)
    state = SamplingState(floats, ints.long(), ints, floats, ints.byte(), ints)
    ops.sample(x.new_zeros(4, 151_936), ints, ints, state, floats)
    ops.nucleus(x.new_zeros(4, 151_936), ints, ints, state)
    ops.score(x.new_zeros(4, 151_936), floats, ints.long())
    triton_ops(is_fixed=True).gate(x, Matrix(weight), "silu")
    ancestry = None  # only for the first
    for dtype, kv_dtype, dim, options in [
        (x.dtype, x.dtype, 128, {}),
        (x.dtype, torch.float8_e4m3fn, 128, {"scales": floats}),
        (x.dtype, x.dtype, 256, {"window": 9, "softcap": 50.0}),
        (torch.float32, torch.float32, 64, {"window": 9}),
    ]:
        q = torch.zeros(4, 4, dim, dtype=dtype)
        cache = LayerCache(torch.zeros(2, 1, 2, 16, dim, dtype=kv_dtype), **options)
        ops.rope_and_store(parts.new_zeros(2, 4, 8 * dim), cache, ints, ints, q[0], q, q, 1e-6)
        tiling = attention_plan.prefill_tiling(2, dim, dtype.itemsize)
        attention.prefill_attention(q, cache, ints, ints, ints, tiling)
        tiling = attention_plan.fixed_tiling(2, dim, dtype.itemsize, 16 * is_hopper, 4)
        attention.fixed_attention(q, cache, ints, ints, ints, tiling)
        tiling = attention_plan.decode_tiling(2, dim, dtype.itemsize, kv_dtype.itemsize, 2, 132, 4)
        attention.decode_attention(q, cache, ints, ints, ints, ints, tiling, ancestry)
        ancestry = ints


if __name__ == "__main__":
    main()
