"""Decides how the weights and the KV cache are quantized, by the arguments and the checkpoint."""

import math
from collections.abc import Collection
from typing import NamedTuple

import torch

from sidecar.config import EngineConfig
from sidecar.errors import ConfigError
from sidecar.kernels import chip
from sidecar.kernels.matrix import SHORTEST_GROUP, Scheme
from sidecar.kv_cache.layout import Latent
from sidecar.models.encoder import EncoderSpec
from sidecar.models.hf_config import Spec
from sidecar.models.layout import Layout
from sidecar.models.sharding import Sharding
from sidecar.models.spec import DecoderShape
from sidecar.protocol.replies import PrecisionInfo
from sidecar.runner.kv_scales import read_scales
from sidecar.weights.checkpoint.quantization_config import PACKED, Quantization, read_quantization

_FP8, _INT8 = torch.float8_e4m3fn, torch.int8
_QUANTIZATIONS = {"fp8": Scheme(_FP8, True), "w8a8_int8": Scheme(_INT8, True)}
_TORCHAO_CONFIGS = {
    "int8wo": Scheme(_INT8),
    "int8dq": Scheme(_INT8, True),
    "fp8wo": Scheme(_FP8),
    "fp8dq-per_row": Scheme(_FP8, True),
    **{f"int4wo-{group}": Scheme(torch.uint8, group=group) for group in (32, 64, 128, 256)},
}
SCHEMES = _QUANTIZATIONS | _TORCHAO_CONFIGS
KV_DTYPES = {"fp8_e4m3": _FP8, "fp8_e5m2": torch.float8_e5m2}


class Precision(NamedTuple):
    """The formats in which the weights and the KV cache are stored."""

    schemes: dict[str, Scheme]  # of the parameters that are quantized
    kv_dtype: torch.dtype
    kv_scales: tuple[float, ...] | None  # for each layer, if they are not to be measured
    info: PrecisionInfo  # without the scales


def weight_scheme(config: EngineConfig) -> Scheme | None:
    if not (name := config.torchao_config):
        return _QUANTIZATIONS.get(config.quantization or "")
    if name not in _TORCHAO_CONFIGS:
        why = "; it would make a token's result depend on its batch" * ("per_tensor" in name)
        raise ConfigError(
            f"torchao_config {name!r:.40} is not one of {', '.join(_TORCHAO_CONFIGS)}{why}"
        )
    return _TORCHAO_CONFIGS[name]


def resolve_precision(
    config: EngineConfig,
    spec: Spec,
    device: torch.device,
    dtype: torch.dtype,
    rank: int,
    sharding: Sharding | None,
) -> Precision:
    layout, scheme = sharding.own if sharding else spec.layout, weight_scheme(config)
    if published := read_quantization(getattr(spec.hf_config, "quantization_config", None)):
        scheme = _of_checkpoint(published, config)
        schemes = _as_published(scheme, getattr(spec.hf_config, PACKED, ()), spec.layout, layout)
    else:
        schemes = schemes_for(scheme, layout) if scheme else {}
    if scheme and schemes:
        check_weights(scheme, device, "load another checkpoint" if published else "")
    name = "checkpoint" if published else config.quantization or config.torchao_config
    info = PrecisionInfo(weights=name) if name and schemes else PrecisionInfo()
    if config.kv_cache_dtype != "auto":
        info["kv_cache_dtype"] = config.kv_cache_dtype
    if info and config.tp_size > 1:
        info["tp_size"] = config.tp_size
    if config.kv_cache_dtype == "auto":
        return Precision(schemes, dtype, None, info)
    if isinstance(spec, EncoderSpec) or config.attention_backend == "flashinfer":
        raise ConfigError("kv_cache_dtype goes with neither an encoder nor FlashInfer")
    check_cache(spec)
    kv_dtype, path = KV_DTYPES[config.kv_cache_dtype], config.quantization_param_path
    scales = read_scales(path, spec.num_layers, kv_dtype, rank, config.tp_size) if path else None
    return Precision(schemes, kv_dtype, scales, info)


def check_weights(scheme: Scheme, device: torch.device, instead: str = "") -> None:
    capability = chip.of(device).capability  # 0 on the CPU
    if scheme == Scheme(_INT8, True) and 0 < capability < 80:
        instead = instead or 'use torchao_config="int8wo"'
        raise ConfigError(f"int8 inputs need Ampere or later; {instead}")
    if scheme.storage == _FP8 and 0 < capability < 89:
        instead = instead or 'use quantization="w8a8_int8"'
        raise ConfigError(f"fp8 weights need Ada, Hopper or later; {instead}")


def check_cache(spec: DecoderShape) -> None:
    """For 8 bits."""
    if not spec.kv_shapes:
        raise ConfigError("this model keeps no keys and values in pages; leave kv_cache_dtype out")
    if any(isinstance(each, Latent) for each in spec.cache_specs):
        raise ConfigError("a cache of latents has the engine's dtype; leave kv_cache_dtype out")


def schemes_for(scheme: Scheme, layout: Layout) -> dict[str, Scheme]:
    projections = [each for each in layout.parameters if each.is_projection]
    for each in projections:
        if each.shape[-1] % (group := scheme.group or 2 - scheme.quantizes_inputs):
            raise ConfigError(
                f"{each.name} has {each.shape[-1]} inputs, which make no whole groups of {group}"
            )
    return {each.name: scheme for each in projections}


def _of_checkpoint(published: Quantization, config: EngineConfig) -> Scheme:
    """`quantization` may ask for 8-bit inputs, or as in SGLang name a checkpoint in block FP8."""
    scheme, asked = published.scheme, _QUANTIZATIONS.get(config.quantization or "")
    if asked and asked.storage == scheme.storage and not scheme.group:
        return asked
    if config.torchao_config or (asked and not asked.storage == scheme.storage == _FP8):
        argument = "quantization" if asked else "torchao_config"
        raise ConfigError(
            f"the checkpoint is quantized by {published.method}; leave {argument} out"
        )
    return scheme


def _as_published(
    scheme: Scheme, packed: Collection[str], whole: Layout, own: Layout
) -> dict[str, Scheme]:
    """A group that does not divide a rank's inputs is held as several, with the same scales."""
    schemes, least = {}, SHORTEST_GROUP if scheme.group else 2
    for parameter, shard in zip(whole.parameters, own.parameters, strict=True):
        if parameter.name not in packed:
            continue
        inputs, own_inputs = (x.shape[-2 if x.is_transposed else -1] for x in (parameter, shard))
        if inputs % least:  # such a rare width is dequantized
            continue
        if scheme.is_reordered and own is not whole:
            raise ConfigError(
                "tp_size must be 1 for a checkpoint in activation order (desc_act, actorder), "
                "whose groups span the ranks"
            )
        if own_inputs % least:
            raise ConfigError(
                f"tp_size leaves each rank {own_inputs} inputs of {parameter.name}, and its "
                f"quantized weights need a multiple of {least}"
            )
        group = scheme.group and math.gcd(scheme.group, own_inputs)
        schemes[parameter.name] = scheme._replace(group=group)
    return schemes
