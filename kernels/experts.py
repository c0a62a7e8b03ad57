"""A mixture of experts in three launches: route, gate and project.

Routing files each (choice, token) pair in its expert's list, and opens a tile whenever a list
starts a new one. So nothing is sorted, and only the experts in use are read. The order in a list
varies from run to run, and no result depends on it.
"""

import math

import torch
import triton
import triton.language as tl

from sidecar.config import PAGE_SIZE
from sidecar.kernels.activation import HAS_GATE, has_gate
from sidecar.kernels.blocks import cdiv, next_power_of_2
from sidecar.kernels.linear import invariant_linear
from sidecar.kernels.matrix import Matrix
from sidecar.kernels.overlap import await_inputs, let_next_start, overlapping
from sidecar.kernels.product import (
    INVARIANT_TOKENS,
    form_of,
    group_of,
    inputs_for,
    multiply,
    plain_tiling,
)
from sidecar.kernels.routing import Mixture

_FIRST_REAL_SLOT = tl.constexpr(PAGE_SIZE)  # padding tokens write to page 0, and get no expert
_BAND = 128  # the outputs of one program of `_transposed_product`


@triton.jit
def _groups_ahead(scores, experts, SIZE: tl.constexpr, GROUPS: tl.constexpr, BY_TWO: tl.constexpr):
    """For each expert, how many groups are better than its own."""
    groups, own = experts // SIZE, tl.zeros_like(scores)
    for group in tl.static_range(GROUPS):
        members = tl.where(groups == group, scores, -float("inf"))
        score, best = tl.max(members, 0, return_indices=True)
        if BY_TWO:
            score += tl.max(tl.where(experts == best, -float("inf"), members))
        own = tl.where(groups == group, score, own)
    ahead = tl.zeros_like(groups)
    for group in tl.static_range(GROUPS):
        score = tl.max(tl.where(groups == group, own, -float("inf")))
        ahead += ((score > own) | ((score == own) & (group < groups))).to(tl.int32)
    return ahead


@triton.jit
def _route(
    logits_ptr, bias_ptr, scales_ptr, slots_ptr, record_ptr, record_stride, weights_ptr, counts_ptr,
    lists_ptr, tiles_ptr,
    EXPERTS: tl.constexpr, CHOICES: tl.constexpr, NORMALIZES: tl.constexpr,
    IS_SIGMOID: tl.constexpr, SCALE: tl.constexpr, GROUPS: tl.constexpr, KEPT: tl.constexpr,
    EPSILON: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_M: tl.constexpr,
    OVERLAPS: tl.constexpr,
):  # fmt: skip
    let_next_start(OVERLAPS)
    token, num_tokens = tl.program_id(0), tl.num_programs(0)
    experts, choices = tl.arange(0, BLOCK_E), tl.arange(0, BLOCK_C)
    slot = tl.load(slots_ptr + token).to(tl.int64)
    await_inputs(OVERLAPS)
    logits = tl.load(logits_ptr + token * EXPERTS + experts, experts < EXPERTS, -float("inf"))
    logits = logits.to(tl.float32)
    top = tl.max(logits)
    left = logits
    if IS_SIGMOID:
        sigmoids = tl.sigmoid(logits)
        if bias_ptr is not None:
            left = sigmoids + tl.load(bias_ptr + experts, experts < EXPERTS, -float("inf"))
        else:
            left = tl.where(experts < EXPERTS, sigmoids, -float("inf"))
    # Also a token that is NaN must choose distinct experts that exist.
    left = tl.where((left > -1e30) | (experts >= EXPERTS), left, -1e30)
    if KEPT < GROUPS:
        ahead = _groups_ahead(left, experts, EXPERTS // GROUPS, GROUPS, IS_SIGMOID)
        left = tl.where(ahead < KEPT, left, tl.minimum(left, -2e30))
    chosen, weights = tl.zeros([BLOCK_C], tl.int32), tl.zeros([BLOCK_C], tl.float32)
    for choice in tl.static_range(CHOICES):
        logit, expert = tl.max(left, 0, return_indices=True)
        chosen = tl.where(choices == choice, expert, chosen)
        if IS_SIGMOID:
            weight = tl.sum(tl.where(experts == expert, sigmoids, 0.0))
        else:
            weight = tl.exp(logit - top)
        weights = tl.where(choices == choice, weight, weights)
        left = tl.where(experts == expert, -float("inf"), left)
    if not IS_SIGMOID:
        weights /= tl.sum(weights) if NORMALIZES else tl.sum(tl.exp(logits - top))
    elif NORMALIZES:
        weights /= tl.sum(weights) + EPSILON
    if SCALE != 1:
        weights *= SCALE
    if scales_ptr is not None:
        weights *= tl.load(scales_ptr + chosen)

    is_real = choices < tl.where(slot >= _FIRST_REAL_SLOT, CHOICES, 0)
    pairs = choices * num_tokens + token
    tl.store(weights_ptr + pairs, weights, is_real)
    if record_ptr is not None:
        tl.store(record_ptr + slot * record_stride + choices, chosen, is_real)
    places = tl.atomic_add(counts_ptr + chosen, 1, is_real, sem="relaxed")
    tl.store(lists_ptr + chosen * num_tokens + places, pairs, is_real)
    opens = is_real & (places % BLOCK_M == 0)
    tiles = tl.atomic_add(counts_ptr + EXPERTS + 0 * chosen, 1, opens, sem="relaxed")
    tl.store(tiles_ptr + tiles, chosen * num_tokens + places, opens)


@triton.jit(do_not_specialize=["num_tokens"])
def _expert_product(
    x_ptr, x_scales_ptr, weight_ptr, scales_ptr, order_ptr, out_ptr, weights_ptr, counts_ptr,
    lists_ptr, tiles_ptr, num_tokens,
    EXPERTS: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, ACTIVATION: tl.constexpr,
    GROUP: tl.constexpr, BAND: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr,
    FORM: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    """With an activation it reads a row for each token, and otherwise one for each pair."""
    await_inputs(OVERLAPS)
    num_tiles, first = tl.load(counts_ptr + EXPERTS), tl.load(tiles_ptr + tl.program_id(1))
    if tl.program_id(1) < num_tiles:
        expert, lanes = first // num_tokens, tl.arange(0, BLOCK_M)
        live = first % num_tokens + lanes < tl.load(counts_ptr + expert)
        pairs = tl.load(lists_ptr + first + lanes, live, 0)
        columns = tl.program_id(0) * BAND + tl.arange(0, BAND)
        IS_FIRST: tl.constexpr = ACTIVATION != ""
        rows = expert * (OUTPUTS * (1 + HAS_GATE(ACTIVATION))) + tl.minimum(columns, OUTPUTS - 1)
        out = multiply(
            x_ptr, x_scales_ptr, pairs % num_tokens if IS_FIRST else pairs, live, weight_ptr,
            scales_ptr, None, rows, 0, INPUTS, INPUTS, OUTPUTS, ACTIVATION, GROUP, BLOCK_K, "",
            OVERLAPS, FORM, None, None if order_ptr is None else order_ptr + expert * INPUTS,
        )  # fmt: skip
        if not IS_FIRST:
            out *= tl.load(weights_ptr + pairs, live, 0.0)[None, :]
        cells = pairs.to(tl.int64)[None, :] * OUTPUTS + columns[:, None]
        tl.store(out_ptr + cells, out, live[None, :] & (columns < OUTPUTS)[:, None])


@triton.jit(do_not_specialize=["num_tokens"])
def _transposed_product(
    x_ptr, weight_ptr, scales_ptr, bias_ptr, out_ptr, weights_ptr, counts_ptr, lists_ptr, tiles_ptr,
    num_tokens,
    EXPERTS: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, SLOPE: tl.constexpr,
    LIMIT: tl.constexpr, BAND: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr,
    GROUP: tl.constexpr, FORM: tl.constexpr,
):  # fmt: skip
    """`_expert_product` for a mixture with a `clamp`. With a `SLOPE`, it is the gate's."""
    if tl.program_id(1) < tl.load(counts_ptr + EXPERTS):
        first = tl.load(tiles_ptr + tl.program_id(1))
        expert, lanes = (first // num_tokens).to(tl.int64), tl.arange(0, BLOCK_M)[:, None]
        live = first % num_tokens + lanes < tl.load(counts_ptr + expert)
        pairs = tl.load(lists_ptr + first + lanes, live, 0).to(tl.int64)
        columns = tl.program_id(0) * BAND + tl.arange(0, BAND)[None, :]
        if GROUP:  # packed weights are not transposed
            places = tl.arange(0, BLOCK_M)
            is_live = first % num_tokens + places < tl.load(counts_ptr + expert)
            own = tl.load(lists_ptr + first + places, is_live, 0)
            outputs = tl.minimum(tl.program_id(0) * BAND + tl.arange(0, BAND), OUTPUTS - 1)
            total = tl.trans(multiply(
                x_ptr, None, own % num_tokens if SLOPE > 0 else own, is_live, weight_ptr,
                scales_ptr, None, expert * OUTPUTS + outputs, 0, INPUTS, INPUTS, OUTPUTS, "", GROUP,
                BLOCK_K, "", False, FORM,
            ))  # fmt: skip
        else:
            rows = x_ptr + (pairs % num_tokens if SLOPE > 0 else pairs) * INPUTS
            band = weight_ptr + expert * INPUTS * OUTPUTS + columns
            total = tl.zeros([BLOCK_M, BAND], tl.float32)
            for start in range(0, INPUTS, BLOCK_K):
                steps = start + tl.arange(0, BLOCK_K)
                x = tl.load(rows + steps[None, :], live & (steps < INPUTS)[None, :], 0.0)
                inside = (steps < INPUTS)[:, None] & (columns < OUTPUTS)
                weight = tl.load(band + steps[:, None] * OUTPUTS, inside, 0.0)
                total = tl.dot(x, weight, total, input_precision="ieee")
        if bias_ptr is not None:
            total += tl.load(bias_ptr + expert * OUTPUTS + columns, columns < OUTPUTS, 0.0)
        if SLOPE > 0:
            gate, up = tl.split(tl.reshape(total, [BLOCK_M, BAND // 2, 2]))
            gate = tl.minimum(gate, LIMIT, tl.PropagateNan.ALL)
            up = tl.minimum(tl.maximum(up, -LIMIT), LIMIT)
            halves = tl.program_id(0) * (BAND // 2) + tl.arange(0, BAND // 2)[None, :]
            out = (up + 1) * gate * tl.sigmoid(SLOPE * gate)
            tl.store(out_ptr + pairs * (OUTPUTS // 2) + halves, out, live & (halves < OUTPUTS // 2))
        else:
            total *= tl.load(weights_ptr + pairs, live, 0.0)
            tl.store(out_ptr + pairs * OUTPUTS + columns, total, live & (columns < OUTPUTS))


def tile_tokens(num_pairs: int, num_experts: int) -> int:
    """Four even shares, as routing is uneven and an expert's second tile reads it again."""
    return min(max(next_power_of_2(4 * num_pairs // num_experts), 16), 128)


def mix_experts(
    x: torch.Tensor,
    mixture: Mixture,
    slots: torch.Tensor,
    record: torch.Tensor | None,
    routed: torch.Tensor | None = None,
    batch_invariant: bool = False,
) -> torch.Tensor:
    """`[choice, token, hidden]`: parts whose sum is the mixture's output.

    `record`, `[slot, choice]`, gets each token's experts, the likeliest first. The router reads
    `routed`, or else `x`.
    """
    num_tokens, num_experts, choices = len(x), len(mixture.router), mixture.routing.choices
    num_pairs = num_tokens * choices
    per_tile = INVARIANT_TOKENS if batch_invariant else tile_tokens(num_pairs, num_experts)
    max_tiles = min(num_pairs, num_experts + num_pairs // per_tile)
    routes = (
        x.new_empty(num_pairs, dtype=torch.float32),  # each pair's weight
        x.new_zeros(num_experts + 1, dtype=torch.int32),  # each list's length, and the tiles' count
        x.new_empty(num_experts, num_tokens, dtype=torch.int32),
        x.new_empty(max_tiles, dtype=torch.int32),  # where each tile starts in the lists
    )
    wide = (x if routed is None else routed).to(mixture.router.dtype)
    logits = invariant_linear(wide, mixture.router) if batch_invariant else wide @ mixture.router.T
    if mixture.router_bias is not None:
        logits += mixture.router_bias
    _route[(num_tokens,)](
        logits, mixture.bias, mixture.expert_scales, slots, record,
        0 if record is None else record.stride(0), *routes, num_experts, *mixture.routing,
        next_power_of_2(num_experts), next_power_of_2(choices), per_tile, num_warps=1,
        **overlapping(x),
    )  # fmt: skip

    def product(given: torch.Tensor, matrix: Matrix, activation: str) -> torch.Tensor:
        rows, scales = inputs_for(given, matrix)
        tiling = plain_tiling(rows, matrix, per_tile, has_gate(activation))
        outputs = matrix.outputs >> has_gate(activation)
        out = given.new_empty(num_pairs, outputs)
        _expert_product[cdiv(outputs, tiling.band), max_tiles](
            rows, scales, matrix.values, matrix.scales, matrix.order, out, *routes, num_tokens,
            num_experts, rows.shape[1], outputs, activation, group_of(matrix), tiling.band,
            per_tile, tiling.depth, form_of(matrix), num_warps=tiling.warps,
            num_stages=tiling.stages, **overlapping(x),
        )  # fmt: skip
        return out

    def transposed(given: torch.Tensor, matrix: Matrix, slope: float, limit: float) -> torch.Tensor:
        inputs, outputs, depth = given.shape[1], matrix.values.shape[2], 128 // x.itemsize
        if group := group_of(matrix):
            outputs, depth = matrix.outputs, max(group, math.gcd(inputs, depth))
        out = given.new_empty(num_pairs, outputs >> bool(slope))
        _transposed_product[cdiv(outputs, _BAND), max_tiles](
            given, matrix.values, matrix.scales, matrix.bias, out, *routes, num_tokens, num_experts,
            inputs, outputs, slope, limit, _BAND, per_tile, depth, group, form_of(matrix),
            num_stages=3,
        )  # fmt: skip
        return out

    if mixture.clamp:
        inner = transposed(x, mixture.gate_up, *mixture.clamp)
        return transposed(inner, mixture.down, 0.0, 0.0).view(choices, num_tokens, -1)
    inner = product(x, mixture.gate_up, mixture.activation)
    return product(inner, mixture.down, "").view(choices, num_tokens, -1)
