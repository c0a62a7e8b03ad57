import pytest
import torch

pytest.importorskip("triton")

from sidecar.kernels import activation, large_product, linear, linear_tilings, norm, rope
from sidecar.kernels.cache import LayerCache
from sidecar.kernels.gradients.ops import gradient_ops
from sidecar.kernels.matrix import Matrix, Scheme, dequantize, quantize
from sidecar.kernels.ops import torch_ops
from sidecar.kernels.quantize import quantize_rows
from sidecar.kernels.reference import layers as reference
from tests.kernels.matrices import (
    SCHEMES,
    assert_same_gradients,
    on_grid,
    quantized,
    relative_error,
)


def in_parts(target, count, *shape):
    """One part is in the model's dtype, as cuBLAS gives it. Several are in fp32."""
    parts = target.randn(count, *shape)
    return parts.float() / count if count > 1 else parts


@pytest.mark.parametrize(
    ("width", "parts", "is_gemma"),
    [(48, 1, False), (576, 4, False), (576, 2, True), (4096, 1, False)],
)
def test_add_rms_norm(target, width, parts, is_gemma):
    more = (1.0, target.randn(width)) if is_gemma else ()
    x, weight = in_parts(target, parts, 5, width), target.randn(width)
    residual = target.randn(5, width).float()
    expected, reference_residual = reference.add_rms_norm(x, residual, weight, 1e-5, *more)
    normed, residual = norm.add_rms_norm(x, residual, weight, 1e-5, *more)
    target.assert_close(normed, expected)
    torch.testing.assert_close(
        residual, reference_residual, atol=1e-6 * (parts > 1) * (1 + 9 * is_gemma), rtol=0
    )


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "has_bias"),
    [(1, 128, 64, False), (19, 1024, 128, True), (64, 384, 192, False), (65, 128, 64, True)],
)
def test_products_of_few_rows(target, monkeypatch, rows, inputs, outputs, has_bias):
    x = target.randn(rows, inputs)
    weight = target.randn(2 * outputs, inputs) / inputs**0.5
    matrix = Matrix(weight, target.randn(2 * outputs) if has_bias else None)
    if target.device == "cpu" or linear.hopper_multiprocessors(x):
        where = "sidecar.kernels.linear_tilings.hopper_multiprocessors"
        monkeypatch.setattr(where, lambda _: 3 * outputs // 64)
        assert bool(linear.choose_tiling(x, matrix, "silu")) == (rows <= 64)
    exact = x.double() @ weight.double().T + (matrix.bias.double() if has_bias else 0)
    target.assert_close(linear.project(x, matrix).sum(0), exact)
    gates, ups = exact.chunk(2, dim=1)
    target.assert_close(linear.gate(x, matrix, "silu"), gates * gates.sigmoid() * ups)
    target.assert_close(linear.gate(x, matrix, "relu2"), exact.relu() ** 2)


def test_invariant_logits_take_no_memory_beside_their_buffer(target, monkeypatch):
    x, weight = target.randn(590, 96), target.randn(130, 96) / 96**0.5  # in two sweeps
    expected, buffer = linear.invariant_linear(x, weight), x.new_zeros(591, 130)
    target.assert_close(expected, x.double() @ weight.double().T)
    written, launch = [], linear._product.run

    def recording(*arguments, **options):
        written.append(arguments[5].data_ptr())
        return launch(*arguments, **options)

    monkeypatch.setattr(linear._product, "run", recording)
    assert torch.equal(linear.invariant_linear(x, weight, buffer[:-1]), expected)
    assert torch.equal(buffer[:-1], expected) and not buffer[-1].any()
    assert written == [buffer.data_ptr()]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "scheme"),
    [(torch.float16, None), *((torch.bfloat16, each) for each in (None, "fp8", "int8"))],
)
@pytest.mark.parametrize("activation", ["", "gelu"])
def test_all_invariant_tilings_give_the_same_bits(monkeypatch, dtype, scheme, activation):
    x, weight = torch.randn(2, 1200, 1072, dtype=dtype, device="cuda")
    if not linear.hopper_multiprocessors(x):
        pytest.skip("other GPUs have one fixed tiling")
    matrix, outs = quantized(weight / 32, scheme, weight[:, 0].contiguous()), []
    for kind in ("LARGE", "INVARIANT"):
        name = f"{kind}_GATED_TILINGS" if activation else f"{kind}_TILINGS"
        for tiling in getattr(linear_tilings, name):
            if kind == "LARGE" or not scheme or tiling.band >= 64:
                monkeypatch.setattr(linear_tilings, name, (tiling,))
                outs.append(linear.gate(x, matrix, activation, batch_invariant=True))
        monkeypatch.setattr(linear, "can_take", lambda *_: False)
    exact = reference.project(x.double(), Matrix(weight.double() / 32, matrix.bias.double()))[0]
    if scheme:
        exact = reference.project(x.float(), matrix)[0]
    if activation:
        exact = torch.nn.functional.gelu(exact[:, :600], approximate="tanh") * exact[:, 600:]
    assert relative_error(outs[0], exact) < (6e-3 if scheme == "fp8" else 3e-3)
    assert all(torch.equal(each, outs[0]) for each in outs)


@pytest.mark.parametrize("scheme", ["fp8", "int8"])
def test_the_large_product_in_8_bits(target, scheme):
    if target.device == "cuda" and not linear.hopper_multiprocessors(target.randn(1)):
        pytest.skip("it is for Hopper")
    x, matrix = target.randn(150, 144), quantized(target.randn(80, 144), scheme, target.randn(80))
    inputs = quantize_rows(x, matrix.scheme.storage)
    actual = large_product.large_product(*inputs, matrix, "silu", x.dtype)[0]
    expected = reference.gate(x.float(), matrix, "silu")
    assert relative_error(actual, expected) < (1e-5 if target.device == "cpu" else 6e-3)


@pytest.mark.parametrize("activation", ["", "silu", "relu2"])
def test_the_large_product_and_its_halves(target, activation):
    if target.device == "cuda" and not linear.hopper_multiprocessors(target.randn(1)):
        pytest.skip("it is for 16 bits on Hopper")
    x, weight, bias = target.randn(1100, 72), target.randn(272, 72) / 9, target.randn(272)
    halves = x.new_empty(1100, 272) if activation else None
    out = large_product.large_product(
        x, None, Matrix(weight, bias), activation, x.dtype, halves=halves
    )
    exact = x.double() @ weight.double().T + bias
    if activation:
        target.assert_close(halves, exact)
        gate, up = exact.chunk(2, 1)
        exact = gate * gate.sigmoid() * up if activation == "silu" else exact.relu() ** 2
    target.assert_close(out[0], exact)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(3, 96, 40), (9, 512, 2048), (100, 512, 3072), (130, 256, 64)]
)
def test_quantized_products(target, scheme, rows, inputs, outputs):
    outputs = min(outputs, 64) if target.device == "cpu" else outputs
    x, weight = on_grid(target.randn(rows, inputs)), target.randn(2 * outputs, inputs) / inputs**0.5
    matrix = quantized(weight, scheme, target.randn(2 * outputs))
    exact = (
        x.double() @ dequantize(matrix.values, matrix.scales, matrix.scheme).double().T
        + matrix.bias
    )
    gates, ups = exact.chunk(2, dim=1)
    for actual, expected in [
        (linear.project(x, matrix).sum(0), exact),
        (reference.project(x, matrix)[0], exact),
        (linear.gate(x, matrix, "gelu"), torch.nn.functional.gelu(gates, approximate="tanh") * ups),
        (linear.gate(x, matrix, "relu2"), exact.relu() ** 2),
    ]:
        assert relative_error(actual, expected) < (1e-5 if target.device == "cpu" else 6e-3)


@pytest.mark.parametrize(("group", "rows"), [(64, 3), (128, 3), (128, 300), (256, 9), (256, 200)])
def test_4_bits_in_long_groups_are_within_half_a_step(target, group, rows):
    scheme, inputs = Scheme(torch.uint8, group=group), 512
    x, weight = target.randn(rows, inputs), target.randn(128, inputs) / inputs**0.5
    values, scales = quantize(weight, scheme)
    held, steps = dequantize(values, scales, scheme), scales[:, ::2].repeat_interleave(group, 1)
    assert ((held - weight).abs() <= 0.5001 * steps).all()
    spans = weight.float().unflatten(1, (-1, group))
    assert (scales[:, ::2] < (spans.amax(2) - spans.amin(2)) / 14.5).all()
    matrix, exact = Matrix(values, None, scales, scheme), x.double() @ held.double().T
    target.assert_close(linear.project(x, matrix).sum(0), exact)
    gate, up = exact.chunk(2, 1)
    target.assert_close(linear.gate(x, matrix, "silu"), gate * gate.sigmoid() * up)


@pytest.mark.parametrize("storage", [torch.int8, torch.float8_e4m3fn])
def test_each_8_bit_weight_is_unpacked_exactly(target, storage):
    scheme, codes = Scheme(storage), torch.arange(256, dtype=torch.uint8)
    codes[(codes % 128 == 127) & storage.is_floating_point] = 0  # NaN
    weight = torch.stack([codes.roll(shift) for shift in (0, 128)]).view(storage).to(target.device)
    matrix = Matrix(scheme.pack(weight), None, torch.ones(2, 1, device=target.device), scheme)
    picks = torch.eye(256, dtype=target.dtype, device=target.device)
    assert torch.equal(linear.project(picks, matrix).sum(0).float(), weight.float().T)


@pytest.mark.parametrize("scheme", ["fp8", "int8"])
def test_rows_are_quantized_to_the_references_bits_also_within_a_norm(target, monkeypatch, scheme):
    x, storage = target.randn(9, 600), SCHEMES[scheme].storage
    x[0], x[1, :4] = 0, x.new_tensor([127, 0.5, 1.5, -2.5])  # no scale, and ties

    def assert_same_bits(x):
        actual, expected = quantize_rows(x, storage), quantize(x, SCHEMES[scheme])
        assert all(torch.equal(a.float(), b.float()) for a, b in zip(actual, expected, strict=True))

    assert_same_bits(x)
    monkeypatch.setattr("sidecar.kernels.quantize._quantize_rows", None)
    assert_same_bits(norm.add_rms_norm(x[None], x.float(), x[2], 1e-5, storage=storage)[0])


@pytest.mark.parametrize("scheme", ["fp8", "int8"])
def test_a_token_that_is_nan_stays_so_when_it_is_quantized(target, scheme):
    x = target.randn(2, 64)
    x[1, 5] = torch.nan
    out = linear.project(x, quantized(target.randn(16, 64), scheme))[0]
    assert out[0].isfinite().all() and not out[1].isfinite().any()


@pytest.mark.parametrize(
    ("width", "parts", "kind"), [(40, 1, "silu"), (1536, 2, "gelu"), (600, 2, "relu2")]
)
def test_activate(target, width, parts, kind):
    arguments = (3 * in_parts(target, parts, 3, 2 * width), kind, target.dtype)
    target.assert_close(activation.activate(*arguments), reference.activate(*arguments))


@pytest.mark.parametrize("parts", [1, 2])
def test_the_gate_behind_attention(target, parts):
    x, wider = target.randn(5, 3, 24), in_parts(target, parts, 5, 3, 2, 24)
    leaves, gate = [x.requires_grad_(), wider.requires_grad_()], wider[..., 1, :]
    actual, expected = gradient_ops().gate_heads(x, gate), x * gate.double().sum(0).sigmoid()
    target.assert_close(actual, expected)
    assert_same_gradients(actual, expected, leaves)


@pytest.mark.parametrize("ops", [torch_ops, gradient_ops])
def test_squared_relu_and_its_gradients(target, ops):
    leaves = [each.requires_grad_() for each in (target.randn(5, 48), target.randn(40, 48) / 7)]
    x, matrix = leaves[0], Matrix(leaves[1])
    apart = ops().activate(ops().project(x, matrix), "relu2", x.dtype)
    for actual in (ops().gate(x, matrix, "relu2"), apart):
        expected = (x.double() @ matrix.values.double().T).relu() ** 2
        target.assert_close(actual, expected)
        assert_same_gradients(actual, expected, leaves)
    assert ops().gate(x * torch.nan, matrix, "relu2").isnan().all()


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "turned", "norm_offset"),
    [(4, 4, 16, 0, None), (7, 1, 80, 80, 0.0), (9, 3, 64, 48, None), (4, 2, 256, 256, 1.0)],
)
def test_rope_and_store(target, heads, kv_heads, dim, turned, norm_offset):
    qkv = in_parts(target, kv_heads, 6, (heads + 2 * kv_heads) * dim)
    kv = target.randn(2, 4, kv_heads, 16, dim)
    reference_kv = kv.clone()
    norming = () if norm_offset is None else (*target.randn(2, dim), 1e-6, norm_offset)
    positions, slots = target.ints([0, 1, 2, 30, 7, 49]), target.ints([16, 17, 18, 63, 5, 32])
    rest = (positions, slots, target.randn(50, turned), *norming)
    target.assert_close(
        rope.rope_and_store(qkv, LayerCache(kv), *rest),
        reference.rope_and_store(qkv, LayerCache(reference_kv), *rest),
    )
    target.assert_close(kv, reference_kv)


def normed_and_turned(heads, weight, angles):
    """In fp64, with an epsilon of 0.1. A pair of dimensions is a complex number."""
    heads, angles, half = heads.double(), angles.double()[:, None], angles.shape[1] // 2
    if weight is not None:
        heads = heads / (heads.square().mean(2, keepdim=True) + 0.1).sqrt() * weight
    pairs = torch.complex(heads[..., :half], heads[..., half : 2 * half])
    pairs = pairs * torch.complex(angles[..., :half], angles[..., half:])
    return torch.cat([pairs.real, pairs.imag, heads[..., 2 * half :]], dim=2)


@pytest.mark.parametrize(("turned", "has_norms"), [(16, True), (0, True), (0, False)])
@pytest.mark.parametrize("ops", [torch_ops, gradient_ops])
def test_normed_values_and_a_later_layer_that_has_only_queries(target, ops, turned, has_norms):
    qkv, later, norms = target.randn(35, 10, 24), target.randn(35, 6, 24), target.randn(2, 24)
    leaves = [each.requires_grad_() for each in (qkv, later, norms)][: 2 + has_norms]
    q_norm, k_norm = norms if has_norms else (None, None)
    slots, table = target.ints(range(35)), target.randn(40, turned)
    cache, positions = LayerCache(qkv.new_zeros(2, 35, 2, 1, 24)), slots + 5
    rope_and_store = ops().rope_and_store
    q = rope_and_store(
        qkv.view(1, 35, -1), cache, positions, slots, table, q_norm, k_norm, 0.1, 1.0, True
    )
    version = cache.kv._version  # a backward pass refuses a cache that was written again
    later_q = rope_and_store(
        later.view(1, 35, -1), cache, positions, None, table, q_norm, None, 0.1, 1.0
    )
    assert cache.kv._version == version
    actual = torch.cat([q, later_q, *cache.kv[:, :, :, 0]], dim=1)

    q_weight, k_weight = norms.double() + 1 if has_norms else (None, None)
    expected = [
        normed_and_turned(torch.cat([qkv[:, :6], later], dim=1), q_weight, table[5:]),
        normed_and_turned(qkv[:, 6:8], k_weight, table[5:]),
        normed_and_turned(qkv[:, 8:], 1, table[5:, :0]),
    ]
    target.assert_close(actual, torch.cat(expected, dim=1))
    assert_same_gradients(actual, torch.cat(expected, dim=1), leaves)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_an_8_bit_cache_rounds_as_torch_does_and_saturates(target, dtype):
    qkv = torch.randn(1, 16, 3 * 256) * 2.0 ** torch.randint(-20, 18, (1, 16, 3 * 256))
    qkv[0, :8] = qkv[0, :8].bfloat16().float()  # many of these lie halfway between two values
    qkv, scales = qkv.to(target.device), torch.tensor([1.0, 4.0], device=target.device)
    kv, slots = (
        torch.empty(2, 1, 1, 16, 256, dtype=dtype, device=target.device),
        target.ints(range(16)),
    )
    rope.rope_and_store(qkv, LayerCache(kv, scales=scales), slots, slots, target.randn(16, 0))
    limit = torch.finfo(dtype).max
    expected = (torch.stack(qkv[0].chunk(3, dim=1)[1:]) / scales[:, None, None]).clamp(
        -limit, limit
    )
    assert torch.equal(kv[:, 0, 0].float(), expected.to(dtype).float())
