"""The kernels of recurrent layers and their references, against a token at a time in fp64."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from sidecar.kernels.cache import DeltaWeights, ScanWeights, StateCache
from sidecar.kernels.ops import torch_ops, triton_ops
from sidecar.kernels.recurrence_plan import plan_chunks, plan_prefills
from sidecar.kernels.reference.tree_recurrence import Chunks
from sidecar.kv_cache.state_storage import plan_states
from sidecar.runner.transfer import upload
from sidecar.training.prefix_tree import pack

pytest.importorskip("triton")

from sidecar.kernels.gradients.recurrence import Prefills, delta_rule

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


def in_steps(target, layer, sequences, weights, dims, steps):
    """Each step gives the number of new tokens of each sequence. Memory starts as NaN."""
    states = torch.full((3, HEADS, *dims), torch.nan, device=target.device)
    cache = StateCache(states, target.randn(3, RING, sequences[0].shape[1]) * torch.nan)
    done, outputs = np.zeros(2, int), [[], []]
    for counts in map(np.array, steps):
        rows = np.column_stack([[2, 1], np.maximum(done - 1, 0) // 16, done, counts])[counts > 0]
        parts = [x[start : start + n] for x, start, n in zip(sequences, done, counts, strict=True)]
        x = torch.cat([*parts, sequences[0][:1]])  # with a token and a row of padding
        plan = {k: target.ints(v) for k, v in plan_states(rows, RING, 3, len(x)).items()}
        out = layer(x, weights, cache, plan["state_rows"])
        cache.rings.flatten(0, 1)[plan["ring_cells"]] = x
        assert not out[-1].any()
        for own, part in zip(outputs, out[:-1].split(counts.tolist()), strict=True):
            own.append(part)
        done += counts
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
        for steps in ([(34, 2)], [(15, 1), (1, 1), (1, 0), (17, 0)])
    )
    torch.testing.assert_close(stepped, whole, rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(4))
def test_a_tree_of_tokens_has_the_values_and_gradients_of_its_sequences(target, seed):
    rng, dims = np.random.default_rng(seed), (12, 8)
    sequences = [rng.integers(0, 99, 80 if seed else 3)]
    for length in rng.choice([0, 1, 2, 16, 17, 66], 4):  # of what it shares with an earlier one
        start = sequences[rng.integers(len(sequences))][:length]
        sequences.append(np.append(start, rng.integers(0, 99, rng.integers(1, 20))))
    tree = pack(sequences)
    (x,), weights = inputs(target, *dims, [len(tree.ids)])
    leaves = [each.requires_grad_() for each in (x, *weights)]
    chunks, prefills = (
        kind(sizes, **upload(arrays, x.device))
        for kind, (arrays, sizes) in [
            (Chunks, plan_chunks(tree.parents, TAPS)),
            (Prefills, plan_prefills(tree.parents, tree.positions, RING)),
        ]
    )
    cache = StateCache(x.new_empty(0, HEADS, *dims, dtype=torch.float32), x[:0])
    out = delta_rule(prefills, chunks, x, weights, cache, None)
    actual = torch.cat([out[path] for path in tree.paths]).cpu()
    expected = torch.cat([by_the_rule(x[path], weights, *dims) for path in tree.paths])
    target.assert_close(actual.detach(), expected.detach())
    pull = torch.randn(expected.shape)
    grads = (torch.autograd.grad((each * pull).sum(), leaves) for each in (actual, expected))
    for ours, theirs in zip(*grads, strict=True):
        assert (ours - theirs).norm() < (1e-4 if x.itemsize == 4 else 0.02) * theirs.norm()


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


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("ops", [torch_ops, triton_ops])
def test_a_convolution_across_chunks_and_pages(target, ops, has_bias):
    taps, bias = target.randn(150, 1, TAPS) / 2, target.randn(150)
    sequences = [target.randn(length, 150) for length in (51, 18)]

    def layer(x, taps, cache, rows):
        return ops().convolve(x, taps, bias if has_bias else None, cache.rings, rows)

    outputs = in_steps(target, layer, sequences, taps, (), STEPS)
    for x, actual in zip(sequences, outputs, strict=True):
        padded = functional.pad(x.double().T, (TAPS - 1, 0))
        expected = functional.conv1d(padded, taps.double(), bias.double() * has_bias, groups=150)
        target.assert_close(actual, expected.T)


def test_the_gated_norm(target):
    x, gate, weight = target.randn(5, 3, 24), target.randn(5, 100)[:, 4:76], target.randn(24)
    wide = x.double() / (x.double().square().mean(2, keepdim=True) + 0.1).sqrt() * weight
    for ops in (torch_ops(), triton_ops()):
        actual = ops.gated_norm(x, gate, weight, 0.1)
        target.assert_close(actual, wide.flatten(1) * functional.silu(gate.double()))
