"""Multi-head latent attention (MLA): DeepSeek's layer, whose heads all share one small cache."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from sidecar.errors import ConfigError
from sidecar.kv_cache.layout import CacheSpec, Latent
from sidecar.models.blocks.block import Block
from sidecar.models.blocks.context import Context
from sidecar.models.layout import BY_INPUTS, BY_OUTPUTS, Parameter, dense, plain

_EPS = 1e-6  # of its two norms, whatever the config's
_MOST_HEADS = 16  # whose sums over a whole latent fit one program's registers


@dataclass(frozen=True)
class LatentAttention(Block):
    """A token caches a rope key, and the latent that each head's key and value come from."""

    hidden: int
    heads: int
    query_rank: int | None
    rank: int
    plain_dim: int  # the part of a head's key that rope leaves alone
    rope_dim: int
    value_dim: int
    has_bias: bool
    is_interleaved: bool  # whether rope pairs neighbours
    score_scale: float

    @classmethod
    def of(cls, config: Any) -> Self:
        dims = config.qk_nope_head_dim, config.qk_rope_head_dim
        return cls(
            config.hidden_size, config.num_attention_heads, config.q_lora_rank, config.kv_lora_rank,
            *dims, config.v_head_dim, config.attention_bias,
            bool(getattr(config, "rope_interleave", True)),
            _growth(config.rope_parameters) ** 2 / sum(dims) ** 0.5,
        )  # fmt: skip

    @property
    def kv_heads(self) -> int:
        """The attention kernel takes the heads in groups, as if each had a KV head."""
        sizes = range(1, _MOST_HEADS + 1)
        return self.heads // max(size for size in sizes if self.heads % size == 0)

    @property
    def head_dim(self) -> int:
        return self.rank

    @property
    def activation_width(self) -> int:
        return 5 * self.heads * self.rank

    @property
    def cache_specs(self) -> tuple[CacheSpec, ...]:
        return (Latent(self.rank + self.rope_dim),)

    def split(self, ranks: int) -> Self:
        if self.heads % ranks:
            raise ConfigError(f"tp_size={ranks} must divide the model's {self.heads} query heads")
        return replace(self, heads=self.heads // ranks)

    def parameters(self, layer: str) -> list[Parameter]:
        block, hidden, has_bias = f"{layer}.self_attn", self.hidden, self.has_bias
        width = self.heads * (self.plain_dim + self.rope_dim)
        queries = dense(f"{block}.q_proj", hidden, width, False, BY_OUTPUTS)
        if self.query_rank:
            queries = [
                *dense(f"{block}.q_a_proj", hidden, self.query_rank, has_bias, None),
                plain(f"{block}.q_a_layernorm.weight", self.query_rank),
                *dense(f"{block}.q_b_proj", self.query_rank, width, False, BY_OUTPUTS),
            ]
        cached, outputs = self.rank + self.rope_dim, self.heads * (self.plain_dim + self.value_dim)
        return [
            *queries,
            *dense(f"{block}.kv_a_proj_with_mqa", hidden, cached, has_bias, None),
            plain(f"{block}.kv_a_layernorm.weight", self.rank),
            # No projection: it is applied to queries and outputs, and so takes no adapter apart.
            plain(f"{block}.kv_b_proj.weight", outputs, self.rank, cut=BY_OUTPUTS),
            *dense(f"{block}.o_proj", self.heads * self.value_dim, hidden, has_bias, BY_INPUTS),
        ]

    def forward(self, x: torch.Tensor, context: Context) -> torch.Tensor:
        def project(values: torch.Tensor, name: str) -> torch.Tensor:
            return context.project_whole(values, f"self_attn.{name}")

        def normed(values: torch.Tensor, name: str) -> torch.Tensor:
            return context.normed(values[None], context.weight(f"self_attn.{name}.weight"), _EPS)

        batch = context.batch
        angles = context.rope[batch.positions]
        cache = context.kv._replace(score_scale=self.score_scale, latent_dim=self.rank)
        if self.query_rank:
            q = project(normed(project(x, "q_a_proj"), "q_a_layernorm"), "q_b_proj")
        else:
            q = project(x, "q_proj")
        q = q.unflatten(1, (-1, self.plain_dim + self.rope_dim))
        latent, key = project(x, "kv_a_proj_with_mqa").split([self.rank, self.rope_dim], 1)
        turned = self._turned(torch.cat([q[..., self.plain_dim :], key[:, None]], dim=1), angles)
        stored = torch.cat([normed(latent, "kv_a_layernorm"), turned[:, -1]], dim=1)
        cache.kv.view(-1, stored.shape[1])[batch.slots] = stored
        up = context.weight("self_attn.kv_b_proj.weight").unflatten(0, (self.heads, -1))
        queries = q[..., : self.plain_dim], turned[:, :-1]
        out = context.ops.latent_attention(batch.attend, *queries, up, cache)
        return context.project(out.flatten(1), "self_attn.o_proj")

    def _turned(self, x: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
        cos, sin = angles[:, None].float().chunk(2, dim=2)
        low, high = (x[..., ::2], x[..., 1::2]) if self.is_interleaved else x.chunk(2, dim=2)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=2).to(x.dtype)


def _growth(rope: Mapping[str, Any]) -> float:
    """What queries and keys are multiplied by, where rope is stretched."""
    slope = rope["rope_type"] != "default" and rope.get("mscale_all_dim")
    return 1 + 0.1 * slope * math.log(max(rope["factor"], 1)) if slope else 1
