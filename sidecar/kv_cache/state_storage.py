"""The tensors that hold the states of recurrent layers."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch

from sidecar.kv_cache.layout import Recurrent
from sidecar.kv_cache.state_pool import SCRATCH_STATE
from sidecar.kv_cache.storage import copy_along
from sidecar.memory.region import Region


def state_bytes(layers: Sequence[Recurrent], dtype: torch.dtype) -> int:
    """What each slot adds to a `StateStorage`."""
    return sum(4 * int(np.prod(x.shape)) + x.rows * x.width * dtype.itemsize for x in layers)


class StateStorage:
    """For each layer and slot: a state in fp32, and a ring with the layer's last input rows."""

    def __init__(
        self, layers: Sequence[Recurrent], num_states: int, dtype: torch.dtype, region: Region
    ) -> None:
        slabs, (self.ring_rows,) = {}, {each.rows for each in layers}
        for kind, count in Counter(layers).items():
            states = region.empty(count, num_states + 1, *kind.shape, dtype=torch.float32)
            rings = region.empty(count, num_states + 1, kind.rows, kind.width, dtype=dtype)
            slabs[kind] = states, rings
        views = {kind: zip(*pair, strict=True) for kind, pair in slabs.items()}
        self.layers = [next(views[each]) for each in layers]
        self._slabs = [cells for pair in slabs.values() for cells in pair]

    def copy(self, copies: torch.Tensor) -> None:
        """From the first row's slots to the second's, in order."""
        copy_along(1, self._slabs, copies)


def plan_states(
    rows: np.ndarray, ring_rows: int, num_rows: int, size: int
) -> dict[str, np.ndarray]:
    """From a batch's `state_rows`, the arrays of a forward pass of `num_rows` and `size` tokens.

    Each row gets the place of its first token, and each token a cell in the rings.
    """
    slots, _, starts, counts = rows.T
    firsts, row = counts.cumsum() - counts, np.arange(len(rows)).repeat(counts)
    rank = np.arange(len(row)) - firsts[row]
    is_kept = counts[row] - rank <= ring_rows
    own = slots[row] * ring_rows + (starts[row] + rank) % ring_rows
    cells = np.full(size, SCRATCH_STATE * ring_rows)
    cells[: len(row)][is_kept] = own[is_kept]
    padded = np.pad(np.column_stack([rows, firsts]), ((0, num_rows - len(rows)), (0, 0)))
    return {"state_rows": padded, "ring_cells": cells}
