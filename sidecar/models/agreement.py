"""Compares the trial passes with which a model is checked at start."""

import torch

EXACT = 1e-3  # what two passes in fp32 stay within


def error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """The median row's, as rounding may send a token to another expert.

    What all of a row's logits share says nothing, and would make an error look small.
    """
    actual, expected = (x.float() - x.float().mean(1, keepdim=True) for x in (actual, expected))
    return float(((actual - expected).norm(dim=1) / expected.norm(dim=1)).median())


def agree(actual: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype) -> bool:
    return error(actual, expected) < (EXACT if dtype == torch.float32 else 0.08)
