import pytest
import torch

from sidecar.kernels.reference import rounding as reference

pytest.importorskip("triton")
from sidecar.kernels.rounding import round_dithered

SIXTEEN_BITS = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


@SIXTEEN_BITS
@pytest.mark.parametrize("first_index", [0, 2**31 - 100, 2**35 + 7])
def test_the_kernel_has_its_references_bits(target, dtype, first_index, monkeypatch):
    monkeypatch.setattr("sidecar.kernels.rounding._MOST_PROGRAMS", 2)  # so that each one loops
    x = torch.randn(3, 3001)
    x[0, :4] = torch.tensor([0.0, -0.0, torch.inf, -torch.inf])
    x.view(torch.int32)[0, 4:6] = torch.tensor([2**31 - 1, -1])  # NaNs that a carry would end
    given = [x, x.view(-1)[7:8], x[1]]  # the second is not aligned
    outs = torch.zeros(3, x.numel() + 2, dtype=dtype, device=target.device)
    whole = x.to(target.device)
    copies = [
        (out[1 : 1 + each.numel()], whole.view(-1)[each.storage_offset() :][: each.numel()], first)
        for first, (out, each) in enumerate(zip(outs, given, strict=True), first_index)
    ]
    round_dithered(copies)
    for row, each, (out, _, first) in zip(outs, given, copies, strict=True):
        actual, expected = out.cpu().view(each.shape), reference.round_dithered(each, first, dtype)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
        assert torch.equal(actual.isnan(), each.isnan())
        assert torch.equal(actual.isinf(), each.isinf())
        assert not (row[0] or row[1 + each.numel() :].any())


@SIXTEEN_BITS
@pytest.mark.parametrize("share", [0.0, 0.01, 0.5, 0.9])
def test_a_value_goes_to_a_neighbour_and_is_right_on_average(dtype, share):
    spacing, count = torch.finfo(dtype).eps, 2**19
    for sign in (1, -1):
        x = torch.full((count,), sign * (1 + share * spacing))
        steps = (sign * reference.round_dithered(x, 12345, dtype).double() - 1) / spacing
        assert {*steps.unique().tolist()} <= {0, 1}
        assert abs(steps.mean() - share) <= 5 * (share * (1 - share) / count) ** 0.5
