"""What every block has, and the blocks that only combine others."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch

from sidecar.errors import ConfigError
from sidecar.kv_cache.layout import CacheSpec
from sidecar.models.blocks.context import Context
from sidecar.models.layout import Parameter


class Block(ABC):
    """A function of the normed residual stream, such as attention or an MLP."""

    is_split: ClassVar[bool] = True  # whether the ranks' outputs are still to be summed

    @abstractmethod
    def parameters(self, layer: str) -> list[Parameter]:
        """With the whole model's shapes. `layer` is the path of the layer's module."""

    @abstractmethod
    def forward(self, x: torch.Tensor, context: Context) -> torch.Tensor:
        """The output, in parts."""

    @property
    @abstractmethod
    def activation_width(self) -> int:
        """An upper bound on the values that a token has alive at once."""

    @property
    def cache_specs(self) -> tuple[CacheSpec, ...]:
        return ()

    def split(self, ranks: int) -> Self:
        """With one rank's head counts. It refuses a number of ranks that they do not allow."""
        return self

    def leaves(self) -> Iterator["Block"]:
        yield self


@dataclass(frozen=True)
class Sum(Block):
    """Blocks side by side, which read the same input."""

    blocks: tuple[Block, ...]

    def parameters(self, layer: str) -> list[Parameter]:
        return [each for block in self.blocks for each in block.parameters(layer)]

    def forward(self, x: torch.Tensor, context: Context) -> torch.Tensor:
        return torch.cat([block.forward(x, context) for block in self.blocks])

    @property
    def activation_width(self) -> int:
        return sum(block.activation_width for block in self.blocks)

    def split(self, ranks: int) -> Self:
        return replace(self, blocks=tuple(block.split(ranks) for block in self.blocks))

    def leaves(self) -> Iterator[Block]:
        return (each for block in self.blocks for each in block.leaves())


@dataclass(frozen=True)
class Scaled(Block):
    """A block whose output, and perhaps input, is multiplied by a number."""

    block: Block
    after: float
    before: float = 1.0

    def parameters(self, layer: str) -> list[Parameter]:
        return self.block.parameters(layer)

    def forward(self, x: torch.Tensor, context: Context) -> torch.Tensor:
        parts = self.block.forward(x if self.before == 1 else x * self.before, context)
        return parts if self.after == 1 else parts * self.after

    @property
    def activation_width(self) -> int:
        return self.block.activation_width

    def split(self, ranks: int) -> Self:
        return replace(self, block=self.block.split(ranks))

    def leaves(self) -> Iterator[Block]:
        return self.block.leaves()


def split_heads(ranks: int, heads: int, groups: int, nouns: tuple[str, str]) -> tuple[int, int]:
    """One rank's heads, and the groups that they share. If those are too few, ranks repeat them.

    `nouns` name the two in a refusal, each with `{}` for its number.
    """
    if heads % ranks or (groups % ranks and ranks % groups):
        raise ConfigError(
            f"tp_size={ranks} must divide {nouns[0].format(heads)}, and divide "
            f"{nouns[1].format(groups)} or be a multiple of them"
        )
    return heads // ranks, max(groups // ranks, 1)
