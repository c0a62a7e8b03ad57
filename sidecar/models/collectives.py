"""The steps of a tensor-parallel decoder in which the ranks combine their results."""

import torch
from torch.nn import functional

from sidecar.distributed.group import Ranks
from sidecar.models.sharding import vocabulary_span


def sum_over_ranks(parts: torch.Tensor, dtype: torch.dtype, ranks: Ranks) -> torch.Tensor:
    if not ranks.is_group:
        return parts
    return ranks.sum((parts if len(parts) == 1 else parts.sum(0, keepdim=True)).to(dtype))


def embed(ids: torch.Tensor, rows: torch.Tensor, vocab_size: int, ranks: Ranks) -> torch.Tensor:
    if not ranks.is_group:
        return functional.embedding(ids, rows)
    start, length = vocabulary_span(vocab_size, ranks.rank, ranks.size)
    is_own = ids // length == ranks.rank
    return ranks.sum(functional.embedding((ids - start) * is_own, rows) * is_own[:, None])


def join_logits(
    own: torch.Tensor, vocab_size: int, ranks: Ranks, out: torch.Tensor | None
) -> torch.Tensor:
    out = own.new_empty(len(own), vocab_size) if out is None else out
    for rank, piece in enumerate(ranks.stack(own)):
        out.narrow(1, *vocabulary_span(vocab_size, rank, ranks.size)).copy_(piece)
    return out
