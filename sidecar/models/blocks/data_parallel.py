"""Data-parallel attention: each group of ranks attends for its own tokens alone."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from sidecar.models.blocks.block import Block
from sidecar.models.blocks.context import Context
from sidecar.models.layout import Parameter


@dataclass(frozen=True)
class ForOwnTokens(Block):
    """The other groups' tokens get zeros, so the sum over all ranks also joins the groups."""

    block: Block
    groups: int

    def parameters(self, layer: str) -> list[Parameter]:
        return self.block.parameters(layer)

    def forward(self, x: torch.Tensor, context: Context) -> torch.Tensor:
        batch = context.batch
        if not (own := batch.own):  # a trial pass, in which all groups compute the same
            return self.block.forward(x, context) / self.groups
        tokens = own.tokens.clamp(max=len(x) - 1)
        batch = batch._replace(
            positions=batch.positions[tokens], slots=own.slots, adapter_tiles=own.adapter_tiles
        )
        parts = self.block.forward(x[tokens], replace(context, batch=batch))
        out = parts.new_zeros(len(x) + 1, parts.shape[2])
        out[own.tokens] = parts.sum(0)
        return out[None, :-1]

    @property
    def activation_width(self) -> int:
        return self.block.activation_width

    def leaves(self) -> Iterator[Block]:
        return self.block.leaves()
