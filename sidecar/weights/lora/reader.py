"""Reads a LoRA adapter in PEFT's format, and refuses what would not be computed as PEFT does."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec
import torch

from sidecar.errors import WeightUpdateError, name_some
from sidecar.weights.folder import Folder, read_tensors
from sidecar.weights.lora.config import LoraConfig
from sidecar.weights.named_tensors import check_pair, pairs_of, require_data
from sidecar.weights.names import WeightNames, unwrapped_name

ADAPTER_CONFIG = "adapter_config.json"
_FACTOR = re.compile(r"(.+)\.lora_([AB])(\.[^.]+)?\.weight")
_HARMLESS = {"use_rslora", "eva_config", "megatron_config", "runtime_config"}
_UNSUPPORTED = re.compile(
    r"use_.*|.*_config|lora_bias|modules_to_save|target_parameters"
    r"|layer_replication|alora_invocation_tokens|trainable_token_indices"
)
_KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal")  # ways to initialise
_ByModule = dict[str, str]  # our name for each module's weight


class LoraPair(NamedTuple):
    """One layer's LoRA factors: PEFT's `lora_A` and `lora_B`."""

    down: torch.Tensor  # [rank, input]
    up: torch.Tensor  # [output, rank]
    scale: float


def adapter_files(folder: Folder) -> tuple[dict[str, Any], list[tuple[str, torch.Tensor]]]:
    config = adapter_config(folder)
    file = folder.find("adapter_model.safetensors") or folder.find("adapter_model.bin")
    if file is None:
        raise folder.lacks("adapter_model.safetensors")
    return config, list(read_tensors(file))


def adapter_config(folder: Folder) -> dict[str, Any]:
    if (config := folder.read_json(ADAPTER_CONFIG)) is None:
        raise folder.lacks(ADAPTER_CONFIG)
    return config


def check_adapter_config(config: Any, is_merged: bool = False) -> LoraConfig:
    """An adapter that `is_merged` into the weights may also replace some of them."""
    if not isinstance(config, Mapping):
        raise WeightUpdateError(f"config_dict must be a dict, not {type(config).__name__}")
    if (method := config.get("peft_type") or "LORA") != "LORA":
        raise WeightUpdateError(f"of PEFT's methods only LoRA is served, not {method!s:.40}")
    harmless = _HARMLESS | {"modules_to_save"} if is_merged else _HARMLESS
    for key, value in config.items():
        is_biased = key == "bias" and value != "none"
        is_rebased = key == "init_lora_weights" and value not in _KEEP_THE_BASE
        is_variant = _UNSUPPORTED.fullmatch(str(key)[:100]) and key not in harmless
        if is_rebased or (value and (is_biased or is_variant)):
            raise WeightUpdateError(
                f"an adapter with {key}={value!r:.60} cannot be served; merge it with "
                "update_weights_from_model"
            )
    try:
        return msgspec.convert(config, LoraConfig)
    except msgspec.ValidationError as problem:
        raise WeightUpdateError(f"the adapter's config is not valid: {problem}") from None


def read_adapter(config: LoraConfig, tensors: Any, names: WeightNames) -> dict[str, LoraPair]:
    """Return the factors by the weight that they adapt. Like PEFT, skip what is no target."""
    halves = _factors_by_module(tensors)
    weights = {module: _weight_of(module, names) for module in halves}
    if len({*weights.values()}) < len(weights):
        raise WeightUpdateError("a layer is adapted twice, under two names")
    expected = _expected_modules(config, weights, names)
    targets = config.targets({*weights, *expected})
    pairs = {
        weights[module]: _pair(module, both, *targets[module])
        for module, both in halves.items()
        if module in targets
    }
    if not pairs:
        raise WeightUpdateError("the adapter has no tensors for its target_modules")
    covered = {part for name in pairs for part in names.parts_of[name]}
    wanted = (name for module, name in expected.items() if module in targets)
    if missing := [name for name in wanted if not covered.issuperset(names.parts_of[name])]:
        raise WeightUpdateError(f"the adapter lacks the factors of {name_some(missing)}")
    return pairs


def _factors_by_module(tensors: Any) -> dict[str, dict[str, torch.Tensor]]:
    halves: dict[str, dict[str, torch.Tensor]] = {}
    for item in pairs_of(tensors):
        given, tensor = check_pair(item)
        if not (found := _FACTOR.fullmatch(given)):
            raise WeightUpdateError(f"{given} is no lora_A or lora_B weight of a linear layer")
        require_data(given, tensor)
        if found[2] in (both := halves.setdefault(unwrapped_name(found[1]), {})):
            raise WeightUpdateError(f"{found[1]} has two lora_{found[2]}; send one adapter")
        both[found[2]] = tensor.detach().clone()  # an iterator may reuse its buffer
    return halves


def _weight_of(module: str, names: WeightNames) -> str:
    if (name := names.resolve(f"{module}.weight")) is None:
        raise WeightUpdateError(f"the model has no layer {module}")
    return name


def _expected_modules(config: LoraConfig, weights: _ByModule, names: WeightNames) -> _ByModule:
    """The layers that a list of targets may ask for, spelled as the adapter's own, and our names.

    A regular expression asks for none, as it may also fit layers that only we fuse or split.
    """
    if isinstance(config.target_modules, str):
        return {}
    is_bare = any(name == f"{names.backbone}{module}.weight" for module, name in weights.items())
    return {
        name.removeprefix(names.backbone * is_bare).removesuffix(".weight"): name
        for name in names.in_the_model
        if name.endswith(".weight") and ".experts." not in name
    }


def _pair(module: str, both: dict[str, torch.Tensor], rank: int, scale: float) -> LoraPair:
    if len(both) < 2:
        raise WeightUpdateError(f"{module} has only lora_{min(both)}")
    down = both["A"]
    if down.ndim != 2 or len(down) != rank:
        raise WeightUpdateError(f"{module} has a lora_A of {list(down.shape)}, and r is {rank}")
    return LoraPair(down, both["B"], scale)
