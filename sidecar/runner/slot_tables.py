"""What is kept for each token beside its KV: by KV slot, so that a cache hit has it too."""

from contextlib import nullcontext

import numpy as np
import torch

from sidecar.config import PAGE_SIZE
from sidecar.memory.region import Region
from sidecar.models.spec import ModelSpec
from sidecar.scheduler.batch import Batch
from sidecar.scheduler.request import Request


class RoutedExperts:
    """The experts that each token was routed to, for `return_routed_experts`."""

    def __init__(self, spec: ModelSpec, num_pages: int, region: Region) -> None:
        assert spec.experts
        shape = (num_pages + 1, PAGE_SIZE, spec.num_layers, spec.experts.choices)
        self.table = region.empty(*shape, dtype=torch.int16)
        layers = spec.architecture.layers
        self._is_sparse = np.array([[spec.experts in each.blocks] for each in layers], np.int32)
        # On the engine's own stream, a read would wait for the step in flight.
        self._stream = torch.cuda.Stream(region.device) if self.table.is_cuda else None

    def collect(self, request: Request, pages: np.ndarray) -> None:
        """Before a request gives up its pages, as a later prefill may route it otherwise."""
        if request.routes_start is None or not (request.num_generated or request.finish_reason):
            return
        start = request.routes_start + sum(map(len, request.routes))
        positions = np.arange(start, len(request.tokens) - 1)
        slots = torch.from_numpy(pages[positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE)
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            rows = self.table.flatten(0, 1)[slots.to(self.table.device)].cpu()
        request.routes.append(rows.numpy() * self._is_sparse)


class HiddenStates:
    """Each token's hidden state as a draft head reads it, and the pages that the head has read."""

    def __init__(self, width: int, dtype: torch.dtype, num_pages: int, region: Region) -> None:
        self.table = region.empty(num_pages + 1, PAGE_SIZE, width, dtype=dtype)
        self._is_consumed = np.zeros(num_pages + 1, bool)

    def forget(self) -> None:
        self._is_consumed[:] = False

    def overwrite(self, batch: Batch) -> None:
        self._is_consumed[batch.token_places()[1] // PAGE_SIZE] = False
        self._is_consumed[batch.block_copies[1:]] = False

    def consume(self, pages: np.ndarray, num_tokens: int) -> int:
        """Count a sequence's first tokens as consumed, and return how many already were."""
        full = pages[: num_tokens // PAGE_SIZE]
        before = np.append(self._is_consumed[full], False).argmin()
        self._is_consumed[full] = True
        return int(before) * PAGE_SIZE
