"""What a block computes with: a layer's weights and caches, the kernels, and the batch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from sidecar.distributed.group import Ranks
from sidecar.kernels.cache import LayerCache, StateCache
from sidecar.kernels.matrix import Matrix
from sidecar.kernels.ops import Ops
from sidecar.models import collectives
from sidecar.models.forward_batch import ForwardBatch


@dataclass
class ResidualStream:
    """What a layer hands to the next. A block's output joins `total` in the next norm's kernel."""

    total: torch.Tensor  # fp32, which costs little and keeps our rounding out of the result
    output: torch.Tensor | None  # of the last block, in parts
    output_norm: torch.Tensor | None = None  # the weight of a norm that `output` takes first

    @classmethod
    def of(cls, embedded: torch.Tensor) -> "ResidualStream":
        return cls(torch.zeros_like(embedded, dtype=torch.float32), embedded[None])


@dataclass
class Context:
    """One layer's part of a forward pass. Names are relative to `path`.

    A product comes in parts, `[part, token, output]`, which the kernel that reads it adds up.
    """

    path: str
    weights: Mapping[str, torch.Tensor]
    matrices: Mapping[str, Matrix]
    ops: Ops
    ranks: Ranks
    norming: tuple[float, float]  # epsilon, and what is added to a norm's weight
    batch: ForwardBatch
    stream: ResidualStream
    rope: torch.Tensor  # in the model's dtype
    caches: Sequence[LayerCache | StateCache] = ()
    index: int = 0
    own_input: torch.Tensor | None = None  # see `PerLayerInputs`

    @property
    def kv(self) -> LayerCache:
        return next(each for each in self.caches if isinstance(each, LayerCache))

    @property
    def states(self) -> list[StateCache]:
        return [each for each in self.caches if isinstance(each, StateCache)]

    def weight(self, name: str) -> torch.Tensor:
        return self.weights[f"{self.path}.{name}"]

    def find(self, name: str) -> torch.Tensor | None:
        return self.weights.get(f"{self.path}.{name}")

    def matrix(self, name: str) -> Matrix:
        return self.matrices[f"{self.path}.{name}"]

    def has_adapters(self, name: str) -> bool:
        return f"{self.path}.{name}" in self.batch.adapters

    def project(self, x: torch.Tensor, name: str) -> torch.Tensor:
        parts, batch = self.ops.project(x, self.matrix(name)), self.batch
        if factors := batch.adapters.get(f"{self.path}.{name}"):
            self.ops.add_adapters(parts, x, factors, batch.adapter_tiles)
        return parts

    def project_whole(self, x: torch.Tensor, name: str) -> torch.Tensor:
        parts = self.project(x, name)
        return (parts[0] if len(parts) == 1 else parts.sum(0)).to(x.dtype)

    def normed(
        self, parts: torch.Tensor, weight: torch.Tensor, eps: float | None = None
    ) -> torch.Tensor:
        """An RMS norm beside the residual stream."""
        nothing = parts.new_zeros(parts.shape[1:], dtype=torch.float32)
        norming = self.norming if eps is None else (eps, 0.0)
        return self.ops.add_rms_norm(parts.contiguous(), nothing, weight, *norming, None)[0]

    def summed(self, parts: torch.Tensor) -> torch.Tensor:
        """Over the tensor-parallel ranks."""
        return collectives.sum_over_ranks(parts, self.rope.dtype, self.ranks)

    def own_columns(self, x: torch.Tensor) -> torch.Tensor:
        """This rank's share of rows that all ranks have whole."""
        return x.chunk(self.ranks.size, dim=1)[self.ranks.rank].contiguous()
