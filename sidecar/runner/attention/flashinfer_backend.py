"""FlashInfer's paged attention. Each row reads all of its own keys."""

from typing import Any

import flashinfer
import numpy as np
import torch

from sidecar.config import PAGE_SIZE
from sidecar.kv_cache.page_pool import SCRATCH_PAGE
from sidecar.memory.region import Region
from sidecar.models.blocks.attention import Attention
from sidecar.models.spec import ModelSpec
from sidecar.runner.attention.backend import Plan
from sidecar.runner.transfer import pad, to_device
from sidecar.scheduler.batch import Batch

_FLOAT_WORKSPACE_BYTES = 256 * 2**20
_INT_WORKSPACE_BYTES = 2 * 2**20


class FlashInferAttention:
    """Plans FlashInfer's wrappers. All use its "fa2" kernels, so one module is compiled."""

    def __init__(
        self, spec: ModelSpec, dtype: torch.dtype, region: Region, max_rows: int, max_pages: int
    ) -> None:
        self._device = region.device
        self._shape = (spec.num_heads, spec.num_kv_heads, spec.head_dim, PAGE_SIZE)
        self._dtype, self._score_scale = dtype, spec.architecture.blocks(Attention)[0].score_scale
        self._floats = region.empty(_FLOAT_WORKSPACE_BYTES, dtype=torch.uint8)
        self._ints = {
            window: region.empty(_INT_WORKSPACE_BYTES, dtype=torch.uint8)
            for window in set(spec.windows)
        }
        self._page_starts = region.empty(max_rows + 1, dtype=torch.int32)
        self._pages = region.empty(max_rows * max_pages, dtype=torch.int32)
        self._last_page_lens = region.empty(max_rows, dtype=torch.int32)
        self._wrappers: dict[int | None, dict[int | None, Any]] = {}
        self._plan_copied = torch.cuda.Event()

    def plan(self, batch: Batch, graph_tokens: int | None) -> Plan:
        pages = self._describe_pages(batch, graph_tokens or len(batch.kv_lens))
        if batch.is_decode_only:
            return self._plan(graph_tokens or 0, *pages)
        return self._plan(None, _starts(batch.query_lens), *pages, causal=True)

    def _new_wrapper(self, rows: int | None) -> Any:
        """`rows` is None for prefill, 0 for decode, and else the size of a decode graph."""
        if rows is None:
            return flashinfer.BatchPrefillWithPagedKVCacheWrapper(
                self._floats, "HND", backend="fa2"
            )
        return flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            self._floats,
            "HND",
            use_cuda_graph=bool(rows),
            use_tensor_cores=True,
            paged_kv_indptr_buffer=self._page_starts[: rows + 1],
            paged_kv_indices_buffer=self._pages,
            paged_kv_last_page_len_buffer=self._last_page_lens[:rows],
            backend="fa2",
        )

    def _describe_pages(self, batch: Batch, rows: int) -> tuple[torch.Tensor, ...]:
        kv_lens = pad(batch.kv_lens, rows, 1)
        counts = -(-kv_lens // PAGE_SIZE)
        is_used = np.arange(batch.page_table.shape[1]) < counts[: len(batch.kv_lens), None]
        pages = pad(batch.page_table[is_used], counts.sum(), SCRATCH_PAGE)
        last_page_lens = torch.from_numpy((kv_lens - 1) % PAGE_SIZE + 1).pin_memory()
        return _starts(counts), to_device(pages, self._device), last_page_lens

    def _plan(self, key: int | None, *layout: Any, **options: Any) -> Plan:
        if key not in self._wrappers:
            self._wrappers[key] = {window: self._new_wrapper(key) for window in self._ints}
            for window, wrapper in self._wrappers[key].items():
                wrapper.reset_workspace_buffer(self._floats, self._ints[window])
        wrappers = self._wrappers[key]
        # A wrapper has one pinned buffer, which the step before may not have copied yet.
        self._plan_copied.synchronize()
        for window, wrapper in wrappers.items():
            wrapper.plan(
                *layout,
                *self._shape,
                window_left=window - 1 if window else -1,
                sm_scale=self._score_scale,
                q_data_type=self._dtype,
                **options,
            )
        self._plan_copied.record()
        return Plan({}, lambda _, q, cache: wrappers[cache.window].run(q, tuple(cache.kv)))


def _starts(counts: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(np.append(0, counts).cumsum(dtype=np.int32)).pin_memory()
