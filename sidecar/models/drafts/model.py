"""The forward pass of each kind of draft head."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, Self, cast

import torch
from torch.nn import functional

from sidecar.distributed.group import Ranks
from sidecar.kernels.matrix import Matrix
from sidecar.kernels.ops import Ops
from sidecar.models.blocks.context import ResidualStream
from sidecar.models.decoder import Decoder
from sidecar.models.drafts.spec import DRAFT_TO_TARGET, DraftSpec, Eagle3Spec, EagleSpec, MtpSpec
from sidecar.models.forward_batch import ForwardBatch
from sidecar.models.spec import HEAD

_Forward = Callable[[torch.Tensor, ForwardBatch], torch.Tensor]


class Target(Protocol):
    """What a head borrows from the model that it drafts for."""

    def token_embeddings(self, token_ids: torch.Tensor) -> torch.Tensor: ...

    def logits(self, hidden: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor: ...


class DraftModel(Decoder):
    """EAGLE's head, and the base of the others. Like `Decoder`, a function of weights and `ops`.

    A step is `forward(embed(tokens, states), batch)`. It gives the states for the next step, and
    their `logits` are over the target's vocabulary. The first step's come from `read_target`.
    """

    def __init__(
        self,
        spec: DraftSpec,
        weights: Mapping[str, torch.Tensor],
        matrices: Mapping[str, Matrix],
        ops: Ops,
        ropes: Sequence[torch.Tensor],
        target: Target,
    ) -> None:
        super().__init__(spec, weights, matrices, ops, ropes, Ranks())
        self._target, self._fusion = target, spec.fusion

    def over(
        self,
        weights: Mapping[str, torch.Tensor],
        matrices: Mapping[str, Matrix],
        ops: Ops,
        target: Target,
    ) -> Self:
        """The same function of other weights, such as those that are being trained."""
        return type(self)(cast(DraftSpec, self.spec), weights, matrices, ops, self._ropes, target)

    def embed(self, tokens: torch.Tensor, states: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        """The layer's input, from tokens and the states that they were drawn from."""
        return self._fused(torch.cat([self._target.token_embeddings(tokens), states], dim=1))

    def logits(self, hidden: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        return self._target.logits(hidden, out)

    def read_target(
        self, forward: _Forward, x: torch.Tensor, batch: ForwardBatch
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Run the target's `forward`. Return its hidden states, and the states for `embed`."""
        hidden = forward(x, batch)
        return hidden, hidden

    def _fused(self, x: torch.Tensor) -> torch.Tensor:
        parts = self.ops.project(x, self._matrices[self._fusion])
        return (parts[0] if len(parts) == 1 else parts.sum(0)).to(x.dtype)

    def _normed(self, x: torch.Tensor, name: str) -> torch.Tensor:
        """In torch's one kernel. Ours needs a residual stream, which takes another to clear."""
        weight, (eps, offset) = self.weights[name], self._norming
        scale = weight + offset if offset else weight
        return functional.rms_norm(x.to(weight.dtype), weight.shape, scale, eps)


class MtpModel(DraftModel):
    """It reads the target's states from behind the last norm, and its own are so too."""

    spec: MtpSpec

    def embed(self, tokens: torch.Tensor, states: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        inputs = self._target.token_embeddings(tokens), states
        return self._fused(torch.cat([*map(self._normed, inputs, self.spec.input_norms)], dim=1))


class Eagle3Model(DraftModel):
    """Its states are the residual stream, which only `logits` norms."""

    spec: Eagle3Spec

    def embed(self, tokens: torch.Tensor, states: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        embedded = (self if self.spec.has_embedding else self._target).token_embeddings(tokens)
        return torch.cat(
            [self._normed(embedded, "model.layers.0.input_layernorm.weight"), states], 1
        )

    def begin(
        self, x: torch.Tensor, batch: ForwardBatch
    ) -> tuple[ResidualStream, Sequence[torch.Tensor | None]]:
        embedded, states = x.chunk(2, dim=1)
        return ResidualStream.of(states.contiguous()), [embedded]

    def hidden_states(self, stream: ResidualStream) -> torch.Tensor:
        normed = super().hidden_states(stream)
        return normed if self.spec.norms_output else stream.total.to(normed.dtype)

    def logits(self, hidden: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        spec = self.spec
        if not spec.norms_output:
            hidden = self._normed(hidden, f"{spec.final_norm}.weight")
        if not spec.num_outputs:
            return self._target.logits(hidden, out)
        own = self.ops.linear(hidden, self.weights[HEAD])
        if not spec.has_draft_vocabulary:
            return own if out is None else out.copy_(own)
        ids = torch.arange(own.shape[1], device=own.device) + self.weights[DRAFT_TO_TARGET].long()
        out = own.new_empty(len(own), spec.vocab_size) if out is None else out
        return out.fill_(-torch.inf).index_copy_(1, ids, own.to(out.dtype))

    def read_target(
        self, forward: _Forward, x: torch.Tensor, batch: ForwardBatch
    ) -> tuple[torch.Tensor, torch.Tensor]:
        spec, width = self.spec, self.spec.target_width
        streams = x.new_empty(len(x), len(spec.taps) * width)
        taps = dict(zip(spec.taps, streams.split(width, dim=1), strict=True))
        hidden = forward(x, batch._replace(taps=taps))
        if spec.norms_taps_together:
            streams = self._normed(streams, "model.input_norm.weight")
        if spec.norms_each_tap:
            streams = torch.cat([*map(self._normed, streams.split(width, 1), spec.tap_norms)], 1)
        return hidden, self._fused(streams)


DRAFT_MODELS: dict[type[DraftSpec], type[DraftModel]] = {
    EagleSpec: DraftModel,
    MtpSpec: MtpModel,
    Eagle3Spec: Eagle3Model,
}
