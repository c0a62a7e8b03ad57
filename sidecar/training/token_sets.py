"""Logprobs over the tokens that each draw chose among, for samples under top-p, top-k or min-p."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
import torch

from sidecar.errors import RequestError
from sidecar.runner.transfer import upload


class TokenSets(NamedTuple):
    """A set of ids for each scored token, end to end. A size of 0 is the whole vocabulary."""

    sizes: np.ndarray
    ids: np.ndarray

    @classmethod
    def whole(cls, count: int) -> Self:
        return cls(np.zeros(count, np.int64), np.zeros(0, np.int64))

    @classmethod
    def joined(cls, parts: Sequence["TokenSets"]) -> Self:
        return cls(*(np.concatenate(column) for column in zip(*parts, strict=True)))

    def split(self, counts: Sequence[int]) -> list["TokenSets"]:
        rows, starts = np.cumsum([0, *counts]), np.pad(self.sizes.cumsum(), (1, 0))
        return [
            TokenSets(self.sizes[first:end], self.ids[starts[first] : starts[end]])
            for first, end in pairwise(rows)
        ]

    def check(self, targets: np.ndarray, vocab_size: int) -> None:
        if len(self.sizes) != len(targets) or ((self.ids < 0) | (self.ids >= vocab_size)).any():
            raise RequestError("its top-p sets are not those of its tokens")
        if (self.ids == targets.repeat(self.sizes)).sum() != np.count_nonzero(self.sizes):
            raise RequestError("a token is not in its own top-p set")

    def renormalised(
        self, logprobs: torch.Tensor, logits: torch.Tensor, targets: torch.Tensor, scale: float
    ) -> torch.Tensor:
        """`logprobs`, with those that have a set taken over it. `scale` is the temperature."""
        kept = np.flatnonzero(self.sizes)
        arrays = {"kept": kept, "sizes": self.sizes[kept], "ids": self.ids}
        arrays["places"] = np.arange(len(kept)).repeat(self.sizes[kept])
        rows, sizes, ids, places = (each.long() for each in upload(arrays, logits.device).values())

        def reduced(values: torch.Tensor, how: str) -> torch.Tensor:
            return torch.segment_reduce(values, how, lengths=sizes, unsafe=True)

        # One gather, so that a token's two gradients meet in fp32.
        values = logits[rows[places], ids].float() / scale
        values = values - reduced(values.detach(), "max")[places]
        own = reduced(values.where(ids == targets[rows[places]], 0), "sum")
        return logprobs.index_copy(0, rows, own - reduced(values.exp(), "sum").log())
