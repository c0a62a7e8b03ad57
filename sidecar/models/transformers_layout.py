"""The parameters of transformers' own class for a decoder, under the names that they come by."""

import re
from dataclasses import dataclass, field
from typing import Any

import torch

from sidecar.models.layout import (
    NUMBERED_EXPERTS,
    Layout,
    Parameter,
    Renames,
    packed_experts,
    plain,
)
from sidecar.models.meta_model import (
    IN_MODELS_DTYPE,
    build_on_meta,
    drop_towers,
    refusal,
    text_model,
)
from sidecar.models.renames import transformers_renames
from sidecar.models.spec import CLASSIFIER, HEAD
from sidecar.models.task import Task


@dataclass(frozen=True)
class TransformersLayout(Layout):
    """A layout with the model that it was read from, which has no towers and no weights."""

    meta_model: Any = field(kw_only=True, repr=False)


def transformers_layout(config: Any, task: Task) -> TransformersLayout:
    """Refuse a model that no update could carry."""
    meta_model = build_on_meta(config, task.kind)
    backbone = meta_model.base_model_prefix
    towers = [name.removeprefix(f"{backbone}.") for name in drop_towers(meta_model)]
    first_names = {id(each): name for name, each in meta_model.named_parameters()}
    every = meta_model.named_parameters(remove_duplicate=False)
    owners = {name: first_names[id(each)] for name, each in every}
    shapes = {name: tuple(each.shape) for name, each in meta_model.named_parameters()}
    _check_tensors(meta_model, task, owners)
    parameters = [
        _as_experts(name, shapes)
        or plain(name, *shapes[name], is_fp32=_stays_in_fp32(name, meta_model))
        for name in shapes
    ]
    parameters += [
        plain(
            name,
            *each.shape,
            is_fp32=each.dtype == torch.float32 and not name.endswith(IN_MODELS_DTYPE),
        )
        for name, each in meta_model.state_dict().items()
        if name not in owners  # a buffer that checkpoints have, such as a router's bias
    ]
    aliases = {name: owner for name, owner in owners.items() if name != owner}
    if len(set(aliases.values())) < len(aliases):
        raise refusal(config, "it ties more than two names to one tensor")
    unused = (*towers, *_unread(meta_model), *[HEAD] * (task.kind != "generate"))
    renames = _renames(meta_model)
    return TransformersLayout(parameters, aliases, backbone, unused, renames, meta_model=meta_model)


def _unread(meta_model: Any) -> list[str]:
    """Gemma 4's checkpoints have keys and values for the layers that share another's."""
    decoder = text_model(meta_model)
    path = next(name for name, each in meta_model.named_modules() if each is decoder)
    names = getattr(decoder, "_keys_to_ignore_on_load_unexpected", None) or ()
    return [f"{path}.{name}".removeprefix(f"{meta_model.base_model_prefix}.") for name in names]


def _check_tensors(meta_model: Any, task: Task, parameters: dict[str, Any]) -> None:
    config = meta_model.config
    for name, tensor in meta_model.state_dict().items():
        if not tensor.is_floating_point():
            raise refusal(config, f"{name} holds no floats, so no update would carry it")
    head = {name for name in parameters if not name.startswith(f"{meta_model.base_model_prefix}.")}
    if task.kind == "classify" and head != {CLASSIFIER}:
        raise refusal(config, f"its classifier is more than {CLASSIFIER}")


def _stays_in_fp32(name: str, meta_model: Any) -> bool:
    """As `from_pretrained` keeps some routers: rounded, they would choose other experts."""
    patterns = getattr(meta_model, "_keep_in_fp32_modules_strict", None) or ()
    return any(re.search(pattern.replace("*", ".*"), name) for pattern in patterns)


def _as_experts(name: str, shapes: dict[str, tuple[int, ...]]) -> Parameter | None:
    """Checkpoints have a tensor for each expert."""
    block = name.rpartition(".")[0]
    if f"{block}.up_proj" in shapes and block.endswith(".experts") and len(shapes[name]) == 3:
        kind, (count, *shape) = name.rpartition(".")[2], shapes[name]  # these are not fused
        parts = {f"{block}.{i}.{kind}.weight": (*shape,) for i in range(count)}
        return Parameter(name, parts, is_projection=True, num_experts=count)
    match shapes.get(f"{block}.gate_up_proj"), shapes.get(f"{block}.down_proj"):
        case (count, doubled, hidden), down if down == (count, hidden, doubled // 2):
            packed = packed_experts(block, count, hidden, doubled // 2)
            return next((each for each in packed if each.name == name), None)
    return None


def _renames(meta_model: Any) -> Renames:
    configs = meta_model.config, meta_model.config.get_text_config()
    keys = type(meta_model).__name__, *(each.model_type for each in configs)
    return transformers_renames(*keys) + NUMBERED_EXPERTS
