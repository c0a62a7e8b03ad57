import pytest
import torch

pytest.importorskip("triton")

from sidecar.kernels import activation, linear, norm, rope
from sidecar.kernels.twins import layers as twins


def in_parts(target, count, *shape):
    """One part is in the model's dtype, as cuBLAS gives it. Several are in fp32."""
    parts = target.randn(count, *shape)
    return parts.float() / count if count > 1 else parts


@pytest.mark.parametrize(("width", "parts"), [(48, 1), (576, 4), (4096, 1)])
def test_add_rms_norm(target, width, parts):
    x, weight = in_parts(target, parts, 5, width), target.randn(width)
    residual = target.randn(5, width).float()
    twin_residual = residual.clone()
    target.assert_close(
        norm.add_rms_norm(x, residual, weight, 1e-5),
        twins.add_rms_norm(x, twin_residual, weight, 1e-5),
    )
    torch.testing.assert_close(residual, twin_residual, atol=1e-6 * (parts > 1), rtol=0)


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "has_bias"),
    [(1, 128, 64, False), (19, 1024, 128, True), (64, 384, 192, False), (65, 128, 64, True)],
)
def test_products_of_few_rows(target, monkeypatch, rows, inputs, outputs, has_bias):
    x = target.randn(rows, inputs)
    if target.device == "cpu" or linear._hopper_multiprocessors(x):
        monkeypatch.setattr(linear, "_hopper_multiprocessors", lambda _: 3 * outputs // 64)
        assert bool(linear.choose_tiling(x, outputs, is_gated=True)) == (rows <= 64)
    weight = target.randn(2 * outputs, inputs) / inputs**0.5
    bias = target.randn(2 * outputs) if has_bias else None
    exact = x.double() @ weight.double().T + (bias.double() if has_bias else 0)
    target.assert_close(linear.project(x, weight, bias).sum(0), exact)
    gates, ups = exact.chunk(2, dim=1)
    target.assert_close(linear.gate(x, weight, bias), gates * gates.sigmoid() * ups)


@pytest.mark.parametrize("width", [40, 1536])
def test_silu_and_mul(target, width):
    gate_up = 3 * target.randn(3, 2 * width)
    target.assert_close(activation.silu_and_mul(gate_up), twins.silu_and_mul(gate_up))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "has_norms"),
    [(4, 4, 16, False), (7, 1, 80, True), (9, 3, 64, False), (4, 2, 256, True)],
)
def test_rope_and_store(target, heads, kv_heads, dim, has_norms):
    qkv = in_parts(target, kv_heads, 6, (heads + 2 * kv_heads) * dim)
    kv = target.randn(2, 4, kv_heads, 16, dim)
    twin_kv = kv.clone()
    norms = [target.randn(dim) if has_norms else None for _ in "qk"]
    positions, slots = target.ints([0, 1, 2, 30, 7, 49]), target.ints([16, 17, 18, 63, 5, 32])
    rest = (positions, slots, target.randn(50, dim), *norms, 1e-6)
    target.assert_close(
        rope.rope_and_store(qkv, kv, *rest), twins.rope_and_store(qkv, twin_kv, *rest)
    )
    target.assert_close(kv, twin_kv)
