"""Reads a LoRA adapter in PEFT's format, and refuses what would not be computed as PEFT does."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from sidecar.errors import ConfigError, WeightUpdateError, name_some
from sidecar.weights.checkpoint import Checkpoint, read_tensors
from sidecar.weights.incoming import check_pair, pairs_of, require_data
from sidecar.weights.names import Names

_FACTOR = re.compile(r"(.+)\.lora_([AB])(\.[^.]+)?\.weight")
_HARMLESS = {"use_rslora", "eva_config", "megatron_config", "runtime_config"}
_UNSUPPORTED = re.compile(
    r"use_.*|.*_config|lora_bias|fan_in_fan_out|modules_to_save|target_parameters"
    r"|layer_replication|alora_invocation_tokens|trainable_token_indices"
)
_KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal")  # ways to initialise


class Pair(NamedTuple):
    down: torch.Tensor  # [rank, input]
    up: torch.Tensor  # [output, rank]
    scale: float


def adapter_files(path: Any) -> tuple[dict[str, Any], list[tuple[str, torch.Tensor]]]:
    folder, config = adapter_config(path)
    file = folder.find("adapter_model.safetensors") or folder.find("adapter_model.bin")
    if file is None:
        raise ConfigError(f"{folder.path!r} has no adapter_model.safetensors")
    return config, list(read_tensors(file))


def adapter_config(path: Any) -> tuple[Checkpoint, dict[str, Any]]:
    folder = Checkpoint(path)
    if (config := folder.read_json("adapter_config.json")) is None:
        raise ConfigError(f"{folder.path!r} has no adapter_config.json")
    return folder, config


def read_adapter(config: Any, tensors: Any, names: Names) -> dict[str, Pair]:
    """By the name of the weight that each pair adapts."""
    check_adapter_config(config)
    halves: dict[str, dict[str, torch.Tensor]] = {}
    for item in pairs_of(tensors):
        given, tensor = check_pair(item)
        if not (found := _FACTOR.fullmatch(given)):
            raise WeightUpdateError(f"{given} is no lora_A or lora_B weight of a linear layer")
        require_data(given, tensor)
        if found[2] in halves.setdefault(found[1], {}):
            raise WeightUpdateError(f"{found[1]} has two lora_{found[2]}; send one adapter")
        halves[found[1]][found[2]] = tensor.detach().clone()  # an iterator may reuse its buffer
    pairs: dict[str, Pair] = {}
    for module, both in halves.items():
        if (name := names.resolve(f"{module}.weight")) is None or name in pairs:
            raise WeightUpdateError(f"the model has no layer {module}, or it is adapted twice")
        if len(both) < 2:
            raise WeightUpdateError(f"{module} has only lora_{min(both)}")
        pairs[name] = Pair(both["A"], both["B"], _scale(config, module, both["A"]))
    if not pairs:
        raise WeightUpdateError("the adapter has no tensors")
    _check_complete(config, pairs, names)
    return pairs


def check_adapter_config(config: Any) -> None:
    if not isinstance(config, Mapping):
        raise WeightUpdateError(f"config_dict must be a dict, not {type(config).__name__}")
    if (method := config.get("peft_type") or "LORA") != "LORA":
        raise WeightUpdateError(f"of PEFT's methods only LoRA is served, not {method!s:.40}")
    for key, value in config.items():
        is_biased = key == "bias" and value != "none"
        is_rebased = key == "init_lora_weights" and value not in _KEEP_THE_BASE
        is_variant = _UNSUPPORTED.fullmatch(str(key)[:100]) and key not in _HARMLESS
        if is_rebased or (value and (is_biased or is_variant)):
            raise WeightUpdateError(
                f"an adapter with {key}={value!r:.60} cannot be served; merge it with "
                "update_weights_from_model"
            )


def _scale(config: Mapping[str, Any], module: str, down: torch.Tensor) -> float:
    rank = _setting(config, "r", "rank_pattern", module)
    if down.ndim != 2 or len(down) != rank:
        raise WeightUpdateError(f"{module} has a lora_A of {list(down.shape)}, and r is {rank}")
    alpha = _setting(config, "lora_alpha", "alpha_pattern", module)
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _setting(config: Mapping[str, Any], key: str, patterns_key: str, module: str) -> float:
    patterns = config.get(patterns_key) or {}
    # PEFT reads them as regular expressions, of which a caller's could run for ever.
    if not (
        isinstance(patterns, Mapping) and all(re.fullmatch(r"[\w.]+", str(p)) for p in patterns)
    ):
        raise WeightUpdateError(f"{patterns_key} must be keyed by plain names of layers")
    matches = (value for end, value in patterns.items() if f".{module}".endswith(f".{end}"))
    value = next(matches, config.get(key))
    if isinstance(value, bool) or not (isinstance(value, int | float) and abs(value) < 2**31):
        raise WeightUpdateError(f"the adapter's config needs a number for {key}, not {value!r:.40}")
    return value


def _check_complete(config: Mapping[str, Any], pairs: Mapping[str, Pair], names: Names) -> None:
    """A config that lists its layers plainly says which tensors must be there."""
    targets = config.get("target_modules")
    is_narrowed = config.get("layers_to_transform") is not None or config.get("exclude_modules")
    if is_narrowed or not isinstance(targets, list | set | tuple):
        return
    ends = tuple(f".{each}.weight" for each in targets)
    wanted = (name for name in names.parts_of if name.endswith(ends) and ".experts." not in name)
    covered = {part for name in pairs for part in names.parts_of[name]}
    if missing := [name for name in wanted if not covered.issuperset(names.parts_of[name])]:
        raise WeightUpdateError(f"the adapter lacks the factors of {name_some(missing)}")
