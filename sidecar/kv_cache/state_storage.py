"""The tensors that hold the states of recurrent layers."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch

from sidecar.kv_cache.layout import Recurrent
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
        slabs = {}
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


def plan_states(rows: np.ndarray, num_rows: int) -> np.ndarray:
    """A batch's `state_rows`, each with the place of its first token, padded to `num_rows`."""
    firsts = rows[:, 3].cumsum() - rows[:, 3]
    return np.pad(np.column_stack([rows, firsts]), ((0, num_rows - len(rows)), (0, 0)))
