"""The gated activation of the MLP: "silu", or "gelu" in its tanh form."""

import torch
import triton
import triton.language as tl

from sidecar.kernels.blocks import cdiv
from sidecar.kernels.overlap import await_inputs, let_next_start, overlapping

_BLOCK = 1024
GELU_SCALE, GELU_CUBIC = tl.constexpr(1.5957691216057308), tl.constexpr(0.044715)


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
    gate_ptr = gate_up_ptr + token * 2 * WIDTH + columns
    gate = sum_parts(gate_ptr, inside, tl.num_programs(0) * 2 * WIDTH, PARTS)
    up = sum_parts(gate_ptr + WIDTH, inside, tl.num_programs(0) * 2 * WIDTH, PARTS)
    tl.store(out_ptr + token * WIDTH + columns, gated(gate, up, ACTIVATION), inside)


def activate(gate_up: torch.Tensor, activation: str, dtype: torch.dtype) -> torch.Tensor:
    """`activation(gate) * up`, from parts whose rows hold `gate` and then `up`."""
    parts, tokens, width = *gate_up.shape[:2], gate_up.shape[2] // 2
    out = gate_up.new_empty(tokens, width, dtype=dtype)
    _activate[tokens, cdiv(width, _BLOCK)](
        gate_up, out, width, parts, activation, _BLOCK, **overlapping(out)
    )
    return out
