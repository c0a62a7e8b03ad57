import pytest
import torch

pytest.importorskip("triton")

from sidecar.kernels import activation, norm, rope
from sidecar.kernels.twins import layers as twins


@pytest.mark.parametrize("width", [48, 576, 4096])
def test_add_rms_norm(target, width):
    x, weight = target.randn(5, width), target.randn(width)
    residual = target.randn(5, width).float()
    twin_residual = residual.clone()
    target.assert_close(
        norm.add_rms_norm(x, residual, weight, 1e-5),
        twins.add_rms_norm(x, twin_residual, weight, 1e-5),
    )
    assert torch.equal(residual, twin_residual)


@pytest.mark.parametrize("width", [40, 1536])
def test_silu_and_mul(target, width):
    gate_up = 3 * target.randn(3, 2 * width)
    target.assert_close(activation.silu_and_mul(gate_up), twins.silu_and_mul(gate_up))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "has_norms"),
    [(4, 4, 16, False), (7, 1, 80, True), (9, 3, 64, False), (4, 2, 256, True)],
)
def test_rope_and_store(target, heads, kv_heads, dim, has_norms):
    qkv = target.randn(6, (heads + 2 * kv_heads) * dim)
    kv = target.randn(2, 4, kv_heads, 16, dim)
    twin_kv = kv.clone()
    norms = [target.randn(dim) if has_norms else None for _ in "qk"]
    positions, slots = target.ints([0, 1, 2, 30, 7, 49]), target.ints([16, 17, 18, 63, 5, 32])
    rest = (positions, slots, target.randn(50, dim), *norms, 1e-6)
    target.assert_close(
        rope.rope_and_store(qkv, kv, *rest), twins.rope_and_store(qkv, twin_kv, *rest)
    )
    target.assert_close(kv, twin_kv)
