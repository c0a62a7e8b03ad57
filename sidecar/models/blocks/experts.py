"""A mixture of experts, of which a router chooses some for each token."""

from dataclasses import dataclass
from functools import reduce

import torch

from sidecar.errors import ConfigError
from sidecar.kernels.matrix import Matrix
from sidecar.kernels.routing import Mixture, Routing
from sidecar.models.blocks.block import Block
from sidecar.models.blocks.context import Context
from sidecar.models.blocks.mlp import MLP, UNGATED
from sidecar.models.layout import (
    BY_INPUTS,
    Parameter,
    dense,
    packed_experts,
    plain,
    transposed_experts,
)


@dataclass(frozen=True)
class Experts(Block):
    """Its names are paths within the layer."""

    hidden: int
    count: int
    width: int
    routing: Routing
    activation: str = "silu"
    name: str = "mlp.experts"
    router: str = "mlp.gate"
    routes_in_fp32: bool = False
    choice_bias: str | None = None  # what a trainer adds to the scores, to balance the experts
    scales: str | None = None  # of each expert's output
    shared: MLP | None = None  # an expert that every token takes
    shared_gate: str | None = None
    clamp: tuple[float, float] | None = None  # gpt-oss's experts; see `Mixture`
    latent: int | None = None  # the width that Nemotron's experts work in, between two matrices
    latent_bias: bool = False

    def __post_init__(self) -> None:
        routing = self.routing
        size, rest = divmod(self.count, max(groups := routing.groups, 1))
        kept = min(routing.kept_groups, groups)
        if rest or (kept < groups and size <= routing.is_sigmoid):
            raise ConfigError(f"n_group={groups} does not suit {self.count} experts")
        if not 0 < (self.choices or 0) <= size * kept:
            raise ConfigError(f"the config chooses {self.choices} of {size * kept} experts")

    @property
    def choices(self) -> int:
        return self.routing.choices

    @property
    def weights_of_each(self) -> int:
        return (2 if self.activation == UNGATED else 3) * (self.latent or self.hidden) * self.width

    @property
    def activation_width(self) -> int:
        routed = self.choices * (2 * self.width + self.hidden) + 3 * self.count
        return routed + (self.shared.activation_width if self.shared else 0)

    def parameters(self, layer: str) -> list[Parameter]:
        count, hidden, router = self.count, self.hidden, f"{layer}.{self.router}"
        shape = f"{layer}.{self.name}", count, self.latent or hidden, self.width
        found = [plain(f"{router}.weight", count, hidden, is_fp32=self.routes_in_fp32)]
        if self.clamp:
            return [*found, plain(f"{router}.bias", count), *transposed_experts(*shape)]
        found += packed_experts(*shape, is_gated=self.activation != UNGATED)
        if self.choice_bias:
            found.append(plain(f"{layer}.{self.choice_bias}", count, is_fp32=True))
        if self.scales:
            found.append(plain(f"{layer}.{self.scales}", count))
        if self.shared:
            found += self.shared.parameters(layer)
        if self.shared_gate:
            found.append(plain(f"{layer}.{self.shared_gate}.weight", 1, hidden))
        if latent := self.latent:
            has_bias = self.latent_bias
            found += dense(f"{layer}.mixer.fc1_latent_proj", hidden, latent, has_bias, None)
            found += dense(f"{layer}.mixer.fc2_latent_proj", latent, hidden, has_bias, BY_INPUTS)
        return found

    def forward(self, x: torch.Tensor, context: Context) -> torch.Tensor:
        if self.latent:
            parts = self.mix(context.project_whole(x, "mixer.fc1_latent_proj"), context, x)
            mixed = reduce(torch.add, context.summed(parts).float()).to(x.dtype)  # in one order
            parts = context.project(context.own_columns(mixed), "mixer.fc2_latent_proj")
        else:
            parts = self.mix(x, context)
        if self.shared:
            shared = self.shared.forward(x, context).sum(0)
            if self.shared_gate:
                gate = context.weight(f"{self.shared_gate}.weight")
                shared *= context.ops.linear(x, gate).sigmoid_()
            parts[0] += shared
        return parts

    def mix(
        self, x: torch.Tensor, context: Context, routed: torch.Tensor | None = None
    ) -> torch.Tensor:
        """The chosen experts' outputs. The router reads `routed`, or else `x`."""
        up = "up" if self.activation == UNGATED else "gate_up"
        bias, scales = (context.weight(x) if x else None for x in (self.choice_bias, self.scales))
        mixture = Mixture(
            context.weight(f"{self.router}.weight"), self._matrix(up, context),
            self._matrix("down", context), self.routing, self.activation, bias,
            context.find(f"{self.router}.bias"), self.clamp, scales,
        )  # fmt: skip
        routes = context.batch.routes
        record = None if routes is None else routes[:, context.index]
        return context.ops.mix_experts(x, mixture, context.batch.slots, record, routed)

    def _matrix(self, kind: str, context: Context) -> Matrix:
        name = f"{self.name}.{kind}_proj"
        if not self.clamp:
            return context.matrix(name)
        has_bias = kind != "down" or not context.ranks.rank  # the sum over ranks must have it once
        matrix = context.matrices.get(f"{context.path}.{name}") or Matrix(context.weight(name))
        return matrix._replace(bias=context.weight(f"{name}_bias") if has_bias else None)
