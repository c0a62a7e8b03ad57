"""Pools a sequence's hidden states into one vector, for embeddings and classifiers."""

import torch
from torch.nn import functional

from sidecar.models.task import Task


def pool(
    hidden: torch.Tensor, positions: torch.Tensor, lengths: torch.Tensor, task: Task
) -> torch.Tensor:
    """`hidden` has the sequences' tokens end to end. The result is in fp32."""
    lengths = lengths.long()
    pooled = torch.cat([_pool(mode, hidden, positions, lengths) for mode in task.pooling], dim=1)
    return (functional.normalize(pooled) if task.normalizes else pooled)[:, : task.max_width]


def _pool(
    mode: str, hidden: torch.Tensor, positions: torch.Tensor, lengths: torch.Tensor
) -> torch.Tensor:
    def reduce(values: torch.Tensor, how: str) -> torch.Tensor:
        # "unsafe" skips a check of the lengths, which would wait for the device.
        return torch.segment_reduce(values.float(), how, lengths=lengths, unsafe=True)

    match mode:
        case "lasttoken":
            return hidden[lengths.cumsum(0) - 1].float()
        case "cls":
            return hidden[lengths.cumsum(0) - lengths].float()
        case "mean_sqrt_len_tokens":
            return reduce(hidden, "sum") / lengths[:, None].sqrt()
        case "weightedmean":
            weights = positions[:, None].float() + 1
            return reduce(hidden * weights, "sum") / reduce(weights, "sum")
        case _:
            return reduce(hidden, mode)
