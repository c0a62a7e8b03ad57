"""Our own forward pass, for any `Architecture`."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import torch

from sidecar.distributed.group import Ranks
from sidecar.kernels.cache import LayerCache, StateCache
from sidecar.kernels.matrix import Matrix
from sidecar.kernels.ops import Ops
from sidecar.models import collectives
from sidecar.models.blocks.context import Context, ResidualStream
from sidecar.models.blocks.per_layer_inputs import TABLE
from sidecar.models.forward_batch import ForwardBatch
from sidecar.models.rope import rope_axes
from sidecar.models.spec import HEAD, ModelSpec


class Decoder:
    """The model as a function of its weights and `ops`, for the engine and for training alike.

    It never rebinds `weights`, so they can be updated in place. `ropes` are `rope_tables`.
    """

    can_be_captured = True

    def __init__(
        self,
        spec: ModelSpec,
        weights: Mapping[str, torch.Tensor],
        matrices: Mapping[str, Matrix],
        ops: Ops,
        ropes: Sequence[torch.Tensor],
        ranks: Ranks,
    ) -> None:
        self.spec, self.ops, self.weights, self._matrices = spec, ops, weights, matrices
        self._ropes, self._ranks, self._dtype = ropes, ranks, ropes[0].dtype
        self._architecture = architecture = spec.architecture
        self._norming = architecture.norm_eps, architecture.norm_offset
        schemes = (each.scheme for each in matrices.values() if each.scheme)
        self._input_storage = next((x.storage for x in schemes if x.quantizes_inputs), None)

    @cached_property
    def _rope_axes(self) -> torch.Tensor:
        width = max(each.shape[1] for each in self._ropes)
        return torch.tensor(rope_axes(self.spec.text_config, width)).to(self._ropes[0].device)

    def unsplit_over(self, tables: Mapping[str, torch.Tensor]) -> "Decoder":
        """For `token_embeddings` and `logits` from whole `tables`, without the other ranks."""
        return Decoder(self.spec, tables, {}, self.ops, self._ropes, Ranks())

    def embed(self, token_ids: torch.Tensor) -> torch.Tensor:
        """With per-layer inputs, a token's row of their table follows its embedding."""
        x = self.token_embeddings(token_ids)
        if not (inputs := self._architecture.per_layer_inputs):
            return x
        ids, table = self.spec.embedded_ids(token_ids), f"{self.spec.root}.{TABLE}.weight"
        return torch.cat([x, self._look_up(ids, table, inputs.vocab_size, inputs.width**0.5)], 1)

    def token_embeddings(self, token_ids: torch.Tensor) -> torch.Tensor:
        spec, scale = self.spec, self._architecture.embedding_scale
        return self._look_up(spec.embedded_ids(token_ids), spec.embedding, spec.vocab_size, scale)

    def forward(self, x: torch.Tensor, batch: ForwardBatch) -> torch.Tensor:
        """Write the tokens' keys and values to their slots, and return their hidden states.

        If `x` has more than `embed` gives, the rest is added after the first layers.
        """
        ropes, deep = self._ropes, []
        if self.spec.vision and self.spec.vision.deep_layers:
            x, *deep = x.split(self.spec.hidden_size, dim=1)
        stream, own_inputs = self.begin(x, batch)
        if batch.rope_positions is not None:
            table = max(ropes, key=torch.numel)
            ropes = [table.gather(0, batch.rope_positions.long()[:, self._rope_axes])] * len(ropes)
            batch = batch._replace(positions=torch.arange(len(x), device=x.device))
        for index, places in enumerate(self.spec.layer_caches):
            caches = [batch.caches[each] for each in places]
            self.layer(index, stream, caches, ropes[index], batch, own_inputs[index])
            if index < len(deep):
                stream.total += deep[index]
        hidden = self.hidden_states(stream)
        if (tap := batch.taps.get(self.spec.num_layers)) is not None:
            tap.copy_(stream.total)
        return hidden

    def begin(
        self, x: torch.Tensor, batch: ForwardBatch
    ) -> tuple[ResidualStream, Sequence[torch.Tensor | None]]:
        """From what `embed` gives: the stream, and each layer's own input."""
        if (scale := self._architecture.input_scale) != 1:
            x = x * scale
        if not (inputs := self._architecture.per_layer_inputs):
            return ResidualStream.of(x.contiguous()), [None] * self.spec.num_layers
        x, rows = x[:, : inputs.hidden].contiguous(), x[:, inputs.hidden :]
        stream = ResidualStream.of(x)
        context = self._context(self.spec.root, batch, stream, self._ropes[0])
        return stream, inputs.prepare(x, rows, context).unbind()

    def layer(
        self,
        index: int,
        stream: ResidualStream,
        caches: Sequence[LayerCache | StateCache],
        rope: torch.Tensor,
        batch: ForwardBatch,
        own_input: torch.Tensor | None,
    ) -> None:
        """Take `stream` through one layer. It reads no other layer's weights."""
        layer = self._architecture.layers[index]
        context = self._context(f"{self.spec.root}.layers.{index}", batch, stream, rope)
        context.caches, context.index, context.own_input = caches, index, own_input
        for place, (norm, block, output_norm) in enumerate(layer.sublayers):
            weight = context.find(f"{norm}.weight") if norm else None
            x = self._add_and_norm(stream, weight, self._input_storage)
            if not place and index in batch.taps:  # the last layer's output has only now joined
                batch.taps[index].copy_(stream.total)
            x = block.forward(x, context)
            stream.output = context.summed(x) if block.is_split else x
            stream.output_norm = context.weight(f"{output_norm}.weight") if output_norm else None
        if layer.scalar:
            self._add(stream)
            stream.total = stream.total * context.weight(layer.scalar)

    def hidden_states(self, stream: ResidualStream) -> torch.Tensor:
        return self._add_and_norm(stream, self.weights.get(f"{self.spec.final_norm}.weight"))

    def logits(self, hidden: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        hidden = hidden.float() if self.spec.has_fp32_head else hidden
        if self._ranks.is_group:
            own = self.ops.linear(hidden, self.weights[HEAD])
            logits = collectives.join_logits(own, self.spec.vocab_size, self._ranks, out)
        else:
            logits = self.ops.linear(hidden, self.weights[HEAD], out)
        if (scale := self._architecture.logit_scale) != 1:
            logits.mul_(scale)
        if not (cap := self._architecture.logit_softcap):
            return logits
        logits.div_(cap).tanh_()
        return logits * cap if logits.requires_grad else logits.mul_(cap)

    def _look_up(self, ids: torch.Tensor, table: str, size: int, scale: float) -> torch.Tensor:
        x = collectives.embed(ids, self.weights[table], size, self._ranks).to(self._dtype)
        if scale == 1:
            return x
        return x.mul_(torch.tensor(scale, dtype=x.dtype, device="cpu").item())  # as the trainer's

    def _context(
        self, path: str, batch: ForwardBatch, stream: ResidualStream, rope: torch.Tensor
    ) -> Context:
        model = self.weights, self._matrices, self.ops, self._ranks, self._norming
        return Context(path, *model, batch, stream, rope)

    def _add_and_norm(
        self,
        stream: ResidualStream,
        weight: torch.Tensor | None,
        storage: torch.dtype | None = None,
    ) -> torch.Tensor:
        if weight is None:  # a draft head lacks two norms
            self._add(stream)
            return stream.total.to(self._dtype, copy=True)
        return self._join(stream, weight, storage)

    def _add(self, stream: ResidualStream) -> None:
        """Bring the last output into the total, with no norm behind it."""
        assert stream.output is not None
        if stream.output_norm is not None:  # the kernel needs some weight for what we leave unread
            self._join(stream, stream.output_norm)
        else:
            stream.total, stream.output = stream.total.add_(stream.output.sum(0)), None

    def _join(
        self, stream: ResidualStream, weight: torch.Tensor, storage: torch.dtype | None = None
    ) -> torch.Tensor:
        parts, before = stream.output, stream.output_norm
        stream.output = stream.output_norm = None  # so that its memory is free from here on
        if parts is None:
            parts = weight.new_zeros(1, *stream.total.shape)
        x, stream.total = self.ops.add_rms_norm(
            parts, stream.total, weight, *self._norming, before, storage
        )
        return x
