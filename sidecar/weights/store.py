"""The engine's copy of the weights, and what is known about each tensor."""

import math

import torch

from sidecar.errors import name_some
from sidecar.memory.region import Region
from sidecar.models.layout import Layout
from sidecar.weights.names import Names
from sidecar.weights.rounds import Rounds

_ALIGNMENT = 128  # elements; matrix products are fastest from aligned addresses


class WeightStore:
    """Views of one slab, by fused name, by checkpoint name and by tied name.

    A part is a tensor as a checkpoint has it. Validity is tracked by part.
    """

    def __init__(self, layout: Layout, dtype: torch.dtype, region: Region) -> None:
        self.dtype = dtype
        self.device = region.device
        self.names = Names(layout)
        self.tensors: dict[str, torch.Tensor] = {}
        sizes = [math.prod(parameter.shape) for parameter in layout.parameters]
        padded = [size + -size % _ALIGNMENT for size in sizes]
        self.slab = region.empty(sum(padded), dtype=dtype)
        for parameter, size, span in zip(
            layout.parameters, sizes, self.slab.split(padded), strict=True
        ):
            whole = span[:size].view(parameter.shape)
            pieces = whole.split([shape[0] for shape in parameter.parts.values()])
            self.tensors[parameter.name] = whole
            self.tensors |= zip(parameter.parts, pieces, strict=True)
        self.tensors |= {alias: self.tensors[name] for alias, name in layout.aliases.items()}
        self.invalid = set(self.names.parts)
        self.mark_as_initial()

    @property
    def version(self) -> str:
        return self.rounds.version

    def write(self, name: str, tensor: torch.Tensor) -> None:
        parts = self.names.parts_of[name]
        self.rounds.record(name, parts)
        self.invalid.update(parts)
        self.tensors[name].copy_(tensor)
        self.invalid.difference_update(parts)

    def holds(self, name: str, tensor: torch.Tensor) -> bool:
        """Whether writing `tensor` would change nothing."""
        is_valid = self.invalid.isdisjoint(self.names.parts_of[name])
        return is_valid and torch.equal(self.tensors[name], tensor.to(self.device, self.dtype))

    def wait_for_writes(self) -> None:
        """Writes run on the caller's stream, and the engine reads on its own."""
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()

    def invalidate(self, keep: frozenset[str] = frozenset()) -> None:
        self.invalid.update(part for part in self.names.parts if part not in keep)

    def name_invalid(self) -> str:
        parts = self.names.parts
        names = name_some(part for part in parts if part in self.invalid)
        return f"{len(self.invalid)} of {len(parts)} tensors hold no valid data: {names}"

    def fill_randomly(self) -> None:
        generator = torch.Generator(self.device).manual_seed(0)
        self.slab.normal_(0, 0.02, generator=generator)
        for part in self.names.parts:
            if part.lower().endswith("norm.weight"):
                self.tensors[part].fill_(1)
        self.invalid.clear()

    def mark_as_initial(self) -> None:
        """Loading the checkpoint is not an update."""
        self.rounds = Rounds(self.names.parts, self.names.aliases)
