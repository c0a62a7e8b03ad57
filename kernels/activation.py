"""The gated activation of the MLP."""

import torch
import triton
import triton.language as tl

from sidecar.kernels.overlap import await_inputs, let_next_start, overlapping

_BLOCK = 1024


@triton.jit
def _silu_and_mul(
    gate_up_ptr, out_ptr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAPS: tl.constexpr
):
    let_next_start(OVERLAPS)
    await_inputs(OVERLAPS)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gate_ptr = gate_up_ptr + token * 2 * WIDTH + columns
    gate = tl.load(gate_ptr, inside, 0.0).to(tl.float32)
    up = tl.load(gate_ptr + WIDTH, inside, 0.0).to(tl.float32)
    tl.store(out_ptr + token * WIDTH + columns, gate * tl.sigmoid(gate) * up, inside)


def silu_and_mul(gate_up: torch.Tensor) -> torch.Tensor:
    """`silu(gate) * up`, from rows that hold `gate` and then `up`."""
    tokens, width = gate_up.shape[0], gate_up.shape[1] // 2
    out = gate_up.new_empty(tokens, width)
    _silu_and_mul[tokens, triton.cdiv(width, _BLOCK)](
        gate_up, out, width, _BLOCK, **overlapping(out)
    )
    return out
