import pytest
import torch

pytest.importorskip("triton")

from sidecar.kernels import distillation
from sidecar.kernels.reference import distillation as reference


@pytest.mark.parametrize("module", [distillation, reference])
def test_the_gradient_is_that_of_l1_and_kl_in_float64(target, module):
    logits, wanted = 4 * target.randn(3, 9000), (4 * target.randn(3, 9000)).softmax(1)
    wanted[1] = (logits[1] + target.randn(9000)).softmax(0)
    logits[2, :5000] = -torch.inf  # as outside a draft vocabulary
    temperatures = torch.tensor([0.5, 1.0, 2.0], device=target.device)
    gradient, agreements = module.distill(logits, wanted, temperatures, 0.75)

    scores = (logits.double().clamp(min=-1e4) / temperatures[:, None]).requires_grad_()
    cross_entropy = -(wanted.double() * scores.log_softmax(1)).sum()
    distances = (scores.softmax(1) - wanted).abs().sum(1)
    (0.75 * distances.sum() + 0.25 * cross_entropy).backward()
    target.assert_close(gradient, scores.grad)
    target.assert_close(agreements, 1 - distances.detach() / 2)
