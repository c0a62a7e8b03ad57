"""The tensors that hold a pool's keys and values."""

import math
from collections.abc import Sequence
from itertools import groupby

import torch

from sidecar.config import PAGE_SIZE
from sidecar.kv_cache.layout import CacheLayout, stored_shape
from sidecar.memory.device import PIECE_BYTES
from sidecar.memory.region import Region

_COPY_BYTES = 128 * 2**20  # bounds the temporary that copies of pages and states go through


def page_bytes(layout: CacheLayout, dtype: torch.dtype) -> int:
    """What each page adds to a `KVStorage`."""
    page_maps = 4 * len(layout.layers) * (layout.max_pages(1) + 1) if layout.window else 0
    return 2 * PAGE_SIZE * layout.num_blocks(1) * layout.block_width * dtype.itemsize + page_maps


def copy_along(axis: int, tensors: Sequence[torch.Tensor], copies: torch.Tensor) -> None:
    """In each tensor, from the indices in the first row of `copies` to those in the second."""
    largest = max((each.nbytes // each.shape[axis] for each in tensors), default=1)
    for sources, targets in copies.split(max(_COPY_BYTES // largest, 1), dim=1):
        for each in tensors:
            each.index_copy_(axis, targets, each.index_select(axis, sources))


class KVStorage:
    """Gives each layer a tensor of its `stored_shape`.

    If windows are freed, all layers view the same blocks, and each finds a page through its map.
    """

    def __init__(
        self, layout: CacheLayout, num_pages: int, dtype: torch.dtype, region: Region
    ) -> None:
        shapes = [stored_shape(each, num_pages + 1, PAGE_SIZE) for each in layout.layers]
        self.slabs: list[torch.Tensor] = []
        self.page_maps: torch.Tensor | None = None  # [layer, page]
        if layout.window:
            shape = (1, 2, layout.num_blocks(num_pages) + 1, PAGE_SIZE * layout.block_width)
            self.slabs.append(region.growing(*shape, axis=2, dtype=dtype))
            self.layers = [self.slabs[0].view(2, -1, *each[2:]) for each in shapes]
            length = layout.max_pages(num_pages) // 4 * 4 + 4  # so rows are aligned alike
            self.page_maps = region.empty(len(shapes), length, dtype=torch.int32)
        else:
            for each, alike in groupby(shapes):
                count = len([*alike])
                most = max(PIECE_BYTES // (math.prod(each) * dtype.itemsize), 1)
                for first in range(0, count, most):
                    some = min(most, count - first)
                    self.slabs.append(region.growing(some, *each, axis=2, dtype=dtype))
            self.layers = [kv for slab in self.slabs for kv in slab]
        # torch cannot index 8-bit floats.
        self._cells = [
            each.view(torch.int16) if each.itemsize == 1 else each for each in self.slabs
        ]
        self.reset()

    def reset(self) -> None:
        """Fresh memory holds garbage, and padding rows must find the scratch page."""
        if self.page_maps is not None:
            self.page_maps.zero_()

    def map_pages(self, moves: torch.Tensor) -> None:
        """Take the rows of `SlidingWindowPool.take_moves`."""
        assert self.page_maps is not None
        self.page_maps[:, moves[:, 0]] = moves[:, 1:].T

    def copy_blocks(self, copies: torch.Tensor) -> None:
        """From the first row's to the second's. Where no page is cut, a block is a page."""
        copy_along(2, self._cells, copies)
