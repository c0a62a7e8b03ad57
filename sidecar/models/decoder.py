"""The forward pass of Llama, Mistral, Qwen2 and Qwen3."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch.nn import functional

from sidecar.kernels.ops import Ops
from sidecar.models.pooling import pool
from sidecar.models.rope import rope_table
from sidecar.models.spec import CLASSIFIER, EMBEDDING, HEAD, ModelSpec

# Queries, one layer's KV cache and its sliding window, to that layer's attention output.
Attend = Callable[[torch.Tensor, torch.Tensor, int | None], torch.Tensor]


class _Linear(NamedTuple):
    weight: torch.Tensor
    bias: torch.Tensor | None


class _Layer:
    def __init__(self, weights: Mapping[str, torch.Tensor], name: str) -> None:
        def linear(path: str) -> _Linear:
            return _Linear(weights[f"{name}.{path}.weight"], weights.get(f"{name}.{path}.bias"))

        self.input_layernorm = weights[f"{name}.input_layernorm.weight"]
        self.qkv_proj = linear("self_attn.qkv_proj")
        self.q_norm = weights.get(f"{name}.self_attn.q_norm.weight")
        self.k_norm = weights.get(f"{name}.self_attn.k_norm.weight")
        self.o_proj = linear("self_attn.o_proj")
        self.post_attention_layernorm = weights[f"{name}.post_attention_layernorm.weight"]
        self.gate_up_proj = linear("mlp.gate_up_proj")
        self.down_proj = linear("mlp.down_proj")


class Decoder:
    """Computes with `weights` and never rebinds them, so an update in place is all it takes."""

    def __init__(
        self, spec: ModelSpec, weights: Mapping[str, torch.Tensor], ops: Ops, context_length: int
    ) -> None:
        self.spec = spec
        self.ops = ops
        self._embed_tokens = weights[EMBEDDING]
        self._layers = [_Layer(weights, f"model.layers.{i}") for i in range(spec.num_layers)]
        self._norm = weights["model.norm.weight"]
        self._weights = weights
        self._rope = rope_table(spec, context_length, self._norm.dtype).to(self._norm.device)

    def embed(self, token_ids: torch.Tensor) -> torch.Tensor:
        return functional.embedding(token_ids, self._embed_tokens)

    def forward(
        self,
        x: torch.Tensor,
        positions: torch.Tensor,
        slots: torch.Tensor,
        kv: Sequence[torch.Tensor],
        attend: Attend,
    ) -> torch.Tensor:
        """Write the tokens' keys and values to their `slots`, and return their hidden states."""
        ops, eps = self.ops, self.spec.norm_eps
        # An fp32 residual costs little, and keeps our rounding out of the gap to the trainer.
        residual = torch.zeros_like(x, dtype=torch.float32)
        x = x[None]  # a product comes in parts, which the next kernel sums
        for layer, cache, window in zip(self._layers, kv, self.spec.windows, strict=True):
            x = ops.project(
                ops.add_rms_norm(x, residual, layer.input_layernorm, eps), *layer.qkv_proj
            )
            q = ops.rope_and_store(
                x, cache, positions, slots, self._rope, layer.q_norm, layer.k_norm, eps
            )
            x = ops.project(attend(q, cache, window).flatten(1), *layer.o_proj)
            x = ops.add_rms_norm(x, residual, layer.post_attention_layernorm, eps)
            x = ops.project(ops.gate(x, *layer.gate_up_proj), *layer.down_proj)
        return ops.add_rms_norm(x, residual, self._norm, eps)

    def logits(self, hidden: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        return torch.mm(hidden, self._weights[HEAD].T, out=out)

    def scores(
        self, hidden: torch.Tensor, positions: torch.Tensor, lengths: torch.Tensor
    ) -> torch.Tensor:
        """A classifier's logits, or an embedding, for each run of `lengths` tokens."""
        pooled = pool(hidden, positions, lengths, self.spec.task)
        classifier = self._weights.get(CLASSIFIER)
        return pooled if classifier is None else pooled @ classifier.float().T
