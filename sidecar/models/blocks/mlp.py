"""The dense feed-forward block."""

from dataclasses import dataclass

import torch

from sidecar.errors import ConfigError
from sidecar.models.blocks.block import Block
from sidecar.models.blocks.context import Context
from sidecar.models.layout import BY_INPUTS, BY_OUTPUTS, Parameter, dense, linear

UNGATED = "relu2"  # the one activation that has no gate
_GATED = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu", "gelu_new": "gelu"}


def activation_of(name: str, is_gated: bool = True) -> str:
    """The kernels' name for one of transformers'."""
    if name not in (known := _GATED if is_gated else {UNGATED: UNGATED}):
        raise ConfigError(
            f'activation {name!r} is not supported; model_impl="transformers" runs '
            "transformers' own layers instead"
        )
    return known[name]


@dataclass(frozen=True)
class MLP(Block):
    """`down(activation(gate(x)) * up(x))`. The defaults are Llama's."""

    hidden: int
    width: int
    activation: str = "silu"
    has_bias: bool = False
    name: str = "mlp"
    fused: str = "gate_up_proj"
    parts: tuple[str, ...] = ("gate_proj", "up_proj")
    down: str = "down_proj"
    gate_scale: float = 1.0

    @property
    def activation_width(self) -> int:
        return 3 * self.width

    def parameters(self, layer: str) -> list[Parameter]:
        block, widths = f"{layer}.{self.name}", dict.fromkeys(self.parts, self.width)
        return [
            *linear(block, self.fused, self.hidden, self.has_bias, BY_OUTPUTS, **widths),
            *dense(f"{block}.{self.down}", self.width, self.hidden, self.has_bias, BY_INPUTS),
        ]

    def forward(self, x: torch.Tensor, context: Context) -> torch.Tensor:
        name, ops = f"{self.name}.{self.fused}", context.ops
        if self.gate_scale != 1:
            gate, up = context.project(x, name).chunk(2, dim=2)
            both = torch.cat([gate * self.gate_scale, up], dim=2)
            inner = ops.activate(both, self.activation, x.dtype)
        elif context.has_adapters(name):
            inner = ops.activate(context.project(x, name), self.activation, x.dtype)
        else:
            inner = ops.gate(x, context.matrix(name), self.activation)
        return context.project(inner, f"{self.name}.{self.down}")
