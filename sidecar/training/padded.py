"""The training pass for a batch as trainers hold it: padded rows, with an attention mask."""

from typing import NamedTuple

import numpy as np
import torch

from sidecar.protocol.replies import PrecisionInfo
from sidecar.training.forward import TrainingPass
from sidecar.training.policy import Policy
from sidecar.training.rollouts import sequence_of
from sidecar.training.token_sets import TokenSets
from sidecar.training.weights import KeptLayers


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
    precision: PrecisionInfo,
    temperature: float,
    has_entropy: bool = False,
    has_balance_loss: bool = False,
    sets: TokenSets | None = None,
    kept: KeptLayers | None = None,
) -> PaddedScores:
    """The responses are the last `width` columns. `sets` are for their tokens, row by row."""
    start, is_token = ids.shape[1] - width, attention_mask.bool()
    is_response = np.arange(ids.shape[1]) >= start
    masks = is_token.numpy(force=True)
    all_sets = sets.split(masks[:, start:].sum(1)) if sets else [None] * len(ids)
    sequences = [
        sequence_of(row[real], is_response[real], policy.spec, own)
        for row, real, own in zip(ids.numpy(force=True), masks, all_sets, strict=True)
    ]
    if not has_balance_loss:  # which also counts the tokens that predict nothing
        sequences = [each.trimmed() for each in sequences]
    forward = TrainingPass(policy, sequences, precision, kept)
    scores = forward.run(temperature, has_entropy, has_balance_loss)

    def padded(values: torch.Tensor) -> torch.Tensor:
        return values.new_zeros(len(ids), width).masked_scatter(is_token[:, start:], values)

    entropies = None if scores.entropies is None else padded(scores.entropies)
    return PaddedScores(padded(scores.logprobs), entropies, scores.balance_loss)
