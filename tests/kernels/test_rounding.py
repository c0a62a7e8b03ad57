import pytest
import torch

from sidecar.kernels.reference import rounding as reference

pytest.importorskip("triton")
from sidecar.kernels.rounding import round_dithered

SIXTEEN_BITS = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


@SIXTEEN_BITS
@pytest.mark.parametrize("first_index", [0, 2**31 - 100, 2**35 + 7])
def test_the_kernel_has_its_references_bits(target, dtype, first_index):
    x = torch.randn(3, 3001)
    x[0, :4] = torch.tensor([0.0, -0.0, torch.inf, -torch.inf])
    x.view(torch.int32)[0, 4:6] = torch.tensor([2**31 - 1, -1])  # NaNs that a carry would end
    actual = round_dithered(x.to(target.device), first_index, dtype).cpu()
    expected = reference.round_dithered(x, first_index, dtype)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(actual.isnan(), x.isnan()) and torch.equal(actual.isinf(), x.isinf())


@SIXTEEN_BITS
@pytest.mark.parametrize("share", [0.0, 0.01, 0.5, 0.9])
def test_a_value_goes_to_a_neighbour_and_is_right_on_average(dtype, share):
    spacing, count = torch.finfo(dtype).eps, 2**19
    for sign in (1, -1):
        x = torch.full((count,), sign * (1 + share * spacing))
        steps = (sign * reference.round_dithered(x, 12345, dtype).double() - 1) / spacing
        assert {*steps.unique().tolist()} <= {0, 1}
        assert abs(steps.mean() - share) <= 5 * (share * (1 - share) / count) ** 0.5
