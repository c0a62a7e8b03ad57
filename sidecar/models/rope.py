"""Checks a config's rotary embedding (RoPE), and computes its tables of angles."""

from typing import Any

import msgspec
import torch

from sidecar.errors import ConfigError
from sidecar.models.json_types import check_types

_ROPE_TYPES = ("default", "linear", "llama3", "longrope", "yarn")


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
        if (kind := rope["rope_type"]) not in _ROPE_TYPES:
            raise ConfigError(f"rope type {kind!r} is not supported; use {_ROPE_TYPES}")
        if rope.get("partial_rotary_factor", 1) != 1 and not turns_part:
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
    config: Any, head_dim: int, num_positions: int, like: torch.Tensor
) -> list[torch.Tensor]:
    """For each layer: cosines and then sines for each position, rounded as the trainer's are."""
    tables = {}
    for layer_type, rope in _by_layer_type(config).items():
        if rope["rope_type"] == "default":
            width = int(head_dim * rope.get("partial_rotary_factor", 1))
            exponents = torch.arange(0, width, 2, dtype=torch.float32) / width
            frequencies, scale = 1.0 / rope["rope_theta"] ** exponents, 1.0
        else:
            from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

            compute = ROPE_INIT_FUNCTIONS[rope["rope_type"]]
            frequencies, scale = compute(config, layer_type=layer_type)
        angles = torch.arange(num_positions, dtype=torch.float32)[:, None] * frequencies
        tables[layer_type] = (torch.cat([angles.cos(), angles.sin()], dim=1) * scale).to(like)
    if None in tables:
        return [tables[None]] * config.num_hidden_layers
    return [tables[kind] for kind in config.layer_types]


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
