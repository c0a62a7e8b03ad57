"""Narrows a head's guesses to common tokens, as the output layer is most of what it reads."""

import numpy as np
import torch

from sidecar.memory.region import Region
from sidecar.models.decoder import Decoder
from sidecar.models.spec import HEAD
from sidecar.runner.transfer import to_device
from sidecar.scheduler.request import Request

_REMEMBERED = 2**22  # tokens, beyond which the older ones count half


class TokenCounts:
    """How often each token was sampled of late. Of two that are as common, the lower id wins."""

    def __init__(self, vocab_size: int, num_kept: int) -> None:
        self._counts = np.zeros(vocab_size, np.float32)
        self._num_seen = self._num_new = 0
        self._commonest = np.arange(num_kept)

    def join(self, request: Request) -> None:
        """Only outputs count."""

    def leave(self, request: Request) -> None:
        output = np.frombuffer(request.tokens[request.prompt_len :], np.int32)
        np.add.at(self._counts, output, np.float32(1))
        self._num_new += len(output)

    def commonest(self) -> np.ndarray:
        """The same array, until the counts have grown by a quarter."""
        if self._num_new > max(self._num_seen, len(self._commonest)) // 4:
            self._num_seen, self._num_new = self._num_seen + self._num_new, 0
            ranks = np.linspace(0, 0.5, len(self._counts)) - self._counts
            self._commonest = ranks.argpartition(len(self._commonest))[: len(self._commonest)]
            if self._num_seen > _REMEMBERED:
                self._counts /= 2
                self._num_seen //= 2
        return self._commonest


class CommonOutputs:
    """Stands in for the model, with a copy of its output layer's rows for the commonest tokens."""

    def __init__(self, model: Decoder, counts: TokenCounts, region: Region) -> None:
        self._whole, self._counts = model.weights[HEAD], counts
        self._copied = counts.commonest()
        self._ids = region.empty(len(self._copied), dtype=torch.int64)
        self._rows = region.empty(len(self._ids), self._whole.shape[1], dtype=self._whole.dtype)
        self._model = model.unsplit_over({HEAD: self._rows})
        self.token_embeddings = model.token_embeddings

    def reset(self) -> None:
        """Fresh memory holds garbage, which would lead out of bounds."""
        self._ids.zero_()

    def refresh(self, has_new_weights: bool) -> None:
        if (ids := self._counts.commonest()) is not self._copied or has_new_weights:
            self._ids.copy_(to_device(ids, self._ids.device))
            torch.index_select(self._whole, 0, self._ids, out=self._rows)
            self._copied = ids

    def logits(self, hidden: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        own = self._model.logits(hidden)
        out = own.new_empty(len(own), len(self._whole)) if out is None else out
        return out.fill_(-torch.inf).index_copy_(1, self._ids, own)
