"""Data-parallel attention on one rank: it attends for the rows whose pages its group holds."""

from functools import partial

import numpy as np
import torch
from msgspec.structs import replace

from sidecar.kernels.cache import LayerCache
from sidecar.kv_cache.page_pool import SCRATCH_PAGE
from sidecar.memory.region import Region
from sidecar.models.forward_batch import ForwardBatch, OwnTokens
from sidecar.runner.attention.backend import Plan
from sidecar.runner.loaded_model import LoadedModel
from sidecar.runner.paged_decoder import PagedDecoder
from sidecar.runner.transfer import Inputs, pad
from sidecar.scheduler.batch import Batch

_OF_OWN_TOKENS = ("positions", "slots", "adapter_tiles")


class GroupDecoder(PagedDecoder):
    """Takes the batches of `GroupSchedulers`. All but attention sees every group's tokens."""

    def __init__(
        self, loaded: LoadedModel, num_pages: int, kv_region: Region, graph_region: Region
    ) -> None:
        super().__init__(loaded, num_pages, kv_region, graph_region)
        assert self.resolved.sharding
        first = self.resolved.sharding.attention_group * (num_pages + 1)
        self._pages = range(first, first + num_pages + 1)

    def plan(self, batch: Batch, graph_tokens: int | None = None) -> Plan:
        is_own = self._holds(batch.page_table[:, 0])
        own = self._with_a_row(self._own_rows(batch, is_own), batch.is_decode_only)
        arrays, attention = self.token_arrays(own, graph_tokens), self.attention(own, graph_tokens)
        whole = self.token_arrays(batch, graph_tokens)
        tokens = np.flatnonzero(is_own.repeat(batch.query_lens))
        whole["own_tokens"] = pad(tokens, len(arrays["slots"]), len(whole["slots"]))
        whole |= {f"own_{name}": arrays[name] for name in _OF_OWN_TOKENS if name in arrays}
        return Plan({**whole, **attention.arrays}, partial(_attend, attention))

    def forward_batch(self, plan: Plan, inputs: Inputs) -> ForwardBatch:
        own = OwnTokens(inputs["own_tokens"], inputs["own_slots"], inputs.get("own_adapter_tiles"))
        return super().forward_batch(plan, inputs)._replace(own=own)

    def copy_kv(self, copies: np.ndarray) -> None:
        if (own := copies[:, self._holds(copies[0])]).size:
            super().copy_kv(own - self._pages.start)

    def _holds(self, pages: np.ndarray) -> np.ndarray:
        return (pages >= self._pages.start) & (pages < self._pages.stop)

    def _own_rows(self, batch: Batch, is_own: np.ndarray) -> Batch:
        count, extras = batch.num_decode_rows, batch.extras
        is_own_run = is_own[batch.group_sizes.cumsum() - 1]
        return Batch(
            batch.query_lens[is_own],
            batch.kv_lens[is_own],
            batch.page_table[is_own] - self._pages.start,
            req_slots=batch.req_slots[:count][is_own[:count]],
            group_sizes=batch.group_sizes[is_own_run],
            shared_lens=batch.shared_lens[is_own_run],
            extras={name: extras[name][is_own] for name in extras.keys() & {"adapter_slots"}},
            token_ids=batch.token_ids[is_own[count:].repeat(batch.query_lens[count:])],
        )

    def _with_a_row(self, own: Batch, decodes: bool) -> Batch:
        """A graph needs the whole step's kind of plan, so a group may make up a row."""
        if len(own.kv_lens if decodes else own.token_ids):
            return own
        one = np.ones(1, np.int64)
        scratch = np.full((1, own.page_table.shape[1]), SCRATCH_PAGE)
        own = replace(
            own,
            query_lens=np.append(own.query_lens, one),
            kv_lens=np.append(own.kv_lens, one),
            page_table=np.concatenate([own.page_table, scratch]),
        )
        if decodes:
            return replace(own, group_sizes=one, shared_lens=0 * one)
        return replace(own, token_ids=0 * one)


def _attend(plan: Plan, inputs: Inputs, q: torch.Tensor, cache: LayerCache) -> torch.Tensor:
    return plan.attend({**inputs, "positions": inputs["own_positions"]}, q, cache)
