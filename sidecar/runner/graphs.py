"""CUDA graphs of a decode step's forward pass, for a ladder of batch sizes."""

import bisect
from collections.abc import Callable
from contextlib import suppress

import torch

from sidecar.memory.region import Region
from sidecar.runner.transfer import Arrays, Inputs, pack, unpack


def graph_sizes(max_rows: int) -> list[int]:
    ladder = [1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, 512, 32)]
    ladder += range(512, max_rows, 64)
    return [rows for rows in ladder if rows < max_rows] + [max_rows]


class DecodeGraphs:
    """All graphs read one input buffer, and share their activations."""

    def __init__(self, max_rows: int, input_size: int, region: Region) -> None:
        self.sizes = graph_sizes(max_rows)
        self._region = region
        self._inputs = region.empty(input_size, dtype=torch.int32)
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}

    @property
    def are_captured(self) -> bool:
        return len(self._graphs) == len(self.sizes)

    def size_for(self, rows: int) -> int | None:
        return self.sizes[bisect.bisect_left(self.sizes, rows)] if rows <= self.sizes[-1] else None

    def capture(
        self, rows: int, arrays: Arrays, step: Callable[[Inputs], None], max_bytes: int
    ) -> None:
        self._load(arrays)
        inputs = unpack(self._inputs, arrays)
        step(inputs)  # compiles kernels and lets cuBLAS set up, which a capture must not do
        graph = torch.cuda.CUDAGraph()
        pool = next(iter(self._graphs.values())).pool() if self._graphs else None
        # "thread_local" lets the trainer's threads, such as a DataLoader's, go on using CUDA.
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            with self._region.adopting(max_bytes):
                step(inputs)
        except BaseException:
            with suppress(RuntimeError):
                graph.capture_end()
            raise
        graph.capture_end()
        self._graphs[rows] = graph

    def replay(self, rows: int, arrays: Arrays) -> Inputs:
        self._load(arrays)
        self._graphs[rows].replay()
        return unpack(self._inputs, arrays)

    def drop(self) -> None:
        self._graphs.clear()

    def _load(self, arrays: Arrays) -> None:
        packed = pack(arrays, self._inputs.device)
        self._inputs[: len(packed)].copy_(packed, non_blocking=True)
