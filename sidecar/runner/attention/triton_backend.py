"""Our own kernels. Decode reads a shared prompt once for its whole group."""

from functools import partial

import numpy as np
import torch

from sidecar.kernels import attention, attention_plan
from sidecar.kernels.cache import LayerCache
from sidecar.models.spec import DecoderShape
from sidecar.runner.attention.backend import Plan
from sidecar.runner.graphs import MAX_PREFILL_ROWS
from sidecar.runner.transfer import Inputs
from sidecar.scheduler.batch import DecodeBatch, PrefillBatch


class TritonAttention:
    def __init__(
        self, spec: DecoderShape, dtype: torch.dtype, kv_dtype: torch.dtype, device: torch.device
    ) -> None:
        shape = (spec.num_heads // spec.num_kv_heads, spec.head_dim, dtype.itemsize)
        multiprocessors = 2  # in Triton's interpreter
        if device.type == "cuda":
            multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count
        self._prefill_tiling = attention_plan.prefill_tiling(*shape)
        self._decode_tiling = partial(
            attention_plan.decode_tiling,
            *shape,
            kv_dtype.itemsize,
            spec.num_kv_heads,
            multiprocessors,
        )

    def plan_prefill(self, batch: PrefillBatch, graph_tokens: int | None) -> Plan:
        items = attention_plan.plan_prefill(
            batch.query_lens, batch.kv_lens, batch.page_table.shape[1], self._prefill_tiling
        )
        if graph_tokens:
            most = graph_tokens // self._prefill_tiling.tokens_per_tile + MAX_PREFILL_ROWS
            items = np.pad(items, ((0, most - len(items)), (0, 0)))
        return Plan({"items": items, "page_table": batch.page_table}, self._prefill)

    def plan_decode(self, batch: DecodeBatch, graph_rows: int | None) -> Plan:
        rows, width = batch.page_table.shape
        tiling = self._decode_tiling(graph_rows or rows)
        items, part_starts = attention_plan.plan_decode(
            batch.kv_lens, batch.group_sizes, batch.shared_lens, width, tiling,
            graph_rows or rows,
        )  # fmt: skip
        arrays = {"items": items, "part_starts": part_starts, "page_table": batch.page_table}
        return Plan(arrays, self._decode)

    def _prefill(self, inputs: Inputs, q: torch.Tensor, cache: LayerCache) -> torch.Tensor:
        places = inputs["page_table"], inputs["positions"], inputs["items"]
        return attention.prefill_attention(q, cache, *places, self._prefill_tiling)

    def _decode(self, inputs: Inputs, q: torch.Tensor, cache: LayerCache) -> torch.Tensor:
        places = inputs["page_table"], inputs["positions"], inputs["items"], inputs["part_starts"]
        return attention.decode_attention(q, cache, *places, self._decode_tiling(len(q)))
