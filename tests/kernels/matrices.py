import torch

from sidecar.kernels.matrix import MXFP4, ZERO_POINTS, Matrix, Scheme, quantize

SCHEMES = {
    "fp8": Scheme(torch.float8_e4m3fn, quantizes_inputs=True),
    "int8": Scheme(torch.int8, quantizes_inputs=True),
    "fp8-weights": Scheme(torch.float8_e4m3fn),
    "int8-weights": Scheme(torch.int8),
    "int4-weights": Scheme(torch.uint8, group=32),
}
PUBLISHED_SCHEMES = {
    "fp8-blocks": Scheme(torch.float8_e4m3fn, group=128, block_rows=128),
    "int8-zeros": Scheme(torch.int8, group=64, form=ZERO_POINTS),
    "int4-zeros": Scheme(torch.uint8, group=128, form=ZERO_POINTS),
    "int4-reordered": Scheme(torch.uint8, group=32, form=ZERO_POINTS, is_reordered=True),
    "nf4": Scheme(torch.uint8, group=64, form="nf4"),
    "mxfp4": Scheme(torch.uint8, group=32, form=MXFP4),
}


def quantized(weight, scheme, bias=None):
    if scheme is None:
        return Matrix(weight, bias)
    values, scales = quantize(weight, SCHEMES[scheme])
    return Matrix(values, bias, scales, SCHEMES[scheme])


def on_grid(x):
    """Rows of one size each, which every scheme holds exactly."""
    return x.sign() * x[:, :1].abs()


def relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def assert_same_gradients(actual, expected, leaves):
    pull = torch.randn(expected.shape).to(expected.device)
    grads = (torch.autograd.grad((each * pull).sum(), leaves) for each in (actual, expected))
    for ours, theirs in zip(*grads, strict=True):
        assert relative_error(ours, theirs) < (1e-4 if leaves[0].itemsize == 4 else 0.02)
