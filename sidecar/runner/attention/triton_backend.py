"""Attention by our own kernels. Decode reads a shared prompt once for its whole group."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from sidecar.kernels import attention_plan, chip
from sidecar.kernels.attention import Work, decode_attention, invariant_attention, prefill_attention
from sidecar.kernels.attention_plan import Tiling
from sidecar.kernels.cache import LayerCache
from sidecar.models.spec import DecoderShape
from sidecar.runner.attention.backend import Plan
from sidecar.runner.graphs import MAX_PREFILL_ROWS
from sidecar.runner.transfer import Arrays, Inputs
from sidecar.scheduler.batch import Batch

_Kernel = Callable[[torch.Tensor, LayerCache, Work], torch.Tensor]


class TritonAttention:
    """The default on a GPU. Decode cuts long rows into parts, to fill all multiprocessors."""

    def __init__(
        self, spec: DecoderShape, dtype: torch.dtype, kv_dtype: torch.dtype, device: torch.device
    ) -> None:
        self._shape = (spec.num_heads // spec.num_kv_heads, spec.head_dim, dtype.itemsize)
        self._kv, self._gpu = (kv_dtype.itemsize, spec.num_kv_heads), chip.of(device)
        self._few_rows = self._gpu.multiprocessors // spec.num_kv_heads * self._gpu.is_hopper

    def plan(self, batch: Batch, graph_tokens: int | None) -> Plan:
        if not batch.is_decode_only:
            tiling = self._fitted(attention_plan.prefill_tiling(*self._shape))
            return _plan_prefill(prefill_attention, tiling, batch, graph_tokens)
        rows, width = graph_tokens or len(batch.kv_lens), batch.page_table.shape[1]
        tiling = self._fitted(
            attention_plan.decode_tiling(*self._shape, *self._kv, self._gpu.multiprocessors, rows)
        )
        items, part_starts = attention_plan.plan_decode(
            batch.kv_lens, batch.group_sizes, batch.shared_lens, width, tiling, rows
        )
        arrays = {"items": items, "part_starts": part_starts}
        if batch.ancestry is not None:
            arrays["ancestry"] = _pad_rows(batch.ancestry, rows)
        return _plan(decode_attention, tiling, batch, arrays)

    def _fitted(self, tiling: Tiling) -> Tiling:
        return tiling.within(self._gpu.shared_kib, *self._shape[1:])


class BatchInvariantAttention(TritonAttention):
    """The deterministic mode's: a query meets its keys in the same blocks in any kind of step."""

    def plan(self, batch: Batch, graph_tokens: int | None) -> Plan:
        if not batch.is_decode_only:
            return _plan_prefill(invariant_attention, self.tilings(None)[0], batch, graph_tokens)
        rows, width = graph_tokens or len(batch.kv_lens), batch.page_table.shape[1]
        tiling, sharing = self.tilings(rows)
        # Few rows get what they share from the L2 cache, sooner than from one more launch.
        shares = sharing.can_share and rows > max(self._few_rows, 1)
        shared_items, items = attention_plan.plan_invariant_decode(
            batch.kv_lens, batch.group_sizes, batch.shared_lens * shares, width, sharing, rows
        )

        def attend(inputs: Inputs, q: torch.Tensor, cache: LayerCache) -> torch.Tensor:
            places = inputs["page_table"], inputs["positions"]
            shared = Work(sharing, *places, inputs["shared_items"]) if shares else None
            return invariant_attention(q, cache, Work(tiling, *places, inputs["items"]), shared)

        arrays = {"items": items, "shared_items": shared_items, "page_table": batch.page_table}
        return Plan(arrays, attend)

    def tilings(self, rows: int | None) -> tuple[Tiling, Tiling]:
        """For a row's own keys and for shared ones. A prefill has no `rows`."""
        group, dim, itemsize = self._shape
        plain = self._fitted(attention_plan.invariant_tiling(*self._shape))
        if not (self._few_rows and dim <= 128 and itemsize == 2):
            return plain, plain
        own, sharing = attention_plan.hopper_tilings(group, self._few_rows, rows)
        # Keys of 8 bits are widened in an order that may depend on the lanes.
        return (own, sharing) if self._kv[0] == 2 else (replace(plain, stages=own.stages),) * 2


def _plan_prefill(kernel: _Kernel, tiling: Tiling, batch: Batch, graph_tokens: int | None) -> Plan:
    width = batch.page_table.shape[1]
    items = attention_plan.plan_prefill(batch.query_lens, batch.kv_lens, width, tiling)
    if graph_tokens:
        items = _pad_rows(items, graph_tokens // tiling.tokens_per_tile + MAX_PREFILL_ROWS)
    return _plan(kernel, tiling, batch, {"items": items})


def _plan(kernel: _Kernel, tiling: Tiling, batch: Batch, arrays: Arrays) -> Plan:
    """`arrays` are named as the fields of `Work`."""

    def attend(inputs: Inputs, q: torch.Tensor, cache: LayerCache) -> torch.Tensor:
        own = {name: inputs[name] for name in arrays}
        return kernel(q, cache, Work(tiling, inputs["page_table"], inputs["positions"], **own))

    return Plan({**arrays, "page_table": batch.page_table}, attend)


def _pad_rows(array: np.ndarray, rows: int) -> np.ndarray:
    return np.pad(array, ((0, rows - len(array)), (0, 0)))
