"""A decoder with its pool of KV and its attention backend."""

from functools import partial

import numpy as np
import torch

from sidecar.config import PAGE_SIZE
from sidecar.memory.region import Region
from sidecar.models.decoder import Decoder
from sidecar.models.spec import ModelSpec
from sidecar.runner.attention.backend import AttentionBackend, Plan
from sidecar.runner.setup import Setup
from sidecar.runner.transfer import Arrays, Inputs, to_device, upload
from sidecar.scheduler.batch import PrefillBatch
from sidecar.scheduler.pages import pages_for

_PAGES_PER_COPY = 32  # bounds the temporary that a copy goes through


class PagedDecoder:
    def __init__(
        self, setup: Setup, model: Decoder, num_pages: int, kv_region: Region, graph_region: Region
    ) -> None:
        self.model, spec = model, model.spec
        self.kv = kv_region.empty(
            spec.num_layers, 2, num_pages + 1, spec.num_kv_heads, PAGE_SIZE, spec.head_dim,
            dtype=setup.dtype,
        )  # fmt: skip
        self.attention = _make_backend(setup, spec, graph_region)

    def prefill(self, batch: PrefillBatch, extra: Arrays) -> tuple[torch.Tensor, Inputs]:
        """The tokens' hidden states, and their positions and `extra` on the device."""
        plan = self.attention.plan_prefill(batch)
        positions, slots = batch.token_places()
        arrays = {"token_ids": batch.token_ids, "positions": positions, "slots": slots}
        inputs = upload({**arrays, **extra, **plan.arrays}, self.kv.device)
        hidden = self.forward(inputs["token_ids"], plan, inputs)
        if batch.page_copies:
            copies = to_device(np.array(batch.page_copies, np.int64), self.kv.device)
            for pairs in copies.split(_PAGES_PER_COPY):
                self.kv.index_copy_(2, pairs[:, 1], self.kv.index_select(2, pairs[:, 0]))
        return hidden, inputs

    def forward(self, token_ids: torch.Tensor, plan: Plan, inputs: Inputs) -> torch.Tensor:
        attend = partial(plan.attend, inputs)
        return self.model.forward(token_ids, inputs["positions"], inputs["slots"], self.kv, attend)


def _make_backend(setup: Setup, spec: ModelSpec, region: Region) -> AttentionBackend:
    """Imported only when chosen, since their packages are optional."""
    if setup.backend == "triton":
        from sidecar.runner.attention.triton_backend import TritonAttention

        return TritonAttention(spec, setup.dtype, setup.device)
    if setup.backend == "flashinfer":
        from sidecar.runner.attention.flashinfer_backend import FlashInferAttention

        max_rows, max_pages = max(setup.max_graph_rows, 1), pages_for(setup.context_length)
        return FlashInferAttention(spec, setup.dtype, region, max_rows, max_pages)
    from sidecar.runner.attention.torch_backend import TorchAttention

    return TorchAttention()
