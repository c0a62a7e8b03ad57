"""Applies `json_model_override_args` to a config. Each key takes effect, or is refused by name."""

import dataclasses
import re
from typing import Any

from sidecar.errors import ConfigError, suggest
from sidecar.models.hf_config import parse_config
from sidecar.models.rope import RopeFields

_SUB_CONFIGS = ("text_config", "vision_config")
_WHOLE_ROPE = ("rope_parameters", "rope_scaling")
_ROPE_KEYS = (*_WHOLE_ROPE, "rope_theta", "partial_rotary_factor")
# The engine reads these from the file's top level, whatever transformers makes of them.
_OURS = ("model_type", "dtype", "quantization_config", "auto_map", "eos_token_id")
_UNDECLARED = {"head_dim", "is_causal", "pad_token_id"}  # by many classes, whose models read them
# Trainers set these for all families alike, and inference drops nothing out.
_DROPOUT = re.compile(r"\w+_(dropout|pdrop)")


def with_overrides(fields: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    if not overrides:
        return fields
    overrides = {"dtype" if key == "torch_dtype" else key: each for key, each in overrides.items()}
    if not fields.get("text_config") and isinstance(overrides.get("text_config"), dict):
        overrides |= overrides.pop("text_config")  # older files have its keys at their top level
    if fields.get("text_config") and (ropes := overrides.keys() & _ROPE_KEYS):
        raise _misplaced(min(ropes))  # transformers would fail on it, with another key's name
    merged = _merged(fields, overrides)
    _check(parse_config(merged), fields, overrides)
    return merged


def _merged(fields: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    merged = fields | overrides
    for key in _SUB_CONFIGS:
        if isinstance(fields.get(key), dict) and isinstance(overrides.get(key), dict):
            merged[key] = _merged(fields[key], overrides[key])
    if "rope_parameters" in overrides and "rope_scaling" not in overrides:
        merged.pop("rope_scaling", None)  # transformers would prefer it
    if "rope_parameters" in overrides and not merged.get("rope_theta"):
        _require_base(fields.get("rope_parameters"), overrides["rope_parameters"])
    return merged


def _require_base(old: Any, new: Any) -> None:
    """transformers would fall back on a default."""
    if isinstance(old, dict):
        new = new if isinstance(new, dict) else {}
        if "rope_theta" in old and "rope_theta" not in new:
            raise _refusal("rope_parameters", "give the whole rope, with its rope_theta")
        for layer_type, rope in old.items():
            _require_base(rope, new.get(layer_type))


def _check(config: Any, fields: dict[str, Any], overrides: dict[str, Any]) -> None:
    """`config` is what transformers has made of both."""
    text = config.get_text_config()
    for key, value in overrides.items():
        if key in _OURS or _DROPOUT.fullmatch(str(key)):
            continue
        if key in config.sub_configs and isinstance(value, dict):
            _check(getattr(config, key), fields.get(key) or {}, value)
            continue
        owner = text if key in _keys(text) and key not in _keys(config) else config
        if owner is not config and fields.get("text_config"):
            raise _misplaced(key)
        if key not in _keys(owner) and key not in fields:
            known = sorted({*_keys(config), *_keys(text), *fields, *_OURS})
            raise _refusal(key, f"{config.model_type} has no such key{suggest(key, known)}")
        if key in _ROPE_KEYS and hasattr(owner, "rope_parameters"):
            stated = value if key in _WHOLE_ROPE else {key: value}
            own = fields.get("rope_parameters") or fields.get("rope_scaling") or ()
            known = [*RopeFields.__struct_fields__, *own]
            _check_rope(key, stated or {"rope_type": "default"}, owner.rope_parameters, known)
            continue
        # A key of the file's that is gone was an old spelling, which transformers has read.
        read = getattr(owner, key, value if key in fields else None)
        if isinstance(value, int | float | str) and read != value:
            raise _refusal(key, f"the rest of the config makes it {read!r:.60}")


def _check_rope(key: str, stated: dict[str, Any], read: dict[str, Any], known: list[str]) -> None:
    for name, value in stated.items():
        if isinstance(value, dict) and name in read:  # one type of layer
            _check_rope(key, value, read[name], known)
            continue
        rope = read.get("full_attention", read)
        if name not in known:
            raise _refusal(key, f"a rope has no {name!r:.60}{suggest(name, known)}")
        is_unscaled = name == "factor" and rope.get("rope_type") == "default"
        if is_unscaled or (name != "type" and rope.get(name) != value):
            raise _refusal(key, f"its {name} would have no effect, as the rope is {rope}")


def _keys(config: Any) -> set[str]:
    keys = {each.name for each in dataclasses.fields(config)} | {*config.attribute_map}
    keys |= {"num_labels", *(_ROPE_KEYS if "rope_parameters" in keys else ())}
    return keys | _UNDECLARED if config.get_text_config() is config else keys


def _misplaced(key: str) -> ConfigError:
    return _refusal(key, f'the model reads it from {{"text_config": {{"{key}": ...}}}}')


def _refusal(key: str, reason: str) -> ConfigError:
    return ConfigError(f"json_model_override_args has {key!r:.60}: {reason}")
