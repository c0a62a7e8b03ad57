"""The deterministic mode without our kernels."""

from functools import partial

import numpy as np
import torch

from sidecar.kernels.cache import LayerCache
from sidecar.kernels.reference import attention
from sidecar.models.forward_batch import ForwardBatch
from sidecar.runner.attention.backend import Plan
from sidecar.runner.paged_decoder import PagedDecoder
from sidecar.runner.transfer import Arrays, Inputs
from sidecar.scheduler.batch import Batch

_OF_EACH_TOKEN = ("positions", "slots", "rope_positions", "adapter_tiles")


class ReferenceDecoder(PagedDecoder):
    """Sends each token through the model alone, as torch's results depend on the shapes it gets."""

    def token_inputs(self, batch: Batch, size: int) -> Arrays:
        rows = np.arange(len(batch.kv_lens)).repeat(batch.query_lens)
        arrays = {**super().token_inputs(batch, size), "rows": rows}
        if "adapter_tiles" in arrays:
            arrays["adapter_tiles"] = np.stack([batch.extras["adapter_slots"][rows], 0 * rows], 1)
        return arrays

    def forward_batch(self, plan: Plan, inputs: Inputs) -> ForwardBatch:
        return super().forward_batch(plan, inputs)._replace(attend=partial(_attend_alone, inputs))

    def forward(self, embedded: torch.Tensor, plan: Plan, inputs: Inputs) -> torch.Tensor:
        hidden = []
        for token, row in enumerate(inputs["rows"].tolist()):
            own = {name: inputs[name][token, None] for name in _OF_EACH_TOKEN if name in inputs}
            own["page_table"] = inputs["page_table"][row, None]
            hidden.append(super().forward(embedded[token, None].clone(), plan, own))
        return torch.cat(hidden)

    def logits(self, hidden: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        """A copy of a row is aligned as any other is, which some products depend on."""
        return torch.cat([self.model.logits(row[None].clone()) for row in hidden], out=out)


def _attend_alone(inputs: Inputs, q: torch.Tensor, cache: LayerCache) -> torch.Tensor:
    table, length = inputs["page_table"], inputs["positions"] + 1
    keys = attention.locate_keys(cache.kv, table, length, 1, cache.window)
    return attention.attend(q, cache, keys)
