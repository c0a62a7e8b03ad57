"""One rank's shards of the weights, behind the names and shapes of the whole model."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch

from sidecar.distributed import orders
from sidecar.distributed.group import Ranks
from sidecar.kernels.matrix import Matrix, Quantized, Scheme
from sidecar.memory.region import Region
from sidecar.models.layout import INPUTS
from sidecar.models.sharding import Sharding, vocabulary_span
from sidecar.weights.store import WeightStore

_GATHERED_AT_ONCE = 2**12  # rows; every rank needs room for them


class ShardedStore(WeightStore):
    """A store for a split model. Rank 0 broadcasts each whole tensor, and all keep their shard."""

    def __init__(
        self,
        sharding: Sharding,
        dtype: torch.dtype,
        region: Region,
        schemes: Mapping[str, Scheme],
        ranks: Ranks,
    ) -> None:
        super().__init__(sharding.own, dtype, region, schemes)
        self._sharding, self._ranks, self._is_alone = sharding, ranks, False
        self.shapes, self.takes_batches = sharding.whole.shapes, False

    @contextmanager
    def alone(self) -> Iterator[None]:
        """In the scope nothing is broadcast, since each rank has the whole tensors already."""
        self._is_alone = True
        try:
            yield
        finally:
            self._is_alone = False

    def blank(self, name: str) -> torch.Tensor:
        """The tensor that a follower passes, for rank 0's broadcast to fill."""
        return torch.empty(self.shapes[name], dtype=self._dtype_of(name), device=self.device)

    def blank_quantized(self, name: str) -> Quantized:
        scheme, shape = self.schemes[name], self._upright(name, self.shapes[name])
        values = torch.empty(shape, dtype=scheme.storage, device=self.device)
        return Quantized(scheme, values, self._scales[name].new_empty(scheme.shapes(shape)[1]))

    def write(self, name: str, tensor: torch.Tensor | Quantized) -> None:
        if isinstance(tensor, Quantized):
            with self._ranks.in_step():
                return super().write(name, self._own_quantized_shard(name, tensor))
        if not self._is_alone:
            tensor = tensor.to(self.device, self._dtype_of(name)).contiguous()
        with self._ranks.in_step():
            super().write(name, self._own_shard(orders.WriteWeight(name), tensor))

    def holds(self, name: str, tensor: torch.Tensor) -> bool:
        if tensor.shape != self.shapes[name]:
            return False
        tensor = tensor.to(self.device, self._dtype_of(name)).contiguous()
        with self._ranks.in_step():
            is_held = super().holds(name, self._own_shard(orders.CompareWeight(name), tensor))
        return is_held if self._is_alone else all(self._ranks.together(lambda: is_held))

    def first_rows(self, name: str, count: int) -> torch.Tensor:
        count = min(count, self.shapes[name][0])
        own = super().first_rows(name, count).float()
        if name not in self._sharding.specs or not count:
            return own
        rows = own.new_full((count, *self.shapes[name][1:]), -torch.inf)
        axis, spans = self._sharding.specs[name]
        places = torch.cat([torch.arange(start, start + length) for start, length in spans])
        places = places[places < rows.shape[axis]].to(self.device)
        rows.index_copy_(axis, places, own.narrow(axis, 0, len(places)))
        with self._ranks.in_step():
            self._ranks.tell(orders.ReadWeight(name, count))
            return self._ranks.stack(rows).amax(0).cpu()

    def gather_table(self, name: str, whole: torch.Tensor | None) -> None:
        """Join a tensor that is split by tokens into rank 0's `whole`."""
        own, ranks = self.tensors[name], self._ranks
        step = max(_GATHERED_AT_ONCE // ranks.size, 1)
        with ranks.in_step():
            ranks.tell(orders.GatherTable(name))
            for first in range(0, len(own), step):
                pieces = ranks.stack(own[first : first + step])
                if whole is not None:
                    for rank, piece in enumerate(pieces):
                        start, _ = vocabulary_span(len(whole), rank, ranks.size)
                        whole.narrow(0, start + first, len(piece)).copy_(piece)

    def matrices(self) -> dict[str, Matrix]:
        """Where the ranks' products are summed, only the first adds the bias."""
        matrices, cuts = super().matrices(), self._sharding.specs
        for module, matrix in matrices.items():
            cut = cuts.get(f"{module}.weight")
            if cut and cut.axis == INPUTS and cut.spans[0][0]:
                matrices[module] = matrix._replace(bias=None)
        return matrices

    def wait_for_writes(self) -> None:
        with self._ranks.in_step():
            super().wait_for_writes()

    def wait_for_followers(self) -> None:
        """Wait until the followers have carried out the writes that were ordered so far."""
        self._ranks.tell(orders.FinishWrites())
        self._ranks.together(self.wait_for_writes)

    def _dtype_of(self, name: str) -> torch.dtype:
        return torch.float32 if self.tensors[name].dtype == torch.float32 else self.dtype

    def _own_shard(
        self, order: orders.WriteWeight | orders.CompareWeight, tensor: torch.Tensor
    ) -> torch.Tensor:
        if not self._is_alone:
            self._ranks.tell(order)
            self._ranks.broadcast(tensor)
        return self._sharding.shard(order.name, tensor)

    def _own_quantized_shard(self, name: str, whole: Quantized) -> Quantized:
        scheme, values, scales, _ = whole.regrouped(self.schemes[name])
        values, scales = values.contiguous(), scales.to(self._scales[name]).contiguous()
        if not self._is_alone:
            self._ranks.tell(orders.WriteWeight(name, is_quantized=True))
            for each in (values, scales):
                self._ranks.broadcast(each.view(torch.uint8))
        if name not in self._sharding.specs:
            return Quantized(scheme, values, scales)
        axis, spans = self._sharding.specs[name]
        axis = 3 - axis if self._parameters[name].is_transposed else axis

        def cut(tensor: torch.Tensor) -> torch.Tensor:
            size, length = tensor.shape[axis], values.shape[axis]
            own = (tensor.narrow(axis, a * size // length, n * size // length) for a, n in spans)
            return torch.cat([*own], axis)

        has_one_scale = axis == values.ndim - 1 and not scheme.group
        own_values = cut(values.view(torch.uint8)).view(scheme.storage)
        return Quantized(scheme, own_values, scales if has_one_scale else cut(scales))
