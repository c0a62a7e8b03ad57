"""Records the experts that each token was routed to, for `return_routed_experts`."""

from contextlib import nullcontext

import numpy as np
import torch

from sidecar.config import PAGE_SIZE
from sidecar.memory.region import Region
from sidecar.models.spec import ModelSpec
from sidecar.scheduler.request import Request


class RoutedExperts:
    """Keeps the experts by KV slot, so that a cache hit has them too."""

    def __init__(self, spec: ModelSpec, num_pages: int, region: Region) -> None:
        assert spec.traits.experts
        shape = (num_pages + 1, PAGE_SIZE, spec.num_layers, spec.traits.experts.choices)
        self.table = region.empty(*shape, dtype=torch.int16)
        self._is_sparse = np.array([[spec.is_sparse(i)] for i in range(spec.num_layers)], np.int32)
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
