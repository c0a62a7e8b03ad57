"""Our own forward pass, for the Llama-like families in `architectures.py`."""

from collections.abc import Mapping

import torch

from sidecar.distributed.group import Ranks
from sidecar.kernels.matrix import Matrix
from sidecar.kernels.ops import Ops
from sidecar.kernels.routing import Mixture
from sidecar.models import collectives
from sidecar.models.forward_batch import ForwardBatch
from sidecar.models.rope import rope_axes, rope_tables
from sidecar.models.spec import HEAD, ModelSpec


class Decoder:
    """A decoder over our kernels. It never rebinds `weights`, so they can be updated in place."""

    can_be_captured = True

    def __init__(
        self,
        spec: ModelSpec,
        weights: Mapping[str, torch.Tensor],
        matrices: Mapping[str, Matrix],
        ops: Ops,
        context_length: int,
        ranks: Ranks,
    ) -> None:
        self._ranks = ranks
        self.spec, self.ops, self.weights, self._matrices = spec, ops, weights, matrices
        self._embed_tokens, config = weights[spec.embedding], spec.text_config
        self._norming = (config.rms_norm_eps, spec.traits.norm_offset)
        self._ropes = rope_tables(config, spec.head_dim, context_length, self._embed_tokens)
        axes = rope_axes(config)
        self._rope_axes = None if axes is None else torch.tensor(axes).to(self._ropes[0].device)
        # Rounded as the trainer's is.
        self._embedding_scale = self._embed_tokens.new_tensor(spec.traits.embedding_scale).item()

    def embed(self, token_ids: torch.Tensor) -> torch.Tensor:
        x = collectives.embed(token_ids, self._embed_tokens, self.spec.vocab_size, self._ranks)
        return x if self._embedding_scale == 1 else x.mul_(self._embedding_scale)

    def forward(self, x: torch.Tensor, batch: ForwardBatch) -> torch.Tensor:
        """Write the tokens' keys and values to their slots, and return their hidden states."""
        root, ropes, positions = self.spec.root, self._ropes, batch.positions
        if self._rope_axes is not None and batch.rope_positions is not None:
            own_angles = ropes[0].gather(0, batch.rope_positions.long()[:, self._rope_axes])
            ropes, positions = [own_angles] * len(ropes), torch.arange(len(x), device=x.device)
        # An fp32 residual costs little, and keeps our rounding out of the gap to the trainer.
        residual = torch.zeros_like(x, dtype=torch.float32)
        x = x[None]  # a product comes in parts, which the next kernel sums
        output_norm = None

        def add_and_norm(x: torch.Tensor, norm: str, before: str | None) -> torch.Tensor:
            weight, first = (self.weights.get(f"{name}.weight") for name in (norm, before))
            if weight is None:  # a draft head lacks two norms
                return residual.add_(x.sum(0)).to(self._embed_tokens.dtype, copy=True)
            return self.ops.add_rms_norm(x, residual, weight, *self._norming, first)

        for index, (cache, rope) in enumerate(zip(batch.caches, ropes, strict=True)):
            layer, attention = f"{root}.layers.{index}", f"{root}.layers.{index}.self_attn"
            x = add_and_norm(x, f"{layer}.input_layernorm", output_norm)
            x = self._project(x, f"{attention}.qkv_proj", batch)
            norms = [self.weights.get(f"{attention}.{each}_norm.weight") for each in "qk"]
            q = self.ops.rope_and_store(
                x, cache, positions, batch.slots, rope, *norms, *self._norming
            )
            x = self._project(batch.attend(q, cache).flatten(1), f"{attention}.o_proj", batch)
            norm, output_norm = f"{layer}.post_attention_layernorm", None
            if self.spec.traits.norms_outputs:
                norm, output_norm = f"{layer}.pre_feedforward_layernorm", norm
            x = add_and_norm(self._summed(x), norm, output_norm)
            x = self._summed(self._feed_forward(x, f"{layer}.mlp", index, batch))
            output_norm = output_norm and f"{layer}.post_feedforward_layernorm"
        return add_and_norm(x, f"{root}.norm", output_norm)

    def logits(self, hidden: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        if self._ranks.is_group:
            own = self.ops.linear(hidden, self.weights[HEAD])
            logits = collectives.join_logits(own, self.spec.vocab_size, self._ranks, out)
        else:
            logits = self.ops.linear(hidden, self.weights[HEAD], out)
        cap = self.spec.traits.logit_softcap
        return logits.div_(cap).tanh_().mul_(cap) if cap else logits

    def _summed(self, parts: torch.Tensor) -> torch.Tensor:
        return collectives.sum_over_ranks(parts, self._embed_tokens.dtype, self._ranks)

    def _project(self, x: torch.Tensor, name: str, batch: ForwardBatch) -> torch.Tensor:
        parts = self.ops.project(x, self._matrices[name])
        if name in batch.adapters:
            self.ops.add_adapters(parts, x, batch.adapters[name], batch.adapter_tiles)
        return parts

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
        mixture = Mixture(
            self.weights[f"{block}.{experts.router}.weight"],
            self._matrices[f"{block}.experts.gate_up_proj"],
            self._matrices[f"{block}.experts.down_proj"],
            experts.choices, experts.normalizes, self.spec.activation,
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
