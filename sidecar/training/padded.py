"""The training pass for a batch as trainers hold it: padded rows, with an attention mask."""

from typing import NamedTuple

import numpy as np
import torch

from sidecar.training.forward import TrainingPass
from sidecar.training.policy import Policy
from sidecar.training.rollouts import sequence_of


class PaddedScores(NamedTuple):
    """The first two have the shape of the responses, with 0 under padding."""

    logprobs: torch.Tensor
    entropies: torch.Tensor | None
    balance_loss: torch.Tensor | None


def score_padded(
    policy: Policy,
    ids: torch.Tensor,
    attention_mask: torch.Tensor,
    width: int,
    temperature: float,
    has_entropy: bool = False,
    has_balance_loss: bool = False,
) -> PaddedScores:
    """The responses are the last `width` columns."""
    start, is_token = ids.shape[1] - width, attention_mask.bool()
    is_response = np.arange(ids.shape[1]) >= start
    rows = zip(ids.numpy(force=True), is_token.numpy(force=True), strict=True)
    sequences = [sequence_of(row[kept], is_response[kept], policy.spec) for row, kept in rows]
    if not has_balance_loss:  # which also counts the tokens that predict nothing
        sequences = [each.trimmed() for each in sequences]
    scores = TrainingPass(policy, sequences).run(temperature, has_entropy, has_balance_loss)

    def padded(values: torch.Tensor) -> torch.Tensor:
        return values.new_zeros(len(ids), width).masked_scatter(is_token[:, start:], values)

    entropies = None if scores.entropies is None else padded(scores.entropies)
    return PaddedScores(padded(scores.logprobs), entropies, scores.balance_loss)
