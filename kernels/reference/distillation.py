"""`distillation` in torch."""

import torch


def distill(
    logits: torch.Tensor, wanted: torch.Tensor, temperatures: torch.Tensor, l1_share: float
) -> tuple[torch.Tensor, torch.Tensor]:
    ours = (logits.float() / temperatures[:, None]).softmax(1)
    short = ours * (ours < wanted)
    of_l1 = 2 * (ours * short.sum(1, keepdim=True) - short)
    grad = (ours - wanted).lerp_(of_l1, l1_share)
    return grad.to(logits.dtype), torch.minimum(ours, wanted).sum(1)
