"""Checks a config's rotary embedding (RoPE), and computes its tables of angles."""

from collections.abc import Sequence
from functools import cache
from itertools import repeat
from typing import Any

import msgspec
import torch

from sidecar.errors import ConfigError
from sidecar.models.json_types import check_types
from sidecar.models.layer_config import layer_config

_ROPE_TYPES = ("default", "linear", "llama3", "longrope", "proportional", "yarn")


class RopeFields(msgspec.Struct):
    """The keys of `rope_parameters`. transformers lets values of any type through."""

    rope_type: str | None = None
    type: str | None = None
    rope_theta: float | None = None
    partial_rotary_factor: float | None = None
    factor: float | None = None
    original_max_position_embeddings: float | None = None
    attention_factor: float | None = None
    beta_fast: float | None = None
    beta_slow: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool | None = None
    low_freq_factor: float | None = None
    high_freq_factor: float | None = None
    short_factor: list[float] | None = None
    long_factor: list[float] | None = None
    mrope_section: list[int] | None = None


def check_rope_types(config: Any) -> None:
    for rope in _by_layer_type(config).values():
        check_types(rope, RopeFields, "the config's rope_parameters")


def check_rope(config: Any, turns_part: bool) -> None:
    for rope in _by_layer_type(config).values():
        if (kind := rope.get("rope_type", "default")) not in _ROPE_TYPES:
            raise ConfigError(
                f'rope type {kind!r} is not among {_ROPE_TYPES}; pass model_impl="transformers"'
            )
        if rope.get("partial_rotary_factor", 1) != 1 and not (turns_part or kind == "proportional"):
            raise ConfigError(f"partial_rotary_factor is not supported for {config.model_type}")


def usable_positions(config: Any) -> int:
    limit = config.max_position_embeddings
    for rope in _by_layer_type(config).values():
        # Past this, transformers turns all of a sequence's tokens anew, which no cache can follow.
        if rope.get("rope_type") == "longrope":
            limit = min(limit, rope["original_max_position_embeddings"])
        elif rope.get("rope_type") == "yarn" and rope.get("factor"):
            limit = max(limit, int(rope["factor"] * rope["original_max_position_embeddings"]))
    return limit


def rope_tables(
    config: Any, dims: Sequence[int], num_positions: int, like: torch.Tensor
) -> list[torch.Tensor]:
    """For each layer: cosines and then sines for each position, rounded as the trainer's are.

    `dims` has the size of each layer's heads, or 0 where nothing turns.
    """
    ropes = _by_layer_type(config)

    @cache
    def table(layer_type: str | None, dim: int) -> torch.Tensor:
        if not dim:
            return like.new_empty(num_positions, 0)
        frequencies, scale = _frequencies(config, ropes[layer_type], layer_type, dim)
        angles = torch.arange(num_positions, dtype=torch.float32)[:, None] * frequencies
        return (torch.cat([angles.cos(), angles.sin()], dim=1) * scale).to(like)

    return [*map(table, repeat(None) if None in ropes else config.layer_types, dims)]


def _frequencies(
    config: Any, rope: dict[str, Any], layer_type: str | None, dim: int
) -> tuple[torch.Tensor, float]:
    kind, width = rope["rope_type"], int(dim * rope.get("partial_rotary_factor", 1))
    if kind not in ("default", "proportional"):
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        return ROPE_INIT_FUNCTIONS[kind](layer_config(config, layer_type), layer_type=layer_type)
    span = width if kind == "default" else dim
    frequencies = 1.0 / rope["rope_theta"] ** (torch.arange(0, span, 2, dtype=torch.float32) / span)
    if kind == "proportional":  # the whole head pairs up, and its slowest pairs stand still
        frequencies[width // 2 :] = 0
        frequencies /= rope.get("factor", 1.0)
    return frequencies, 1.0


def rope_axes(config: Any, width: int) -> list[int]:
    """For M-RoPE: which of a token's three positions each of the table's columns follows."""
    if config.model_type.startswith("qwen2"):
        sections = config.rope_parameters.get("mrope_section", (16, 24, 24))
        return 2 * [axis for axis, size in enumerate(sections) for _ in range(size)]
    usual = (24, 20, 20) if config.model_type == "qwen3_vl_text" else (11, 11, 10)
    sections = config.rope_parameters.get("mrope_section", usual)  # which take turns
    return 2 * [i % 3 if i // 3 < sections[i % 3] else 0 for i in range(width // 2)]


def _by_layer_type(config: Any) -> dict[str | None, dict[str, Any]]:
    given = getattr(config, "rope_parameters", None) or {}
    kinds = {
        kind: given[kind] for kind in getattr(config, "layer_types", None) or () if given.get(kind)
    }
    return kinds or {None: given}
