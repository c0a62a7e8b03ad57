"""Builds transformers' modules on the "meta" device, and gives them the engine's weights."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from sidecar.errors import ConfigError, NotPageable

# Buffers that `from_pretrained` makes in the model's dtype, and that fail in another.
IN_MODELS_DTYPE = (".slope_rate", "_decay", ".embed_positions.weights", ".attn.bias")


def build_on_meta(config: Any, task_kind: str) -> Any:
    """Build it without `from_config`, so that no RNG and no ZeRO-3 hook takes part."""
    import transformers

    classes: Any = {
        "generate": transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        "classify": transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
        "embed": transformers.MODEL_MAPPING,
    }[task_kind]
    if task_kind == "generate" and config.get_text_config() is not config:
        with_images = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        classes = with_images if type(config) in with_images else classes
    kind = classes.get(type(config), None)
    # A multimodal model's text model, saved alone, is in no table.
    if not kind and task_kind == "generate" and config.architectures:
        named = getattr(transformers, config.architectures[0], None)
        kind = named if getattr(named, "config_class", None) is type(config) else None
    if not kind:
        raise ConfigError(f"transformers has no class to {task_kind} with {config.model_type!r}")
    with torch.device("meta"):
        return kind(copy.deepcopy(config)).eval()


def text_model(model: Any) -> Any:
    """The innermost model of transformers' that holds the token embedding."""
    embedding = model.get_input_embeddings()
    models = (each for each in model.modules() if hasattr(each, "base_model_prefix"))
    return [each for each in models if embedding in each.modules()][-1]


def drop_towers(model: Any) -> list[str]:
    """Leave a multimodal model only its text model and its head. Return the others' names."""
    if model.config.get_text_config() is model.config:
        return []
    kept = text_model(model), model.get_output_embeddings(), getattr(model, "score", None)
    return [*_drop_others("", model, {*kept} - {None, model})]


def _drop_others(path: str, module: Any, kept: set[Any]) -> Iterator[str]:
    for name, _ in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
        setattr(module, name, None)
        yield path + name
    for name, child in [*module.named_children()]:
        if kept.isdisjoint(child.modules()):
            setattr(module, name, None)
            yield f"{path}{name}."
        elif child not in kept:
            yield from _drop_others(f"{path}{name}.", child, kept)


def refusal(config: Any, reason: str) -> ConfigError:
    return ConfigError(f"model type {config.model_type!r} cannot run: {reason}")


def not_pageable(config: Any, reason: str) -> NotPageable:
    return NotPageable(f"model type {config.model_type!r} cannot run on paged KV: {reason}")


def build_with_weights(config: Any, task_kind: str, weights: Mapping[str, torch.Tensor]) -> Any:
    """A decoder without its towers. Only eager attention computes all that a config says."""
    drop_towers(model := build_on_meta(config, task_kind))
    for each in (model.config, model.config.get_text_config()):
        each._attn_implementation = "eager"
        each.output_router_logits = False  # or the forward pass adds a trainer's balancing loss
    for name, buffer in assign_weights(model, weights).named_buffers():
        if name.endswith(IN_MODELS_DTYPE):
            buffer.data = buffer.to(in_engines_dtype(weights).dtype)
    return model


def in_engines_dtype(weights: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """Any of the weights that is not kept in fp32."""
    return min(weights.values(), key=lambda each: each.itemsize)


def assign_weights(model: Any, weights: Mapping[str, torch.Tensor], prefix: str = "") -> Any:
    own = {name: weights[prefix + name] for name in model.state_dict()}
    if unset := _fill_buffers(model, model, own, "", next(iter(own.values())).device):
        raise refusal(model.config, f"transformers does not say what {unset[0]} holds")
    model.load_state_dict(own, assign=True)
    return model


def _fill_buffers(
    module: Any, model: Any, stored: Mapping[str, Any], path: str, device: torch.device
) -> list[str]:
    """As `initialize_weights` does, which meanwhile patches `torch.nn.init` for all threads.

    A module may fill those of its children too. Return the names of buffers that are still unset.
    """
    model, unset = module if hasattr(module, "_init_weights") else model, []
    for name, child in module.named_children():
        unset += _fill_buffers(child, model, stored, f"{path}{name}.", device)
    for name, buffer in [*module.named_buffers(recurse=False)]:
        blank = torch.nan if buffer.is_floating_point() else 0
        setattr(module, name, torch.full_like(buffer, blank, device=device))
        unset += [path + name] * (path + name not in stored)
    if unset:
        model._init_weights(module)  # the parameters are still on "meta"
    return [name for name in unset if module.get_buffer(name.removeprefix(path)).isnan().any()]
