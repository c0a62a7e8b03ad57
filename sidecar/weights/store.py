"""The engine's copy of the weights, and what is known about each tensor."""

import math

import torch

from sidecar.errors import name_some
from sidecar.memory.region import Region
from sidecar.models.layout import Layout

_ALIGNMENT = 128  # elements; matrix products are fastest from aligned addresses


class WeightStore:
    """Views of one slab, by fused name, by checkpoint name and by tied name.

    A part is a tensor as a checkpoint has it. Validity is tracked by part. The updates between
    two forward passes are a round, which raises the version once.
    """

    def __init__(self, layout: Layout, dtype: torch.dtype, region: Region) -> None:
        self.dtype = dtype
        self.device = region.device
        self.aliases = layout.aliases
        self.partners = layout.aliases | {name: alias for alias, name in layout.aliases.items()}
        self.tensors: dict[str, torch.Tensor] = {}
        self.parts_of: dict[str, tuple[str, ...]] = {}
        sizes = [math.prod(parameter.shape) for parameter in layout.parameters]
        padded = [size + -size % _ALIGNMENT for size in sizes]
        self.slab = region.empty(sum(padded), dtype=dtype)
        for parameter, size, span in zip(
            layout.parameters, sizes, self.slab.split(padded), strict=True
        ):
            whole = span[:size].view(parameter.shape)
            pieces = whole.split([shape[0] for shape in parameter.parts.values()])
            self.tensors |= {
                parameter.name: whole,
                **dict(zip(parameter.parts, pieces, strict=True)),
            }
            self.parts_of |= {part: (part,) for part in parameter.parts}
            self.parts_of[parameter.name] = tuple(parameter.parts)
        for alias, name in layout.aliases.items():
            self.tensors[alias], self.parts_of[alias] = self.tensors[name], (name,)

        self.parts = [part for parameter in layout.parameters for part in parameter.parts]
        self.invalid = set(self.parts)
        self.version = "default"
        self.round: set[str] = set()  # the parts written in it
        self.unpaired: set[str] = set()  # tied names whose other name may still come in it
        self._num_rounds = 0
        self._round_may_have_gaps = False

    def write(self, name: str, tensor: torch.Tensor) -> None:
        if not self.round:
            self._num_rounds += 1
            self.version = str(self._num_rounds)
            self._round_may_have_gaps = False
        parts = self.parts_of[name]
        self.invalid.update(parts)
        self.tensors[name].copy_(tensor.detach())
        self.invalid.difference_update(parts)
        self.round.update(parts)
        if name in self.partners:
            self.unpaired.add(name)
            if self.partners[name] in self.unpaired:
                self.unpaired -= {name, self.partners[name]}

    def wait_for_writes(self) -> None:
        """Writes run on the caller's stream, and the engine reads on its own."""
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()

    def allow_gaps(self) -> None:
        self._round_may_have_gaps = True

    def left_out(self) -> list[str]:
        """The parts that the open round should have written, and has not."""
        if not self.round or self._round_may_have_gaps:
            return []
        return [part for part in self.parts if part not in self.round]

    def close_round(self) -> str | None:
        """End the round, and return a warning if it left tensors out."""
        missing = self.left_out()
        self.round, self.unpaired = set(), set()
        if not missing:
            return None
        return (
            f"weight version {self.version} left out {len(missing)} of {len(self.parts)} tensors, "
            f"which keep their old values: {name_some(missing)}. Pass partial=True if you meant to."
        )

    def invalidate(self, keep: frozenset[str] = frozenset()) -> None:
        self.invalid.update(part for part in self.parts if part not in keep)

    def name_invalid(self) -> str:
        names = name_some(part for part in self.parts if part in self.invalid)
        return f"{len(self.invalid)} of {len(self.parts)} tensors hold no valid data: {names}"

    def fill_randomly(self) -> None:
        generator = torch.Generator(self.device).manual_seed(0)
        self.slab.normal_(0, 0.02, generator=generator)
        for part in self.parts:
            if part.endswith("norm.weight"):
                self.tensors[part].fill_(1)
        self.invalid.clear()

    def mark_as_initial(self) -> None:
        """Loading the checkpoint is not an update."""
        self.close_round()
        self._num_rounds, self.version = 0, "default"
