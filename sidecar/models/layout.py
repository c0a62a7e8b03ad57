"""A model's parameters as data: Hugging Face's names and shapes, and how they are fused."""

import math
from typing import NamedTuple


class Parameter(NamedTuple):
    """One tensor of ours: the checkpoint's `parts`, stacked along the first axis."""

    name: str
    parts: dict[str, tuple[int, ...]]

    @property
    def shape(self) -> tuple[int, ...]:
        shapes = list(self.parts.values())
        return sum(shape[0] for shape in shapes), *shapes[0][1:]


class Layout(NamedTuple):
    parameters: list[Parameter]
    aliases: dict[str, str]  # a second name for a tied tensor
    backbone: str  # the submodule under the head
    unused: tuple[str, ...]  # how the names of other tasks' heads start

    @property
    def numel(self) -> int:
        return sum(math.prod(parameter.shape) for parameter in self.parameters)

    @property
    def most_update_bytes(self) -> int:
        """More than any update takes: each tensor twice, in float64, and room to spare."""
        return 2 * 8 * self.numel + 2**30
