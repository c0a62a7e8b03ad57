"""The tables that a draft head borrows from a split model, whole, since only rank 0 has a head."""

import torch

from sidecar.memory.region import Region
from sidecar.models.decoder import Decoder
from sidecar.weights.sharded_store import ShardedStore


class WholeTables:
    """Rank 0's copies of the embedding or the output layer, and a `model` that reads only them."""

    def __init__(
        self, split: Decoder, store: ShardedStore, names: list[str], region: Region
    ) -> None:
        self._store, tables = store, {}
        self._copies: dict[str, torch.Tensor] = {}
        for name in names:
            (part,) = store.names.parts_of[name]  # the same for two that are tied
            tables[name] = own = store.tensors[part]
            if own.shape != store.shapes[part]:  # else the group has one rank
                if part not in self._copies:
                    self._copies[part] = region.empty(*store.shapes[part], dtype=own.dtype)
                tables[name] = self._copies[part]
        self.model = split.unsplit_over(tables)

    def gather(self) -> None:
        """After the weights have changed, or their memory has come back."""
        for name, whole in self._copies.items():
            self._store.gather_table(name, whole)
