from typing import NamedTuple

import pytest
import torch

TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


class Target(NamedTuple):
    """Where a kernel runs: in Triton's interpreter on the CPU, or compiled on the GPU."""

    device: str
    dtype: torch.dtype

    def randn(self, *shape):
        return torch.randn(shape).to(self.device, self.dtype)

    def ints(self, values):
        return torch.as_tensor(values, dtype=torch.int32, device=self.device)

    def assert_close(self, actual, expected):
        tolerance = TOLERANCES[self.dtype]
        torch.testing.assert_close(actual.float(), expected.float(), atol=tolerance, rtol=tolerance)


@pytest.fixture(
    params=[
        pytest.param(Target("cpu", torch.float32), id="interpreter"),
        *(
            pytest.param(Target("cuda", dtype), id=f"cuda-{dtype}", marks=pytest.mark.gpu)
            for dtype in TOLERANCES
        ),
    ]
)
def target(request):
    if request.param.device == "cpu" and torch.cuda.is_available():
        pytest.skip("Triton's interpreter is off where there is a GPU")
    torch.manual_seed(0)
    return request.param
