"""Attention through the kernels' reference. It runs anywhere, but never in a CUDA graph."""

from collections.abc import Sequence

import numpy as np
import torch

from sidecar.kernels.cache import LayerCache
from sidecar.kernels.reference import attention
from sidecar.runner.attention.backend import Plan
from sidecar.runner.transfer import Inputs
from sidecar.scheduler.batch import Batch

_MAX_GATHERED_KEYS = 16_384  # for one run of rows, padding included; it bounds the memory used


class TorchAttention:
    """Gathers the keys of adjacent rows with equally many queries, and attends to them at once."""

    def plan(self, batch: Batch, graph_tokens: int | None) -> Plan:
        runs = _runs(batch.query_lens, batch.kv_lens)
        token_counts = [(rows.stop - rows.start) * query_len for rows, query_len in runs]
        gathers: dict[tuple[int | None, int], list[attention.Gather]] = {}

        def attend(inputs: Inputs, q: torch.Tensor, cache: LayerCache) -> torch.Tensor:
            kv, window = cache.kv, cache.window
            if (kind := (window, kv.shape[2])) not in gathers:
                table, kv_lens = inputs["page_table"], inputs["kv_lens"]
                # With drafts, the host knows only upper bounds of the decode rows' lengths.
                true_lens = inputs["positions"][: batch.num_decode_rows] + 1
                kv_lens = torch.cat([true_lens, kv_lens[len(true_lens) :]])
                lasts: Sequence[torch.Tensor | None] = [None] * len(runs)
                if "last_keys" in arrays:
                    lasts = inputs["last_keys"][int(bool(window))].split(token_counts)
                gathers[kind] = [
                    attention.locate_keys(kv, table[rows], kv_lens[rows], query_len, window, last)
                    for (rows, query_len), last in zip(runs, lasts, strict=True)
                ]
            pairs = zip(q.split(token_counts), gathers[kind], strict=True)
            return torch.cat([attention.attend(part, cache, gather) for part, gather in pairs])

        arrays = {"last_keys": batch.extras["last_keys"]} if "last_keys" in batch.extras else {}
        return Plan(arrays | {"kv_lens": batch.kv_lens, "page_table": batch.page_table}, attend)


def _runs(query_lens: np.ndarray, kv_lens: np.ndarray) -> list[tuple[slice, int]]:
    """Adjacent rows that can attend in one call, and how many queries each of them has."""
    runs, start = [], 0
    for end in range(1, len(kv_lens) + 1):
        if (
            end == len(kv_lens)
            or query_lens[end] != query_lens[start]
            or (end + 1 - start) * kv_lens[start : end + 1].max() > _MAX_GATHERED_KEYS
        ):
            runs.append((slice(start, end), int(query_lens[start])))
            start = end
    return runs
