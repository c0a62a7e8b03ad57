"""The kernels for experts and for adapters."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

pytest.importorskip("triton")

from sidecar.kernels.adapters import add_adapters
from sidecar.kernels.experts import mix_experts
from sidecar.kernels.gradients.ops import gradient_ops
from sidecar.kernels.matrix import Matrix
from sidecar.kernels.ops import torch_ops
from sidecar.kernels.reference import layers as reference
from sidecar.kernels.routing import Factors, Mixture, Routing, plan_adapters
from tests.kernels.conftest import TOLERANCES
from tests.kernels.matrices import assert_same_gradients, quantized, relative_error


def make_mixture(target, experts, choices, hidden, width, scheme=None, activation="silu"):
    gate_up = (
        target.randn(experts, width if activation == "relu2" else 2 * width, hidden) / hidden**0.5
    )
    down = target.randn(experts, hidden, width) / width**0.5
    router = target.randn(experts, hidden) / hidden**0.5
    matrices = (quantized(each, scheme) for each in (gate_up, down))
    return Mixture(router, *matrices, Routing(choices, normalizes=experts > 5), activation)


@pytest.mark.parametrize(
    ("tokens", "experts", "choices", "hidden", "width", "scheme", "activation"),
    [
        (1, 12, 3, 64, 32, None, "silu"),
        (40, 5, 2, 72, 40, None, "silu"),
        (150, 2, 2, 64, 64, None, "silu"),
        (9, 6, 2, 64, 32, "int8", "silu"),
        (9, 6, 2, 64, 32, "fp8", "silu"),
        (9, 6, 2, 64, 32, "int4-weights", "silu"),
        (5, 3, 2, 64, 32, "int8", "relu2"),
        (5, 3, 2, 64, 96, "int4-weights", "relu2"),
    ],
)
def test_experts(target, tokens, experts, choices, hidden, width, scheme, activation):
    mixture = make_mixture(target, experts, choices, hidden, width, scheme, activation)
    x, slots = target.randn(tokens, hidden), target.ints(16 + torch.randperm(tokens))
    records = torch.zeros(2, 16 + tokens, 3, choices, dtype=torch.int16, device=target.device)
    out = mix_experts(x, mixture, slots, records[0, :, 1])
    expected = reference.mix_experts(x, mixture, slots, records[1, :, 1])
    assert torch.equal(*records)
    if scheme in ("int8", "fp8"):  # a last bit may move an input to the next step
        assert relative_error(out, expected) < (0.04 if scheme == "fp8" else 0.015)
    else:
        target.assert_close(out, expected)


@pytest.mark.parametrize(("tokens", "hidden", "width"), [(1, 64, 32), (40, 136, 72)])
def test_gpt_oss_experts(target, tokens, hidden, width):
    gate_up, down = (
        Matrix(target.randn(5, inputs, outputs) / inputs**0.5, target.randn(5, outputs))
        for inputs, outputs in ((hidden, 2 * width), (width, hidden))
    )
    mixture = make_mixture(target, 5, 2, hidden, width)._replace(
        gate_up=gate_up, down=down, router_bias=target.randn(5), clamp=(1.7, 1.0)
    )
    x, slots = target.randn(tokens, hidden), target.ints(range(16, 16 + tokens))
    expected = reference.mix_experts(x, mixture, slots, None)
    target.assert_close(mix_experts(x, mixture, slots, None), expected)


def with_routing(mixture, routing):
    bias = torch.randn(len(mixture.router)).to(mixture.router.device) / 4
    return mixture._replace(
        router=mixture.router.float(), routing=routing, bias=bias if routing.is_sigmoid else None
    )


@pytest.mark.parametrize(
    "routing",
    [
        Routing(3, True, is_sigmoid=True, scale=2.5, groups=4, kept_groups=2),
        Routing(3, False, is_sigmoid=True),
        Routing(3, False, scale=16.0, groups=6, kept_groups=2),
    ],
)
def test_deepseeks_routers(target, routing):
    mixture = with_routing(make_mixture(target, 12, 3, 64, 32), routing)
    x, slots = target.randn(20, 64), target.ints(range(16, 36))
    records = torch.zeros(2, 36, 3, dtype=torch.int16, device=target.device)
    out = mix_experts(x, mixture, slots, records[0])
    expected = reference.mix_experts(x, mixture, slots, records[1])
    assert torch.equal(*records)
    target.assert_close(out / routing.scale, expected / routing.scale)


@pytest.mark.parametrize("routing", [Routing(2, True), Routing(2, True, True, 2.5, epsilon=0.3)])
@pytest.mark.parametrize("ops", [torch_ops, gradient_ops])
def test_scaled_experts_without_gates_whose_router_has_its_own_input(target, ops, routing):
    x, routed, router = target.randn(7, 32), target.randn(7, 16), target.randn(5, 16).float() / 4
    up, down, scales = target.randn(5, 24, 32) / 6, target.randn(5, 32, 24) / 5, target.randn(5)
    leaves = [each.requires_grad_() for each in (x, routed, router, up, down, scales)]
    mixture = Mixture(router, Matrix(up), Matrix(down), routing, "relu2", expert_scales=scales)
    actual = ops().mix_experts(x, mixture, target.ints(range(7)), None, routed).sum(0)

    x, routed, router, up, down, scales = (each.double() for each in leaves)
    shares = (routed @ router.T).sigmoid() if routing.is_sigmoid else (routed @ router.T).exp()
    shares = shares * (shares >= shares.topk(2).values[:, 1:])
    weights = shares / (shares.sum(1, keepdim=True) + routing.epsilon) * scales
    expected = torch.einsum("te,etw,ehw->th", weights, (x @ up.mT).relu() ** 2, down)
    assert relative_error(actual, expected * routing.scale) < TOLERANCES[target.dtype]
    assert_same_gradients(actual, expected * routing.scale, leaves)


@pytest.mark.parametrize("routing", [None, Routing(3, True), Routing(3, True, True, 1.0, 3, 2)])
def test_padding_and_nan_leave_the_other_tokens_alone(target, routing):
    mixture, x = make_mixture(target, 6, 3, 64, 32), target.randn(20, 64)
    if routing:  # or else the router is in the model's dtype
        mixture = with_routing(mixture, routing)
    slots = target.ints([0] * 2 + [*range(16, 34)])
    expected = reference.mix_experts(x, mixture, slots, None)
    x[:6] = torch.nan
    out = mix_experts(x, mixture, slots, None)
    target.assert_close(out[:, 6:], expected[:, 6:])
    assert out[:, 2:6].isnan().all()


@pytest.mark.parametrize(
    ("tokens", "inputs", "widths", "rank"),
    [
        (5, 48, (40, 8, 8), 16),
        (70, 1024, (300, 300), 32),
        (1030, 64, (64,), 128),
        (9, 64, (64,), 256),
    ],
)
def test_adapters(target, tokens, inputs, widths, rank):
    token_slots = np.random.default_rng(0).choice([-1, 0, 2], tokens)
    tiles = target.ints(plan_adapters(token_slots, tokens, 3))
    down = target.randn(3, len(widths) * rank, inputs) / inputs**0.5
    factors = Factors(down, target.randn(3, sum(widths), rank) / rank**0.5, widths, target.dtype)
    factors.down[1] = factors.up[1] = torch.nan  # an empty slot holds garbage
    x, parts = target.randn(tokens, inputs), target.randn(2, tokens, sum(widths))
    expected, reference_parts = parts.double().sum(0), parts.clone()
    for token, slot in enumerate(token_slots):
        if slot >= 0:
            up = torch.block_diag(*factors.up[slot].double().split(widths))
            expected[token] += up @ down[slot].double() @ x[token].double()
    add_adapters(parts, x, factors, tiles)
    reference.add_adapters(reference_parts, x, factors, tiles)
    target.assert_close(parts.double().sum(0), expected)
    assert relative_error(reference_parts.double().sum(0), expected) < (
        1e-6 if x.itemsize == 4 else 6e-3
    )


@pytest.mark.parametrize("add", [add_adapters, reference.add_adapters], ids=["kernel", "reference"])
@pytest.mark.parametrize("are_parts_wide", [False, True])
def test_a_small_term_is_dropped_as_in_peft_or_else_kept_on_average(target, add, are_parts_wide):
    dtype = torch.float16 if target.dtype == torch.float32 else target.dtype
    like = {"device": target.device, "dtype": dtype}
    term, tiles = torch.finfo(dtype).eps / 8, target.ints(plan_adapters(np.zeros(64, int), 64, 1))
    x, down = torch.ones(64, 16, **like), torch.full((1, 16, 16), 1 / 16, **like)
    up = torch.full((1, 512, 16), term / 16, **like)
    base = (1 + torch.rand(1, 64, 512) * 0.9).to(**like)
    for sum_dtype in (dtype, torch.float32):
        parts = torch.cat([base.float() / 2] * 2) if are_parts_wide else base.clone()
        add(parts, x, Factors(down, up, (512,), sum_dtype), tiles)
        kept = (parts.double().sum(0) - base).mean().item() / term
        assert kept == (pytest.approx(1, abs=0.25) if sum_dtype != dtype else 0)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(-1, 3), st.integers(1, 400)), max_size=9), st.integers(1, 9))
def test_a_plan_of_adapters_has_each_token_once_in_a_fixed_shape(runs, padding):
    slots = np.array([slot for slot, count in runs for _ in range(count)], np.int64)
    tiles = plan_adapters(slots, len(slots) + padding, 4)
    assert tiles.shape == plan_adapters(slots[:0], len(slots) + padding, 4).shape
    planned = [(token, row[0]) for row in tiles.tolist() for token in row[1:] if token >= 0]
    assert sorted(planned) == [each for each in enumerate(slots.tolist()) if each[1] >= 0]
