"""CUDA graphs of the forward pass, for decode steps and short prefills of several sizes."""

import bisect
from collections.abc import Callable
from contextlib import suppress

import torch

from sidecar.memory.region import Region
from sidecar.memory.workspace import capture_stream
from sidecar.runner.transfer import Arrays, Inputs, pack, packed_size, unpack
from sidecar.scheduler.batch import Batch

PREFILL, DECODE = "prefill", "decode"
MAX_PREFILL_ROWS, MAX_MIXED_ROWS = 32, 256  # in a graph of a prefill; the latter decode
# A longer prefill keeps the GPU busy for as long as Python takes to launch its kernels.
_PREFILL_TOKENS = (16, 32, *range(64, 512, 64), *range(512, 1024, 128), 1024, 1280, 1536, 2048)


def decode_sizes(max_rows: int) -> list[int]:
    rows = [1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, 512, 32)]
    rows += range(512, max_rows, 64)
    return [each for each in rows if each < max_rows] + [max_rows]


def capture_sizes(max_rows: int, max_prefill_tokens: int) -> dict[str, list[int]]:
    return {
        PREFILL: [each for each in _PREFILL_TOKENS if each <= max_prefill_tokens],
        DECODE: decode_sizes(max_rows),
    }


def decode_rows_beside_prefill(batch: Batch, graph_tokens: int | None, most: int) -> int:
    """With their padding."""
    return min(graph_tokens, most) if graph_tokens else batch.num_decode_rows


class Graphs:
    """Captures and replays a graph for each kind of step and number of tokens.

    All read one input buffer, and share their activations.
    """

    def __init__(self, sizes: dict[str, list[int]], input_size: int, region: Region) -> None:
        self.sizes = sizes
        self._region = region
        self._inputs = region.empty(input_size, dtype=torch.int32)
        # The host fills one while the step before may still read the other.
        self._staging = [
            (torch.empty(input_size, dtype=torch.int32, pin_memory=True), torch.cuda.Event())
            for _ in range(2)
        ]
        self._graphs: dict[tuple[str, int], torch.cuda.CUDAGraph] = {}

    @property
    def are_captured(self) -> bool:
        return len(self._graphs) == sum(map(len, self.sizes.values()))

    def size_for(self, kind: str, num_tokens: int) -> int | None:
        place = bisect.bisect_left(self.sizes[kind], num_tokens)
        return self.sizes[kind][place] if place < len(self.sizes[kind]) else None

    def capture(
        self, kind: str, size: int, arrays: Arrays, step: Callable[[Inputs], None], max_bytes: int
    ) -> None:
        inputs = self.load(arrays)
        step(inputs)  # compiles kernels and lets cuBLAS set up, which a capture must not do
        graph = torch.cuda.CUDAGraph()
        pool = next(iter(self._graphs.values())).pool() if self._graphs else None
        with capture_stream():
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
        self._graphs[kind, size] = graph

    def launch(self, kind: str, size: int) -> None:
        self._graphs[kind, size].replay()

    def drop(self) -> None:
        self._graphs.clear()

    def load(self, arrays: Arrays) -> Inputs:
        """Make these the inputs of the next launches."""
        from sidecar.kernels.fetch import fetch

        self._staging.reverse()
        pinned, is_read = self._staging[0]
        is_read.synchronize()
        pack(arrays, pinned)
        fetch(pinned, self._inputs, packed_size(arrays))
        is_read.record()
        return unpack(self._inputs, arrays)
