"""Our own forward pass, for the Llama-like families in `architectures.py`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import torch

from sidecar.distributed.group import Ranks
from sidecar.kernels.cache import LayerCache, StateCache
from sidecar.kernels.matrix import Matrix
from sidecar.kernels.ops import Ops
from sidecar.kernels.routing import Mixture
from sidecar.models import collectives
from sidecar.models.forward_batch import ForwardBatch
from sidecar.models.rope import rope_axes
from sidecar.models.spec import HEAD, ROUTER_BIAS, ModelSpec


@dataclass
class ResidualStream:
    """What a layer hands to the next. A block's output joins `total` in the next norm's kernel."""

    total: torch.Tensor  # fp32, which costs little and keeps our rounding out of the result
    output: torch.Tensor | None  # of the last block, in parts
    output_norm: torch.Tensor | None = None  # the weight of a norm that `output` takes first

    @classmethod
    def of(cls, embedded: torch.Tensor) -> "ResidualStream":
        return cls(torch.zeros_like(embedded, dtype=torch.float32), embedded[None])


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
        self._norming = (spec.text_config.rms_norm_eps, spec.traits.norm_offset)

    @cached_property
    def _rope_axes(self) -> torch.Tensor:
        axes = rope_axes(self.spec.text_config, self._ropes[0].shape[1])
        return torch.tensor(axes).to(self._ropes[0].device)

    def embed(self, token_ids: torch.Tensor) -> torch.Tensor:
        rows = self.weights[self.spec.embedding]
        x = collectives.embed(token_ids, rows, self.spec.vocab_size, self._ranks)
        if (scale := self.spec.traits.embedding_scale) == 1:
            return x
        return x.mul_(torch.tensor(scale, dtype=x.dtype, device="cpu").item())  # as the trainer's

    def forward(self, x: torch.Tensor, batch: ForwardBatch) -> torch.Tensor:
        """Write the tokens' keys and values to their slots, and return their hidden states.

        If `x` has more than the embeddings, the rest is added after the first layers.
        """
        x, *deep = x.split(self.spec.hidden_size, dim=1)
        ropes, stream = self._ropes, ResidualStream.of(x.contiguous())
        if batch.rope_positions is not None:
            own_angles = ropes[0].gather(0, batch.rope_positions.long()[:, self._rope_axes])
            ropes = [own_angles] * len(ropes)
            batch = batch._replace(positions=torch.arange(len(x), device=x.device))
        for index, (cache, rope) in enumerate(zip(batch.caches, ropes, strict=True)):
            self.layer(index, stream, cache, rope, batch)
            if index < len(deep):
                stream.total += deep[index]
        return self.hidden_states(stream)

    def layer(
        self,
        index: int,
        stream: ResidualStream,
        cache: LayerCache | StateCache,
        rope: torch.Tensor,
        batch: ForwardBatch,
    ) -> None:
        """Take `stream` through one layer. It reads no other layer's weights."""
        layer = f"{self.spec.root}.layers.{index}"
        norm = f"{layer}.post_attention_layernorm"
        x = self._add_and_norm(stream, f"{layer}.input_layernorm")
        if isinstance(cache, StateCache):
            x = self._recur(x, f"{layer}.linear_attn", cache, batch)
        else:
            x = self._attend(x, f"{layer}.self_attn", cache, rope, batch)
        stream.output = self._summed(x)
        if self.spec.traits.norms_outputs:
            stream.output_norm = self.weights[f"{norm}.weight"]
            norm = f"{layer}.pre_feedforward_layernorm"
        x = self._add_and_norm(stream, norm)
        stream.output = self._summed(self._feed_forward(x, f"{layer}.mlp", index, batch))
        stream.output_norm = self.weights.get(f"{layer}.post_feedforward_layernorm.weight")

    def hidden_states(self, stream: ResidualStream) -> torch.Tensor:
        return self._add_and_norm(stream, f"{self.spec.root}.norm")

    def logits(self, hidden: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        if self._ranks.is_group:
            own = self.ops.linear(hidden, self.weights[HEAD])
            logits = collectives.join_logits(own, self.spec.vocab_size, self._ranks, out)
        else:
            logits = self.ops.linear(hidden, self.weights[HEAD], out)
        if not (cap := self.spec.traits.logit_softcap):
            return logits
        logits.div_(cap).tanh_()
        return logits * cap if logits.requires_grad else logits.mul_(cap)

    def _attend(
        self,
        x: torch.Tensor,
        block: str,
        cache: LayerCache,
        rope: torch.Tensor,
        batch: ForwardBatch,
    ) -> torch.Tensor:
        if latent := self.spec.traits.latent:
            project, angles = partial(self._project_whole, batch), rope[batch.positions]
            x = latent.forward(x, project, block, self.weights, self.ops, cache, angles, batch)
            return self._project(x, f"{block}.o_proj", batch)
        x, gate, spec = self._project(x, f"{block}.qkv_proj", batch), None, self.spec
        if spec.traits.gates_attention:  # each head has its query and then its gate
            width = 2 * spec.num_heads * spec.head_dim
            q, gate = x[..., :width].unflatten(2, (-1, 2, spec.head_dim)).unbind(3)
            x = torch.cat([q.flatten(2), x[..., width:]], dim=2)
        norms = [self.weights.get(f"{block}.{each}_norm.weight") for each in "qk"]
        x = self.ops.rope_and_store(
            x, cache, batch.positions, batch.slots, rope, *norms, *self._norming
        )
        x = batch.attend(x, cache._replace(sinks=self.weights.get(f"{block}.sinks")))
        if gate is not None:
            x = (x * gate.sum(0, dtype=torch.float32).sigmoid()).to(x.dtype)
        return self._project(x.flatten(1), f"{block}.o_proj", batch)

    def _recur(
        self, x: torch.Tensor, block: str, cache: StateCache, batch: ForwardBatch
    ) -> torch.Tensor:
        layer, project = self.spec.traits.recurrence, partial(self._project_whole, batch, x)
        assert layer
        out = layer.forward(project, block, self.weights, self.ops, cache, batch)
        return self._project(out, f"{block}.out_proj", batch)

    def _add_and_norm(self, stream: ResidualStream, norm: str) -> torch.Tensor:
        parts, stream.output = stream.output, None  # so that its memory is free from here on
        assert parts is not None
        if (weight := self.weights.get(f"{norm}.weight")) is None:  # a draft head lacks two norms
            return stream.total.add_(parts.sum(0)).to(self._dtype, copy=True)
        x, stream.total = self.ops.add_rms_norm(
            parts, stream.total, weight, *self._norming, stream.output_norm
        )
        return x

    def _summed(self, parts: torch.Tensor) -> torch.Tensor:
        return collectives.sum_over_ranks(parts, self._dtype, self._ranks)

    def _project(self, x: torch.Tensor, name: str, batch: ForwardBatch) -> torch.Tensor:
        parts = self.ops.project(x, self._matrices[name])
        if name in batch.adapters:
            self.ops.add_adapters(parts, x, batch.adapters[name], batch.adapter_tiles)
        return parts

    def _project_whole(self, batch: ForwardBatch, x: torch.Tensor, name: str) -> torch.Tensor:
        parts = self._project(x, name, batch)
        return (parts[0] if len(parts) == 1 else parts.sum(0)).to(x.dtype)

    def _mlp(self, x: torch.Tensor, block: str, batch: ForwardBatch) -> torch.Tensor:
        name, activation = f"{block}.gate_up_proj", self.spec.activation
        if name in batch.adapters:
            inner = self.ops.activate(self._project(x, name, batch), activation, x.dtype)
        else:
            inner = self.ops.gate(x, self._matrices[name], activation)
        return self._project(inner, f"{block}.down_proj", batch)

    def _feed_forward(
        self, x: torch.Tensor, block: str, layer: int, batch: ForwardBatch
    ) -> torch.Tensor:
        experts = self.spec.traits.experts
        if not (experts and self.spec.is_sparse(layer)):
            return self._mlp(x, block, batch)
        router, weights = f"{block}.{experts.router}", self.weights
        gate_up, down = (self._experts(f"{block}.experts.{x}_proj") for x in ("gate_up", "down"))
        if self._ranks.rank:  # the sum over ranks must have the bias once
            down = down._replace(bias=None)
        mixture = Mixture(
            weights[f"{router}.weight"], gate_up, down, experts.routing, self.spec.activation,
            weights.get(f"{router}.{ROUTER_BIAS}"), weights.get(f"{router}.bias"), experts.clamp,
        )  # fmt: skip
        record = None if batch.routes is None else batch.routes[:, layer]
        parts = self.ops.mix_experts(x, mixture, batch.slots, record)
        if experts.shared_width:
            shared = self._mlp(x, f"{block}.{experts.shared}", batch).sum(0)
            if experts.gates_shared:
                weight = self.weights[f"{block}.shared_expert_gate.weight"]
                shared *= self.ops.linear(x, weight).sigmoid_()
            parts[0] += shared
        return parts

    def _experts(self, name: str) -> Matrix:
        return self._matrices.get(name) or Matrix(self.weights[name], self.weights[f"{name}_bias"])
