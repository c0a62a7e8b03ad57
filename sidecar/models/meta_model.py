"""Builds transformers' modules on the "meta" device, and gives them the engine's weights."""

import copy
from collections.abc import Mapping
from typing import Any

import torch

from sidecar.errors import ConfigError


def build_on_meta(config: Any, task_kind: str) -> Any:
    """Build it without `from_config`, so that no RNG and no ZeRO-3 hook takes part."""
    import transformers

    classes: Any = {
        "generate": transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        "classify": transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
        "embed": transformers.MODEL_MAPPING,
    }[task_kind]
    if type(config) not in classes:
        raise ConfigError(f"transformers has no class to {task_kind} with {config.model_type!r}")
    with torch.device("meta"):
        return classes[type(config)](copy.deepcopy(config)).eval()


def assign_weights(model: Any, weights: Mapping[str, torch.Tensor], prefix: str = "") -> Any:
    own = {name: weights[prefix + name] for name in model.state_dict()}
    _fill_buffers(model, model, next(iter(own.values())).device)
    model.load_state_dict(own, assign=True)
    return model


def _fill_buffers(module: Any, model: Any, device: torch.device) -> None:
    """As `initialize_weights` does, which meanwhile patches `torch.nn.init` for all threads."""
    model = module if hasattr(module, "_init_weights") else model
    if buffers := dict(module.named_buffers(recurse=False)):
        for name, buffer in buffers.items():
            setattr(module, name, torch.empty_like(buffer, device=device))
        model._init_weights(module)  # the parameters are still on "meta"
    for child in module.children():
        _fill_buffers(child, model, device)
