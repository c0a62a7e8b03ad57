"""Keeps each token's last hidden state beside its KV, as the input of an EAGLE head."""

import numpy as np
import torch

from sidecar.config import PAGE_SIZE
from sidecar.kv_cache.page_pool import pages_for
from sidecar.memory.region import Region
from sidecar.scheduler.batch import Batch


class HiddenStates:
    """The states by KV slot, and how many of each page's the head has consumed."""

    def __init__(self, width: int, dtype: torch.dtype, num_pages: int, region: Region) -> None:
        self.table = region.empty(num_pages + 1, PAGE_SIZE, width, dtype=dtype)
        self.num_consumed = np.zeros(num_pages + 1, np.int64)

    def overwrite(self, batch: Batch) -> None:
        np.minimum.at(self.num_consumed, *np.divmod(batch.token_places()[1], PAGE_SIZE))
        self.num_consumed[batch.block_copies[1:]] = 0

    def consume(self, pages: np.ndarray, num_tokens: int) -> int:
        """Count a sequence's first tokens as consumed, and return how many already were."""
        pages = pages[: pages_for(num_tokens)]
        before = self.num_consumed[pages]
        wanted = (num_tokens - PAGE_SIZE * np.arange(len(pages))).clip(max=PAGE_SIZE)
        self.num_consumed[pages] = np.maximum(before, wanted)
        lacking = np.flatnonzero(before < wanted)
        return int(lacking[0] * PAGE_SIZE + before[lacking[0]]) if len(lacking) else num_tokens
