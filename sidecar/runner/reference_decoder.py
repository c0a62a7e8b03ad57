"""The deterministic mode without our kernels."""

import numpy as np
import torch

from sidecar.kernels.cache import LayerCache
from sidecar.kernels.reference import attention
from sidecar.kv_cache.state_pool import pages_in_state
from sidecar.runner.attention.backend import Plan
from sidecar.runner.paged_decoder import PagedDecoder
from sidecar.runner.transfer import Inputs
from sidecar.scheduler.batch import Batch

_OF_EACH_TOKEN = ("positions", "slots", "rope_positions", "adapter_tiles", "state_rows")


class ReferenceDecoder(PagedDecoder):
    """Sends each token through the model alone, as torch's results depend on the shapes it gets."""

    def plan(self, batch: Batch, graph_tokens: int | None = None) -> Plan:
        rows = np.arange(len(batch.kv_lens)).repeat(batch.query_lens)
        arrays = {**super().plan(batch).arrays, "rows": rows}
        if "adapter_tiles" in arrays:
            arrays["adapter_tiles"] = np.stack([batch.extras["adapter_slots"][rows], 0 * rows], 1)
        if "state_rows" in arrays:
            arrays["state_rows"] = _states_of_each_token(batch)
        return Plan(arrays, _attend_alone)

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


def _states_of_each_token(batch: Batch) -> np.ndarray:
    """Each token is the first of its own pass."""
    slots, pages, _, _ = batch.state_rows.repeat(batch.state_rows[:, 3], axis=0).T
    positions, ones = batch.token_places()[0], np.ones_like(slots)
    pages = np.maximum(pages, pages_in_state(positions))
    return np.column_stack([slots, pages, positions, ones, 0 * ones])


def _attend_alone(inputs: Inputs, q: torch.Tensor, cache: LayerCache) -> torch.Tensor:
    table, length = inputs["page_table"], inputs["positions"] + 1
    keys = attention.locate_keys(cache.kv, table, length, 1, cache.window)
    return attention.attend(q, cache, keys)
