"""Reads a config in which some fields, such as the head size, differ from layer to layer."""

from typing import Any


def varying_fields(config: Any) -> set[str]:
    return {*(getattr(config, "per_layer_attributes", None) or ())}


def layer_config(config: Any, layer: int | str | None) -> Any:
    """As one layer sees it, or the layers of one type."""
    return config.per_layer_config[layer] if varying_fields(config) else config
