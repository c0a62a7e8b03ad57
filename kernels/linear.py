"""Matrix products of few rows, whose time is that of reading the weights.

A program reads a band of a weight's rows. It starts before its input is ready and fetches into the
L2 cache meanwhile, so memory stays busy during the small kernels between two products. More rows,
other GPUs and odd shapes go to cuBLAS.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch.nn import functional

from sidecar.kernels.activation import silu_and_mul
from sidecar.kernels.overlap import await_inputs, let_next_start, overlapping, prefetch

MAX_ROWS = 64
_BAND = tl.constexpr(64)  # the least that Hopper's matrix instruction takes
_PREFETCHED = tl.constexpr(256)  # of each row; fetching more gained nothing
_SHARED_BYTES = 228 * 1024  # of one of Hopper's multiprocessors


class Tiling(NamedTuple):
    parts: int  # programs that share a band, each with a range of the inputs
    tokens: int
    depth: int  # inputs in each step of a program's loop
    stages: int


@triton.jit(do_not_specialize=["rows"])
def _product(
    x_ptr, weight_ptr, bias_ptr, out_ptr, rows,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, IS_GATED: tl.constexpr, PARTS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    RANGE: tl.constexpr = INPUTS // PARTS
    part = tl.program_id(1)
    columns = tl.program_id(0) * _BAND + tl.arange(0, _BAND)[:, None]
    gate_ptr = weight_ptr + columns.to(tl.int64) * INPUTS + part * RANGE
    up_ptr = gate_ptr + OUTPUTS * INPUTS
    if OVERLAPS:
        lines = tl.minimum(tl.arange(0, _PREFETCHED // 64) * 64, RANGE - 64)[None, :]
        prefetch(gate_ptr + lines)
        if IS_GATED:
            prefetch(up_ptr + lines)
    await_inputs(OVERLAPS)

    tokens, steps = tl.arange(0, BLOCK_M)[None, :], tl.arange(0, BLOCK_K)
    x_ptr += part * RANGE + tokens * INPUTS + steps[:, None]
    gate_ptr, up_ptr = gate_ptr + steps[None, :], up_ptr + steps[None, :]
    gate = tl.zeros([_BAND, BLOCK_M], tl.float32)
    up = tl.zeros([_BAND, BLOCK_M], tl.float32)
    for start in range(0, RANGE, BLOCK_K):
        x = tl.load(x_ptr + start, tokens < rows, 0.0)
        gate = tl.dot(tl.load(gate_ptr + start, eviction_policy="evict_first"), x, gate)
        if IS_GATED:
            up = tl.dot(tl.load(up_ptr + start, eviction_policy="evict_first"), x, up)
    let_next_start(OVERLAPS)  # any earlier, and the next product's fetches would slow ours

    if bias_ptr is not None:
        gate += tl.where(part == 0, tl.load(bias_ptr + columns).to(tl.float32), 0.0)
        if IS_GATED:
            up += tl.load(bias_ptr + OUTPUTS + columns).to(tl.float32)
    if IS_GATED:
        gate = gate * tl.sigmoid(gate) * up
    tl.store(out_ptr + (part * rows + tokens) * OUTPUTS + columns, gate, tokens < rows)


def project(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """The product as `[part, token, output]`. The kernel that reads it sums the parts."""
    if not (tiling := choose_tiling(x, len(weight), is_gated=False)):
        return functional.linear(x, weight, bias)[None]
    out = x.new_empty(tiling.parts, len(x), len(weight), dtype=torch.float32)
    return _launch(x, weight, bias, out, tiling)


def gate(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """`silu(gate) * up`, from a weight that holds the rows of `gate` and then those of `up`."""
    if not (tiling := choose_tiling(x, len(weight) // 2, is_gated=True)):
        return silu_and_mul(functional.linear(x, weight, bias))
    return _launch(x, weight, bias, x.new_empty(len(x), len(weight) // 2), tiling)


def choose_tiling(x: torch.Tensor, outputs: int, is_gated: bool) -> Tiling | None:
    """About a program for each multiprocessor, and all at once: a second wave would be slow."""
    (rows, inputs), (bands, rest) = x.shape, divmod(outputs, _BAND.value)
    if rows > MAX_ROWS or rest or inputs % 128 or not (chip := _hopper_multiprocessors(x)):
        return None
    splits = [n for n in (2, 4, 8) if bands * n <= 1.5 * chip and inputs % (128 * n) == 0]
    parts = 1 if is_gated else max(splits, default=1)
    tokens = max(triton.next_power_of_2(rows), 16)
    room = _SHARED_BYTES // triton.cdiv(bands * parts, chip) - 1024
    for depth in (128, 64):
        stages = min(room // (2 * depth * (_BAND.value * (1 + is_gated) + tokens)), 4)
        if stages >= 3 and 3 * bands * parts >= chip:
            return Tiling(parts, tokens, depth, stages)
    return None


def _hopper_multiprocessors(x: torch.Tensor) -> int:
    if not (x.is_cuda and x.element_size() == 2):
        return 0
    chip = torch.cuda.get_device_properties(x.device)
    return chip.multi_processor_count if chip.major == 9 else 0


def _launch(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    out: torch.Tensor,
    tiling: Tiling,
) -> torch.Tensor:
    (rows, inputs), outputs = x.shape, out.shape[-1]
    _product[outputs // _BAND.value, tiling.parts](
        x.contiguous(), weight, bias, out, rows, inputs, outputs, outputs < len(weight),
        tiling.parts, tiling.tokens, tiling.depth, num_stages=tiling.stages, **overlapping(x),
    )  # fmt: skip
    return out
