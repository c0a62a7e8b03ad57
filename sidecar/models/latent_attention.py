"""Multi-head latent attention (MLA): DeepSeek's layer, whose heads all share one small cache."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from sidecar.kernels.cache import LayerCache
from sidecar.kernels.ops import Ops
from sidecar.models.forward_batch import ForwardBatch
from sidecar.models.layout import Parameter, linear, plain

_EPS = 1e-6  # of its two norms, whatever the config's
_MOST_HEADS = 16  # whose sums over a whole latent fit one program's registers


@dataclass(frozen=True)
class LatentAttention:
    """The layer's sizes, parameters and forward pass.

    A token caches its latent, of which each head's key and value are products, and one rope key.
    """

    query_rank: int | None
    rank: int
    plain_dim: int  # the part of a head's key that rope leaves alone
    rope_dim: int
    value_dim: int
    has_bias: bool
    is_interleaved: bool  # whether rope pairs neighbours

    @classmethod
    def of(cls, config: Any) -> "LatentAttention":
        return cls(
            config.q_lora_rank, config.kv_lora_rank, config.qk_nope_head_dim,
            config.qk_rope_head_dim, config.v_head_dim, config.attention_bias,
            bool(getattr(config, "rope_interleave", True)),
        )  # fmt: skip

    def score_scale(self, rope: Mapping[str, Any]) -> float:
        growth = rope["rope_type"] != "default" and rope.get("mscale_all_dim")
        factor = 1 + 0.1 * growth * math.log(max(rope["factor"], 1)) if growth else 1
        return factor**2 / (self.plain_dim + self.rope_dim) ** 0.5

    def kernel_shape(self, heads: int) -> dict[str, int]:
        """The attention kernel takes the heads in groups, as if each had a KV head."""
        group = max(size for size in range(1, _MOST_HEADS + 1) if heads % size == 0)
        return {"num_kv_heads": heads // group, "head_dim": self.rank}

    def parameters(self, block: str, hidden: int, heads: int) -> list[Parameter]:
        def dense(name: str, inputs: int, outputs: int, has_bias: bool = False) -> list[Parameter]:
            return linear(block, name, inputs, has_bias, **{name: outputs})

        width = heads * (self.plain_dim + self.rope_dim)
        queries = dense("q_proj", hidden, width)
        if self.query_rank:
            queries = [
                *dense("q_a_proj", hidden, self.query_rank, self.has_bias),
                plain(f"{block}.q_a_layernorm.weight", self.query_rank),
                *dense("q_b_proj", self.query_rank, width),
            ]
        outputs = heads * (self.plain_dim + self.value_dim)
        return [
            *queries,
            *dense("kv_a_proj_with_mqa", hidden, self.rank + self.rope_dim, self.has_bias),
            plain(f"{block}.kv_a_layernorm.weight", self.rank),
            # No projection: it is applied to queries and outputs, and so takes no adapter apart.
            plain(f"{block}.kv_b_proj.weight", outputs, self.rank),
            *dense("o_proj", heads * self.value_dim, hidden, self.has_bias),
        ]

    def forward(
        self,
        x: torch.Tensor,
        project: Callable[[torch.Tensor, str], torch.Tensor],
        block: str,
        weights: Mapping[str, torch.Tensor],
        ops: Ops,
        cache: LayerCache,
        angles: torch.Tensor,
        batch: ForwardBatch,
    ) -> torch.Tensor:
        """The input of `o_proj`. `angles` has each token's row of the rope table."""

        def normed(values: torch.Tensor, name: str) -> torch.Tensor:
            weight = weights[f"{block}.{name}.weight"]
            nothing = values.new_zeros(values.shape, dtype=torch.float32)
            return ops.add_rms_norm(values.contiguous()[None], nothing, weight, _EPS, 0.0, None)[0]

        if self.query_rank:
            q = normed(project(x, f"{block}.q_a_proj"), "q_a_layernorm")
            q = project(q, f"{block}.q_b_proj")
        else:
            q = project(x, f"{block}.q_proj")
        q = q.unflatten(1, (-1, self.plain_dim + self.rope_dim))
        latent, key = project(x, f"{block}.kv_a_proj_with_mqa").split([self.rank, self.rope_dim], 1)
        turned = self._turned(torch.cat([q[..., self.plain_dim :], key[:, None]], dim=1), angles)
        stored = torch.cat([normed(latent, "kv_a_layernorm"), turned[:, -1]], dim=1)
        cache.kv.view(-1, stored.shape[1])[batch.slots] = stored
        up = weights[f"{block}.kv_b_proj.weight"].unflatten(0, (q.shape[1], -1))
        queries = q[..., : self.plain_dim], turned[:, :-1]
        return ops.latent_attention(batch.attend, *queries, up, cache).flatten(1)

    def _turned(self, x: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
        cos, sin = angles[:, None].float().chunk(2, dim=2)
        low, high = (x[..., ::2], x[..., 1::2]) if self.is_interleaved else x.chunk(2, dim=2)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=2).to(x.dtype)
