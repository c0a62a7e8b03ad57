"""The MLP's activation, and the gate behind attention.

An activation is "silu" or "gelu" in its tanh form, which are gated, or "relu2".
"""

import torch
import triton
import triton.language as tl

from sidecar.kernels.blocks import cdiv, next_power_of_2
from sidecar.kernels.overlap import await_inputs, let_next_start, overlapping

_BLOCK = 1024
GELU_SCALE, GELU_CUBIC = tl.constexpr(1.5957691216057308), tl.constexpr(0.044715)


def has_gate(activation: str) -> bool:
    """Whether its matrix holds the rows of a gate, before those of `up`."""
    return activation not in ("", "relu2")


HAS_GATE = triton.constexpr_function(has_gate)  # for kernels; a call of it would slow a launch


@triton.jit
def sum_parts(cells, wanted, part_size, PARTS: tl.constexpr):
    """A product may come in parts, which its reader adds up in fp32."""
    total = tl.load(cells, wanted, 0.0).to(tl.float32)
    for part in tl.static_range(1, PARTS):
        total += tl.load(cells + part * part_size, wanted, 0.0)
    return total


@triton.jit
def gated(gate, up, ACTIVATION: tl.constexpr):
    logit = gate
    if ACTIVATION == "gelu":
        logit = GELU_SCALE * (gate + GELU_CUBIC * gate * gate * gate)
    return gate * tl.sigmoid(logit) * up


@triton.jit
def squared_relu(x):
    return tl.where(x < 0, 0.0, x * x)  # a maximum would drop NaN


@triton.jit
def _activate(
    gate_up_ptr, out_ptr,
    WIDTH: tl.constexpr, PARTS: tl.constexpr, ACTIVATION: tl.constexpr, BLOCK: tl.constexpr,
    OVERLAPS: tl.constexpr,
):  # fmt: skip
    let_next_start(OVERLAPS)
    await_inputs(OVERLAPS)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    HALVES: tl.constexpr = 1 + HAS_GATE(ACTIVATION)
    row_ptr = gate_up_ptr + token * HALVES * WIDTH + columns
    first = sum_parts(row_ptr, inside, tl.num_programs(0) * HALVES * WIDTH, PARTS)
    if HAS_GATE(ACTIVATION):
        up = sum_parts(row_ptr + WIDTH, inside, tl.num_programs(0) * HALVES * WIDTH, PARTS)
        tl.store(out_ptr + token * WIDTH + columns, gated(first, up, ACTIVATION), inside)
    else:
        tl.store(out_ptr + token * WIDTH + columns, squared_relu(first), inside)


def activate(gate_up: torch.Tensor, activation: str, dtype: torch.dtype) -> torch.Tensor:
    """`activation(gate) * up`, from parts whose rows hold `gate` and then `up`, or `relu2(up)`."""
    parts, tokens, width = *gate_up.shape[:2], gate_up.shape[2] >> has_gate(activation)
    out = gate_up.new_empty(tokens, width, dtype=dtype)
    _activate[tokens, cdiv(width, _BLOCK)](
        gate_up, out, width, parts, activation, _BLOCK, **overlapping(out)
    )
    return out


@triton.jit(do_not_specialize=["part_stride"])
def _gate_heads(
    x_ptr, gate_ptr, out_ptr, part_stride,
    TOKEN_STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr,
    PARTS: tl.constexpr, BLOCK: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    let_next_start(OVERLAPS)
    await_inputs(OVERLAPS)
    token, head, dims = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK)
    gate_ptr += token * TOKEN_STRIDE + head * HEAD_STRIDE + dims
    opening = tl.sigmoid(sum_parts(gate_ptr, dims < DIM, part_stride, PARTS))
    cells = (token * HEADS + head) * DIM + dims
    tl.store(out_ptr + cells, tl.load(x_ptr + cells, dims < DIM) * opening, dims < DIM)


def gate_heads(x: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
    """`x * sigmoid(gate)`, of `[token, head, dim]`. The gate comes in parts."""
    (tokens, heads, dim), out = x.shape, x.new_empty(x.shape)
    _gate_heads[tokens, heads](
        x.contiguous(), gate, out, *gate.stride()[:3], heads, dim, len(gate), next_power_of_2(dim),
        num_warps=1, **overlapping(x),
    )  # fmt: skip
    return out
