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
from sidecar.runner.graphs import MAX_PREFILL_ROWS, decode_rows_beside_prefill
from sidecar.runner.transfer import Arrays, Inputs
from sidecar.scheduler.batch import Batch

_Launch = Callable[[Inputs, torch.Tensor, LayerCache, Work | None], torch.Tensor]  # with a prefill
_SHORT_LANES = 192  # for each multiprocessor, up to which a prefill counts as short


class TritonAttention:
    """The default on a GPU. Decode cuts long rows into parts, to fill all multiprocessors."""

    def __init__(
        self,
        spec: DecoderShape,
        dtype: torch.dtype,
        kv_dtype: torch.dtype,
        device: torch.device,
        max_mixed_rows: int = 0,
    ) -> None:
        self._shape = (spec.num_heads // spec.num_kv_heads, spec.head_dim, dtype.itemsize)
        self._kv, self._gpu = (kv_dtype.itemsize, spec.num_kv_heads), chip.of(device)
        self._few_rows = self._gpu.multiprocessors // spec.num_kv_heads * self._gpu.is_hopper
        self._max_mixed_rows = max_mixed_rows

    def plan(self, batch: Batch, graph_tokens: int | None) -> Plan:
        if batch.is_decode_only:
            rows = graph_tokens or len(batch.kv_lens)
        else:
            rows = decode_rows_beside_prefill(batch, graph_tokens, self._max_mixed_rows)
        arrays, decode = self._plan_decode(batch, rows) if rows else ({}, None)
        if not batch.is_decode_only:
            tiling = self._prefill_tiling(graph_tokens or len(batch.token_ids))
            arrays = {**arrays, "prefill_items": _plan_prefill(tiling, batch, graph_tokens)}
            if "last_keys" in batch.extras:
                lasts = batch.extras["last_keys"]
                attention_plan.reach_ahead(arrays["prefill_items"], lasts.max(0))
                arrays |= {"last_keys": lasts[0], "last_window_keys": lasts[1]}

        def attend(inputs: Inputs, q: torch.Tensor, cache: LayerCache) -> torch.Tensor:
            work = _work(tiling, inputs, "prefill_items") if "prefill_items" in arrays else None
            if work and (name := "last_window_keys" if cache.window else "last_keys") in arrays:
                work = work._replace(last_keys=inputs[name])
            return decode(inputs, q, cache, work) if decode else self._prefill(q, cache, work)

        return Plan({**arrays, "page_table": batch.page_table}, attend)

    _prefill: Callable[..., torch.Tensor] = staticmethod(prefill_attention)

    def _prefill_tiling(self, tokens: int) -> Tiling:
        is_short = tokens * self._shape[0] <= _SHORT_LANES * self._few_rows
        return self._fitted(
            attention_plan.prefill_tiling(*self._shape, self._gpu.is_hopper, is_short)
        )

    def _plan_decode(self, batch: Batch, rows: int) -> tuple[Arrays, _Launch]:
        kv_lens, width = batch.kv_lens[: batch.num_decode_rows], batch.page_table.shape[1]
        tiling = self._fitted(
            attention_plan.decode_tiling(*self._shape, *self._kv, self._gpu.multiprocessors, rows)
        )
        items, part_starts = attention_plan.plan_decode(
            kv_lens, batch.group_sizes, batch.shared_lens, width, tiling, rows
        )
        arrays = {"items": items, "part_starts": part_starts}

        def launch(
            inputs: Inputs, q: torch.Tensor, cache: LayerCache, prefill: Work | None
        ) -> torch.Tensor:
            return decode_attention(q, cache, _work(tiling, inputs, *arrays), prefill)

        return arrays, launch

    def _fitted(self, tiling: Tiling) -> Tiling:
        return tiling.within(self._gpu.shared_kib, *self._shape[1:])


class BatchInvariantAttention(TritonAttention):
    """The deterministic mode's: a query meets its keys in the same blocks in any kind of step."""

    _prefill = staticmethod(invariant_attention)

    def tilings(self, rows: int | None) -> tuple[Tiling, Tiling]:
        """For a row's own keys and for shared ones. A prefill has no `rows`."""
        group, dim, itemsize = self._shape
        plain = self._fitted(attention_plan.invariant_tiling(*self._shape))
        if not (self._few_rows and dim <= 256 and itemsize == 2):
            return plain, plain
        own, sharing = attention_plan.hopper_tilings(group, dim, self._few_rows, rows)
        if rows and self._kv[0] == 1:  # blocks of half the size leave room for more stages
            own = replace(own, stages=5 if own.wide_lanes < 64 else own.stages)
        return own, sharing

    def _prefill_tiling(self, tokens: int) -> Tiling:
        return self.tilings(None)[0]

    def _plan_decode(self, batch: Batch, rows: int) -> tuple[Arrays, _Launch]:
        kv_lens, width = batch.kv_lens[: batch.num_decode_rows], batch.page_table.shape[1]
        tiling, sharing = self.tilings(rows)
        # Few rows get what they share from the L2 cache, sooner than from one more launch.
        shares = sharing.can_share and rows > max(self._few_rows, 1)
        shared_items, items = attention_plan.plan_invariant_decode(
            kv_lens, batch.group_sizes, batch.shared_lens * shares, width, sharing, rows
        )

        def launch(
            inputs: Inputs, q: torch.Tensor, cache: LayerCache, prefill: Work | None
        ) -> torch.Tensor:
            shared = _work(sharing, inputs, "shared_items") if shares else None
            work = _work(tiling, inputs, "items")
            return invariant_attention(q, cache, work, shared, prefill=prefill)

        return {"items": items, "shared_items": shared_items}, launch


def _plan_prefill(tiling: Tiling, batch: Batch, graph_tokens: int | None) -> np.ndarray:
    width = batch.page_table.shape[1]
    items = attention_plan.plan_prefill(batch.query_lens, batch.kv_lens, width, tiling)
    items = items[items[:, 0] >= batch.num_decode_rows]
    if not graph_tokens:
        return items
    most = graph_tokens // tiling.tokens_per_tile + MAX_PREFILL_ROWS
    return np.concatenate([items, np.zeros((most - len(items), items.shape[1]), items.dtype)])


def _work(tiling: Tiling, inputs: Inputs, *names: str) -> Work:
    return Work(tiling, *(inputs[name] for name in ("page_table", "positions", *names)))
