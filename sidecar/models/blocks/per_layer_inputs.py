"""Gemma 4's second embedding, which gives each layer an input of its own."""

from dataclasses import dataclass
from typing import ClassVar

import torch

from sidecar.models.blocks.block import Block
from sidecar.models.blocks.context import Context
from sidecar.models.layout import BY_TOKENS, Parameter, dense, plain

TABLE = "embed_tokens_per_layer"
_PROJECTION, _NORM = "per_layer_model_projection", "per_layer_projection_norm"


@dataclass(frozen=True)
class PerLayerInputs(Block):
    """As a block, it gates a layer's own input by the stream. `prepare` makes those inputs."""

    is_split: ClassVar[bool] = False  # its matrices are too small for that
    modules: ClassVar[tuple[str, ...]] = (TABLE, _PROJECTION, _NORM)

    hidden: int
    width: int
    num_layers: int
    vocab_size: int
    activation: str

    @property
    def activation_width(self) -> int:
        return 6 * self.num_layers * self.width

    def shared_parameters(self, root: str) -> list[Parameter]:
        outputs = self.num_layers * self.width
        return [
            plain(f"{root}.{TABLE}.weight", self.vocab_size, outputs, cut=BY_TOKENS),
            plain(f"{root}.{_PROJECTION}.weight", outputs, self.hidden),
            plain(f"{root}.{_NORM}.weight", self.width),
        ]

    def parameters(self, layer: str) -> list[Parameter]:
        return [
            *dense(f"{layer}.per_layer_input_gate", self.hidden, self.width, False, None),
            *dense(f"{layer}.per_layer_projection", self.width, self.hidden, False, None),
        ]

    def prepare(self, x: torch.Tensor, rows: torch.Tensor, context: Context) -> torch.Tensor:
        """`[layer, token, width]`, from the tokens' embeddings and their `rows` of the table."""
        projected = context.ops.linear(x, context.weight(f"{_PROJECTION}.weight"))
        projected = (projected * self.hidden**-0.5).view(1, -1, self.width)
        normed = context.normed(projected, context.weight(f"{_NORM}.weight")).view(rows.shape)
        return ((normed + rows) * 2**-0.5).unflatten(1, (-1, self.width)).transpose(0, 1)

    def forward(self, x: torch.Tensor, context: Context) -> torch.Tensor:
        assert context.own_input is not None
        both = torch.cat([context.project_whole(x, "per_layer_input_gate"), context.own_input], 1)
        inner = context.ops.activate(both[None], self.activation, x.dtype)
        return context.project(inner, "per_layer_projection")
