"""Reads how an engine quantized, from the record that its replies carry."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec
import torch

from sidecar.errors import ConfigError
from sidecar.kernels.matrix import Scheme
from sidecar.models.spec import ModelSpec
from sidecar.protocol.replies import PrecisionInfo
from sidecar.runner.precision import KV_DTYPES, SCHEMES, check_cache, check_weights, schemes_for

_OPT_OUT = "pass precision={} to compute without quantization, and correct for the gap"


class Quantization(NamedTuple):
    """What the training pass quantizes on its way forward."""

    schemes: dict[str, Scheme]  # by parameter
    kv_dtype: torch.dtype | None
    kv_scales: list[list[float]]  # of keys and of values, for each cache


def obstacle_to_following(info: PrecisionInfo) -> str | None:
    if info.get("weights") == "checkpoint":
        return "the engine's weights are those of a quantized checkpoint"
    return "each of the engine's ranks quantizes its own piece" if "tp_size" in info else None


def precision_of(records: Iterable[Any]) -> PrecisionInfo:
    """The one of all rollouts. Only the latest scales of KV can be those of the model's weights."""
    infos = [*map(_checked, records)]
    if len({(each.get("weights"), each.get("kv_cache_dtype")) for each in infos}) > 1:
        raise ConfigError("the rollouts come from engines of several precisions; pass precision")
    return max(infos, key=lambda each: each.get("scaled_at", 0), default=PrecisionInfo())


def read_precision(record: Any, spec: ModelSpec, device: torch.device) -> Quantization:
    if obstacle := obstacle_to_following(info := _checked(record)):
        raise ConfigError(f"{obstacle}, which the training pass cannot follow; {_OPT_OUT}")
    scheme, kv_dtype = _named(SCHEMES, info, "weights"), _named(KV_DTYPES, info, "kv_cache_dtype")
    scales, count = info.get("kv_scales", []), len(spec.cache_layers)
    if kv_dtype and not scales:
        raise ConfigError("precision has no kv_scales yet; take it from the engine after a rollout")
    is_valid = all(len(pair) == 2 and all(1e-30 < x < 1e30 for x in pair) for pair in scales)
    if kv_dtype and not (is_valid and len(scales) == count):
        raise ConfigError(
            f"precision's kv_scales are not {count} pairs of positive numbers, as this model "
            f"needs; for another model than the engine's, {_OPT_OUT}"
        )
    if kv_dtype:
        check_cache(spec)
    if scheme:
        check_weights(scheme, device)
    return Quantization(schemes_for(scheme, spec.layout) if scheme else {}, kv_dtype, scales)


def _checked(record: Any) -> PrecisionInfo:
    try:
        info = msgspec.convert(record, PrecisionInfo)
    except msgspec.ValidationError as problem:
        raise ConfigError(f"precision is not what an engine reports: {problem}") from None
    if unknown := record.keys() - info.keys():
        raise ConfigError(f"precision has the unknown key {unknown.pop()!r:.40}")
    return info


def _named(table: dict[str, Any], info: Any, key: str) -> Any:
    if key in info and info[key] not in table:
        raise ConfigError(f"precision's {key} is {info[key]!r:.40}, not one of {', '.join(table)}")
    return table.get(info.get(key))
