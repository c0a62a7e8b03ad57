"""The gated RMS norms that follow the delta rule and the scan."""

import torch
import triton
import triton.language as tl

from sidecar.kernels.blocks import next_power_of_2
from sidecar.kernels.overlap import await_inputs, let_next_start, overlapping


@triton.jit
def _gated_norm(
    x_ptr, gate_ptr, weight_ptr, out_ptr, gate_stride, eps,
    HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr,
    OVERLAPS: tl.constexpr,
):  # fmt: skip
    let_next_start(OVERLAPS)
    await_inputs(OVERLAPS)
    token = tl.program_id(0).to(tl.int64)
    heads, dims = tl.arange(0, BLOCK_H)[:, None], tl.arange(0, BLOCK_D)[None, :]
    columns, inside = heads * DIM + dims, (heads < HEADS) & (dims < DIM)
    x = tl.load(x_ptr + token * HEADS * DIM + columns, inside, 0.0).to(tl.float32)
    gate = tl.load(gate_ptr + token * gate_stride + columns, inside, 0.0).to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x, 1) / DIM + eps)[:, None] * tl.load(
        weight_ptr + dims, dims < DIM, 0.0
    )
    tl.store(out_ptr + token * HEADS * DIM + columns, x * gate * tl.sigmoid(gate), inside)


# The order of a sum follows the loads' layout, which must not follow where the gate was cut from.
@triton.jit(do_not_specialize=["gate_ptr", "gate_stride"])
def _gated_group_norm(
    x_ptr, gate_ptr, weight_ptr, out_ptr, gate_stride, eps,
    GROUPS: tl.constexpr, DIM: tl.constexpr, GATES_FIRST: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token, dims = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    columns, inside = tl.program_id(1) * DIM + dims, dims < DIM
    cells = token * GROUPS * DIM + columns
    x = tl.load(x_ptr + cells, inside, 0.0)
    gate = tl.load(gate_ptr + token * gate_stride + columns, inside, 0.0).to(tl.float32)
    gate *= tl.sigmoid(gate)
    if GATES_FIRST:
        x *= gate
    x *= tl.rsqrt(tl.sum(x * x) / DIM + eps) * tl.load(weight_ptr + columns, inside, 0.0)
    tl.store(out_ptr + cells, x if GATES_FIRST else x * gate, inside)


def gated_norm(
    x: torch.Tensor, gate: torch.Tensor, weight: torch.Tensor, eps: float
) -> torch.Tensor:
    """Each head's RMS norm, times `silu(gate)`, as one row for each token."""
    (tokens, heads, dim), out = x.shape, torch.empty_like(x).flatten(1)
    blocks = map(next_power_of_2, (heads, dim))
    _gated_norm[(tokens,)](
        x, gate, weight, out, gate.stride(0), eps, heads, dim, *blocks, **overlapping(x)
    )
    return out


def gated_group_norm(
    x: torch.Tensor,
    gate: torch.Tensor,
    weight: torch.Tensor,
    groups: int,
    eps: float,
    gates_first: bool,
) -> torch.Tensor:
    """The RMS norm of each group of fp32 columns, with `silu(gate)` before it or after it."""
    out, dim = gate.new_empty(x.shape), x.shape[1] // groups
    block = next_power_of_2(dim)
    _gated_group_norm[len(x), groups](
        x.contiguous(), gate, weight, out, gate.stride(0), eps, groups, dim, gates_first, block,
        num_warps=min(max(block // 256, 1), 16),
    )  # fmt: skip
    return out
