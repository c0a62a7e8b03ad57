"""Products with the schemes that checkpoints bring."""

import pytest
import torch

pytest.importorskip("triton")

from sidecar.kernels import linear
from sidecar.kernels.experts import mix_experts
from sidecar.kernels.matrix import MXFP4, ZERO_POINTS, Matrix, dequantize
from sidecar.kernels.reference import layers as reference
from sidecar.kernels.routing import Mixture, Routing
from tests.kernels.matrices import PUBLISHED_SCHEMES, quantized, relative_error
from tests.weights.published import E2M1, NF4


def random_matrix(target, name, *shape):
    """With the weight that it stands for, in float64."""
    scheme = PUBLISHED_SCHEMES[name]
    codes = torch.randint(16 if scheme.has_nibbles else 256, shape, dtype=torch.uint8)
    if scheme.storage.is_floating_point:
        codes[codes % 128 == 127] = 0  # NaN
    codes, groups = codes.view(scheme.storage), (*shape[:-1], shape[-1] // scheme.group, 1)
    book = {"nf4": NF4, MXFP4: E2M1}.get(scheme.form)
    values = (
        (codes if book is None else book[codes.long()])
        .double()
        .unflatten(-1, groups[-2:-1] + (-1,))
    )
    scales = steps = (0.5 + torch.rand(groups)) / values.std().item() / shape[-1] ** 0.5
    if scheme.form == ZERO_POINTS:
        steps, zeros = steps.to(target.dtype), torch.randint(5, 11, groups).to(target.dtype)
        values, scales = values - zeros, torch.cat([steps, zeros], -1)
    elif scheme.form == MXFP4:
        steps, scales = steps.log2().round().exp2(), (steps.log2().round() + 127).byte()
    weight, order = (values * steps).flatten(-2), None
    if scheme.is_reordered:
        order = torch.rand(*shape[:-2], shape[-1]).argsort()
        weight = weight.scatter(-1, order.unsqueeze(-2).expand(shape), weight)
        order = order.int().to(target.device)
    held = (each.to(target.device) for each in (scheme.pack(codes), scales.flatten(-2)))
    return Matrix(next(held), None, next(held), scheme, order), weight.to(target.device)


def assert_near(target, actual, expected):
    limit = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}[target.dtype]
    assert relative_error(actual, expected) < limit


@pytest.mark.parametrize("name", PUBLISHED_SCHEMES)
def test_dense_products(target, name):
    matrix, weight = random_matrix(target, name, 80, 256)
    x = target.randn(3 if target.dtype == torch.float32 else 130, 256)
    exact = x.double() @ weight.T
    assert_near(target, linear.project(x[:3], matrix).sum(0), exact[:3])
    assert_near(target, reference.project(x, matrix)[0], exact)
    if target.device == "cpu" or target.dtype == torch.bfloat16:
        gate, up = exact.chunk(2, 1)
        assert_near(target, linear.gate(x, matrix, "silu"), gate * gate.sigmoid() * up)


@pytest.mark.parametrize(
    "name", [*PUBLISHED_SCHEMES, "int8-weights", "fp8-weights", "int4-weights"]
)
def test_many_rows_unpack_the_weight_first(target, monkeypatch, name):
    if name in PUBLISHED_SCHEMES:
        matrix, weight = random_matrix(target, name, 80, 256)
    else:
        matrix = quantized(target.randn(80, 256), name)
        weight = dequantize(matrix.values, matrix.scales, matrix.scheme).double()
    x, bias = target.randn(1024, 256), target.randn(80)
    monkeypatch.setattr(linear, "_product", None)
    assert_near(
        target, linear.project(x, matrix._replace(bias=bias))[0], x.double() @ weight.T + bias
    )


@pytest.mark.parametrize("name", ["int4-reordered", "fp8-blocks", "mxfp4"])
def test_experts(target, name):
    is_gpt_oss = name == "mxfp4"
    hidden, width = (192, 96) if is_gpt_oss else (128, 128)
    packed, plain = [], []
    for shape in ((3, 2 * width, hidden), (3, hidden, width)):
        matrix, weight = random_matrix(target, name, *shape)
        bias = target.randn(*shape[:2]) if is_gpt_oss else None
        packed.append(matrix._replace(bias=bias))
        plain.append(Matrix((weight.mT if is_gpt_oss else weight).to(target.dtype), bias))
    router, clamp = target.randn(3, hidden) / hidden**0.5, (1.7, 7.0) if is_gpt_oss else None
    ours, theirs = (
        Mixture(router, *x, Routing(2, True), "silu", clamp=clamp) for x in (packed, plain)
    )
    x, slots = target.randn(5, hidden), target.ints(range(16, 21))
    expected = reference.mix_experts(x, theirs, slots, None)
    assert_near(target, mix_experts(x, ours, slots, None), expected)
    assert_near(target, reference.mix_experts(x, ours, slots, None), expected)
