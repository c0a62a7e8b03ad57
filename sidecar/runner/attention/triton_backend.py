"""Attention by our own kernels. Decode reads a shared prompt once for its whole group."""

from collections.abc import Callable

import numpy as np
import torch

from sidecar.kernels import attention, attention_plan, chip
from sidecar.kernels.attention_plan import Tiling
from sidecar.kernels.cache import LayerCache
from sidecar.models.spec import DecoderShape
from sidecar.runner.attention.backend import Plan
from sidecar.runner.graphs import MAX_PREFILL_ROWS
from sidecar.runner.transfer import Inputs
from sidecar.scheduler.batch import Batch


class TritonAttention:
    """The default on a GPU. Decode cuts long rows into parts, to fill all multiprocessors."""

    def __init__(
        self, spec: DecoderShape, dtype: torch.dtype, kv_dtype: torch.dtype, device: torch.device
    ) -> None:
        self._shape = (spec.num_heads // spec.num_kv_heads, spec.head_dim, dtype.itemsize)
        self._kv, self._gpu = (kv_dtype.itemsize, spec.num_kv_heads), chip.of(device)
        tiling = attention_plan.prefill_tiling(*self._shape)
        self._prefill_tiling = tiling.within(self._gpu.shared_kib, *self._shape[1:])

    def plan_prefill(self, batch: Batch, graph_tokens: int | None) -> Plan:
        return _plan_prefill(batch, self._prefill_tiling, graph_tokens, attention.prefill_attention)

    def plan_decode(self, batch: Batch, graph_rows: int | None) -> Plan:
        rows, width = batch.page_table.shape
        tiling = self._decode_tiling(graph_rows or rows)
        items, part_starts = attention_plan.plan_decode(
            batch.kv_lens, batch.group_sizes, batch.shared_lens, width, tiling,
            graph_rows or rows,
        )  # fmt: skip
        arrays = {"items": items, "part_starts": part_starts}
        if batch.ancestry is not None:
            arrays["ancestry"] = np.pad(batch.ancestry, ((0, (graph_rows or rows) - rows), (0, 0)))
        return Plan(arrays | {"page_table": batch.page_table}, self._decode)

    def _decode(self, inputs: Inputs, q: torch.Tensor, cache: LayerCache) -> torch.Tensor:
        places = inputs["page_table"], inputs["positions"], inputs["items"], inputs["part_starts"]
        tiling, ancestry = self._decode_tiling(len(q)), inputs.get("ancestry")
        return attention.decode_attention(q, cache, *places, tiling, ancestry)

    def _decode_tiling(self, rows: int) -> Tiling:
        gpu = self._gpu
        tiling = attention_plan.decode_tiling(*self._shape, *self._kv, gpu.multiprocessors, rows)
        return tiling.within(gpu.shared_kib, *self._shape[1:])


class BatchInvariantAttention:
    """The deterministic mode's: a query meets its keys in the same blocks in any kind of step."""

    def __init__(self, spec: DecoderShape, dtype: torch.dtype, device: torch.device) -> None:
        self._shape = (spec.num_heads // spec.num_kv_heads, spec.head_dim, dtype.itemsize)
        self._gpu = gpu = chip.of(device)
        self._few_rows = gpu.multiprocessors // spec.num_kv_heads if gpu.is_hopper else 0

    def plan_prefill(self, batch: Batch, graph_tokens: int | None) -> Plan:
        return _plan_prefill(batch, self._tiling(None), graph_tokens, attention.invariant_attention)

    def plan_decode(self, batch: Batch, graph_rows: int | None) -> Plan:
        rows, width = graph_rows or len(batch.kv_lens), batch.page_table.shape[1]
        tiling = self._tiling(rows)
        # Few rows get what they share from the L2 cache, sooner than from one more launch.
        shares = tiling.can_share and rows > max(2 * self._few_rows, 1)
        shared_items, items = attention_plan.plan_invariant_decode(
            batch.kv_lens, batch.group_sizes, batch.shared_lens * shares, width, tiling, rows
        )
        arrays = {"items": items} | ({"shared_items": shared_items} if shares else {})
        return Plan(arrays | {"page_table": batch.page_table}, self._decode)

    def _decode(self, inputs: Inputs, q: torch.Tensor, cache: LayerCache) -> torch.Tensor:
        places = inputs["page_table"], inputs["positions"], inputs["items"]
        tiling, shared_items = self._tiling(len(q)), inputs.get("shared_items")
        return attention.invariant_attention(q, cache, *places, tiling, shared_items)

    def _tiling(self, rows: int | None) -> Tiling:
        tiling = attention_plan.invariant_tiling(*self._shape, self._few_rows, rows)
        return tiling.within(self._gpu.shared_kib, *self._shape[1:])


def _plan_prefill(
    batch: Batch,
    tiling: Tiling,
    graph_tokens: int | None,
    kernel: Callable[..., torch.Tensor],
) -> Plan:
    width = batch.page_table.shape[1]
    items = attention_plan.plan_prefill(batch.query_lens, batch.kv_lens, width, tiling)
    if graph_tokens:
        num_items = graph_tokens // tiling.tokens_per_tile + MAX_PREFILL_ROWS
        items = np.pad(items, ((0, num_items - len(items)), (0, 0)))

    def attend(inputs: Inputs, q: torch.Tensor, cache: LayerCache) -> torch.Tensor:
        return kernel(q, cache, inputs["page_table"], inputs["positions"], inputs["items"], tiling)

    return Plan({"items": items, "page_table": batch.page_table}, attend)
