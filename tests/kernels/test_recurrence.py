"""The kernels of recurrent layers and their references, against a token at a time in fp64."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from sidecar.kernels.cache import DeltaWeights, ScanWeights, StateCache
from sidecar.kernels.ops import torch_ops, triton_ops
from sidecar.kernels.recurrence_plan import plan_chunks, plan_prefills
from sidecar.kernels.reference import tree_recurrence
from sidecar.kv_cache.layout import delta_cache
from sidecar.kv_cache.state_storage import plan_states
from sidecar.runner.transfer import upload
from sidecar.training.prefix_tree import pack
from tests.kernels.matrices import assert_same_gradients

pytest.importorskip("triton")

from sidecar.kernels.gradients import recurrence
from sidecar.kernels.gradients.ops import gradient_ops

KEY_HEADS, HEADS, TAPS, RING = 1, 2, 4, 19
STEPS = [(2, 16), (46, 1), (1, 1), (2, 0)]


def by_the_rule(x, weights, key_dim, value_dim):
    x, (taps, log_rates, step_bias) = x.double().cpu(), (each.double().cpu() for each in weights)
    padded = functional.pad(x[:, : len(taps)].T, (TAPS - 1, 0))
    mixed = functional.silu(functional.conv1d(padded, taps, groups=len(taps))).T
    state, outputs = torch.zeros(HEADS, key_dim, value_dim, dtype=torch.float64), []
    for row, (b, a) in zip(mixed, x[:, len(taps) :].unflatten(1, (2, HEADS)), strict=True):
        q, k, v = row.split([key_dim, key_dim, HEADS * value_dim])
        q, k = (each / (each.square().sum() + 1e-6).sqrt() for each in (q, k))
        state *= (-log_rates.exp() * functional.softplus(a + step_bias)).exp()[:, None, None]
        error = b.sigmoid()[:, None] * (v.view(HEADS, -1) - k @ state)
        state += k[:, None] * error[:, None]
        outputs.append(q @ state / key_dim**0.5)
    return torch.stack(outputs)


def ring_width(x, weights, dims):
    is_delta = isinstance(weights, DeltaWeights)
    return delta_cache(KEY_HEADS, HEADS, *dims, RING).width if is_delta else x.shape[1]


def in_steps(target, layer, sequences, weights, dims, steps):
    """Each step gives the number of new tokens of each sequence. Memory starts as NaN."""
    states = torch.full((3, HEADS, *dims), torch.nan, device=target.device)
    width = ring_width(sequences[0], weights, dims)
    cache = StateCache(states, target.randn(3, RING, width) * torch.nan)
    done, outputs = np.zeros(2, int), [[], []]
    for counts in map(np.array, steps):
        rows = np.column_stack([[2, 1], np.maximum(done - 1, 0) // 16, done, counts])[counts > 0]
        parts = [x[start : start + n] for x, start, n in zip(sequences, done, counts, strict=True)]
        x = torch.cat([*parts, sequences[0][:1]])  # with a token and a row of padding
        out = layer(x, weights, cache, target.ints(plan_states(rows, len(rows) + 1)))
        for own, part in zip(outputs, out[:-1].split(counts.tolist()), strict=True):
            own.append(part)
        done += counts
    assert cache.rings[0].isnan().all() and cache.states[0].isnan().all()
    return [torch.cat(each) for each in outputs]


def inputs(target, key_dim, value_dim, lengths):
    channels = 2 * KEY_HEADS * key_dim + HEADS * value_dim
    rates, bias = torch.tensor([[2.0, -0.5], [-7.0, 1.0]], device=target.device)
    weights = DeltaWeights(target.randn(channels, 1, TAPS) / 2, rates, bias)
    sequences = [target.randn(length, channels + 2 * HEADS) for length in lengths]
    sequences[0][8:30] = sequences[0][7]  # equal keys are the worst case of the triangular solve
    return sequences, weights


@pytest.mark.parametrize("ops", [torch_ops, triton_ops])
def test_outputs_follow_the_rule_across_chunks_and_pages(target, ops):
    dims = (128, 128) if target.device == "cuda" else (12, 70)
    sequences, weights = inputs(target, *dims, (51, 18))
    outputs = in_steps(target, ops().delta_rule, sequences, weights, dims, STEPS)
    for x, actual in zip(sequences, outputs, strict=True):
        target.assert_close(actual.cpu(), by_the_rule(x, weights, *dims))


def test_decode_has_the_bits_of_prefill(target, sums_in_order):
    dims = (128, 128) if target.device == "cuda" else (12, 8)
    sequences, weights = inputs(target, *dims, (34, 2))
    whole, stepped = (
        in_steps(target, triton_ops().delta_rule, sequences, weights, dims, steps)
        for steps in ([(34, 2)], [(15, 1), (1, 1), (1, 0), (15, 0), (1, 0), (1, 0)])
    )
    torch.testing.assert_close(stepped, whole, rtol=0, atol=0)


def random_tree(target, seed):
    """The tree, its `Prefills` and its `Chunks`."""
    rng, device = np.random.default_rng(seed), torch.device(target.device)
    sequences = [rng.integers(0, 99, 80 if seed else 3)]
    for length in rng.choice([0, 1, 2, 16, 17, 66], 4):  # of what it shares with an earlier one
        start = sequences[rng.integers(len(sequences))][:length]
        sequences.append(np.append(start, rng.integers(0, 99, rng.integers(1, 20))))
    tree = pack(sequences)
    plans = [
        (recurrence.Prefills, plan_prefills(tree.parents, tree.positions, RING)),
        (tree_recurrence.Chunks, plan_chunks(tree.parents, TAPS)),
    ]
    return tree, *(kind(sizes, **upload(arrays, device)) for kind, (arrays, sizes) in plans)


def no_slots(x, weights, dims):
    rings = x.new_empty(0, RING, ring_width(x, weights, dims))
    return StateCache(x.new_empty(0, HEADS, *dims, dtype=torch.float32), rings)


def assert_follows_each_path(target, tree, out, formula, leaves):
    actual = torch.cat([out[path] for path in tree.paths]).cpu()
    expected = torch.cat([formula(leaves[0][path]) for path in tree.paths]).cpu()
    target.assert_close(actual.detach(), expected.detach())
    assert_same_gradients(actual, expected, leaves)


@pytest.mark.parametrize("seed", range(4))
def test_a_tree_of_tokens_has_the_values_and_gradients_of_its_sequences(
    target, sums_in_order, seed
):
    (tree, *plans), dims = random_tree(target, seed), (12, 8)
    (x,), weights = inputs(target, *dims, [len(tree.ids)])
    leaves = [each.requires_grad_() for each in (x, *weights)]
    out = recurrence.delta_rule(*plans, x, weights, no_slots(x, weights, dims), None)
    assert_has_the_engines_bits(target, tree, out, triton_ops().delta_rule, x, weights, dims)
    assert_follows_each_path(target, tree, out, lambda x: by_the_rule(x, weights, *dims), leaves)


def by_the_scan(x, weights, key_dim, value_dim):
    log_rates, step_bias, skips = (each.double().cpu() for each in weights[:3])
    state, outputs = torch.zeros(HEADS, key_dim, value_dim, dtype=torch.float64), []
    for row in x.double().cpu():
        v, k, q, steps = row.split(
            [HEADS * value_dim, *[(len(row) - HEADS * (value_dim + 1)) // 2] * 2, HEADS]
        )
        v, k, q = v.view(HEADS, 1, -1), k.view(-1, key_dim, 1), q.view(-1, 1, key_dim)
        steps = functional.softplus(steps + step_bias).clamp(*weights[3:])[:, None, None]
        state = state * (-log_rates.exp()[:, None, None] * steps).exp() + steps * k * v
        outputs.append((q @ state + skips[:, None, None] * v)[:, 0])
    return torch.stack(outputs)


@pytest.mark.parametrize(("ops", "groups"), [(torch_ops, 1), (triton_ops, 1), (triton_ops, HEADS)])
def test_mambas_scan_across_chunks_and_pages(target, ops, groups):
    dims = (128, 64) if target.device == "cuda" else (260, 20)  # whose values take two programs
    rates, bias = torch.tensor([[1.0, -0.5], [-5.0, -1.0]], device=target.device)
    weights = ScanWeights(rates, bias, target.randn(HEADS), 0.004, 0.5)
    width = HEADS * dims[1] + 2 * groups * dims[0] + HEADS
    sequences = [target.randn(length, width) / 2 for length in (51, 18)]
    outputs = in_steps(target, ops().scan, sequences, weights, dims, STEPS)
    for x, actual in zip(sequences, outputs, strict=True):
        target.assert_close(actual.cpu(), by_the_scan(x, weights, *dims))


def assert_has_the_engines_bits(target, tree, out, layer, x, weights, dims):
    """Of its two longest sequences, each of which ends with a step of decode."""
    paths = sorted(tree.paths, key=len)[-2:]
    steps = [[len(path) - 1 for path in paths], (1, 1)]
    outputs = in_steps(target, layer, [x.detach()[path] for path in paths], weights, dims, steps)
    assert all(torch.equal(out[path], each) for path, each in zip(paths, outputs, strict=True))


@pytest.mark.parametrize(("seed", "groups", "cells"), [(1, 1, 1), (2, HEADS, 1), (3, HEADS, 2**25)])
def test_mambas_scan_over_a_tree(target, sums_in_order, monkeypatch, seed, groups, cells):
    monkeypatch.setattr(tree_recurrence, "_STATE_CELLS", cells)
    (tree, prefills, chunks), dims = random_tree(target, seed), (12, 8)
    x = target.randn(len(tree.ids), HEADS * dims[1] + 2 * groups * dims[0] + HEADS) / 2
    rates, bias = torch.tensor([[1.0, -0.5], [-5.0, -1.0]], device=target.device)
    leaves = [each.requires_grad_() for each in (x, rates, bias, target.randn(HEADS))]
    weights = ScanWeights(*leaves[1:], 0.004, 0.5)
    cache = no_slots(x, weights, dims)
    ours = recurrence.scan(prefills, chunks, x, weights, cache, None)
    assert_has_the_engines_bits(target, tree, ours, triton_ops().scan, x, weights, dims)
    for out in (ours, tree_recurrence.scan(chunks, x, weights, cache, None)):
        assert_follows_each_path(
            target, tree, out, lambda x: by_the_scan(x, weights, *dims), leaves
        )


def by_the_convolution(x, taps, bias):
    padded = functional.pad(x.double().T, (TAPS - 1, 0))
    out = functional.conv1d(padded, taps.double(), groups=len(taps)).T
    return out if bias is None else out + bias


@pytest.mark.parametrize("has_bias", [False, True])
def test_a_convolution_over_a_tree(target, has_bias):
    tree, prefills, chunks = random_tree(target, 1 + has_bias)
    given = target.randn(len(tree.ids), 20), target.randn(20, 1, TAPS) / 2, target.randn(20)
    leaves = [each.requires_grad_() for each in given[: 2 + has_bias]]
    x, own = given[0], (given[1], given[2] if has_bias else None)

    def layer(x, own, cache, rows):
        return triton_ops().convolve(x, *own, cache.rings, rows)

    ours = recurrence.convolve(prefills, chunks, x, *own, x[:0], None)
    assert_has_the_engines_bits(target, tree, ours, layer, x, own, ())
    for out in (ours, tree_recurrence.convolve(chunks, x, *own, x[:0], None)):
        assert_follows_each_path(target, tree, out, lambda x: by_the_convolution(x, *own), leaves)


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("ops", [torch_ops, triton_ops])
def test_a_convolution_across_chunks_and_pages(target, ops, has_bias):
    taps, bias = target.randn(150, 1, TAPS) / 2, target.randn(150)
    sequences = [target.randn(length, 150) for length in (51, 18)]

    def layer(x, taps, cache, rows):
        return ops().convolve(x, taps, bias if has_bias else None, cache.rings, rows)

    outputs = in_steps(target, layer, sequences, taps, (), STEPS)
    for x, actual in zip(sequences, outputs, strict=True):
        target.assert_close(actual, by_the_convolution(x, taps, bias if has_bias else None))


def test_the_gated_norm(target):
    x, gate, weight = target.randn(5, 3, 24), target.randn(5, 100)[:, 4:76], target.randn(24)
    wide = x.double() / (x.double().square().mean(2, keepdim=True) + 0.1).sqrt() * weight
    for ops in (torch_ops(), triton_ops()):
        actual = ops.gated_norm(x, gate, weight, 0.1)
        target.assert_close(actual, wide.flatten(1) * functional.silu(gate.double()))


@pytest.mark.parametrize(("groups", "gates_first"), [(1, True), (3, True), (3, False)])
@pytest.mark.parametrize("ops", [torch_ops, gradient_ops])
def test_the_gated_norm_of_groups(target, ops, groups, gates_first):
    given = target.randn(5, 100), target.randn(5, 72).float(), target.randn(72)
    wider, x, weight = leaves = [each.requires_grad_() for each in given]
    actual = ops().gated_group_norm(x, wider[:, 3:75], weight, groups, 0.1, gates_first)
    opening = functional.silu(wider[:, 3:75].double())
    parts = (x * opening if gates_first else x.double()).chunk(groups, dim=1)
    normed = torch.cat([each / (each.square().mean(1, True) + 0.1).sqrt() for each in parts], 1)
    expected = normed * weight * (1 if gates_first else opening)
    assert actual.dtype == target.dtype
    target.assert_close(actual, expected)
    assert_same_gradients(actual, expected, leaves)
