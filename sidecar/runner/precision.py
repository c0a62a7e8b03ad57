"""Checks the arguments that quantize the weights and the KV cache."""

from typing import NamedTuple

import torch

from sidecar.config import EngineConfig
from sidecar.errors import ConfigError
from sidecar.kernels import chip
from sidecar.kernels.matrix import Scheme
from sidecar.kv_cache.layout import Latent
from sidecar.models.encoder import EncoderSpec
from sidecar.models.hf_config import Spec
from sidecar.runner.kv_scales import read_scales

_FP8, _INT8 = torch.float8_e4m3fn, torch.int8
_QUANTIZATIONS = {"fp8": Scheme(_FP8, True), "w8a8_int8": Scheme(_INT8, True)}
_TORCHAO_CONFIGS = {
    "int8wo": Scheme(_INT8),
    "int8dq": Scheme(_INT8, True),
    "fp8wo": Scheme(_FP8),
    "fp8dq-per_row": Scheme(_FP8, True),
    **{f"int4wo-{group}": Scheme(torch.uint8, group=group) for group in (32, 64, 128, 256)},
}
_KV_DTYPES = {"fp8_e4m3": _FP8, "fp8_e5m2": torch.float8_e5m2}


class Precision(NamedTuple):
    """The formats in which the weights and the KV cache are stored."""

    scheme: Scheme | None  # of the layers' projections
    kv_dtype: torch.dtype
    kv_scales: tuple[float, ...] | None  # for each layer, if they are not to be measured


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
    config: EngineConfig, spec: Spec, device: torch.device, dtype: torch.dtype, rank: int
) -> Precision:
    scheme = weight_scheme(config)
    capability = chip.of(device).capability  # 0 on the CPU
    if scheme == Scheme(_INT8, True) and 0 < capability < 80:
        raise ConfigError('int8 inputs need Ampere or later; use torchao_config="int8wo"')
    if scheme and scheme.storage == _FP8 and 0 < capability < 89:
        raise ConfigError('fp8 weights need Ada, Hopper or later; use quantization="w8a8_int8"')
    if config.kv_cache_dtype == "auto":
        return Precision(scheme, dtype, None)
    if isinstance(spec, EncoderSpec) or config.attention_backend == "flashinfer":
        raise ConfigError("kv_cache_dtype goes with neither an encoder nor FlashInfer")
    if not spec.kv_shapes:
        raise ConfigError("this model keeps no keys and values in pages; leave kv_cache_dtype out")
    if any(isinstance(each, Latent) for each in spec.cache_specs):
        raise ConfigError("a cache of latents has the engine's dtype; leave kv_cache_dtype out")
    kv_dtype, path = _KV_DTYPES[config.kv_cache_dtype], config.quantization_param_path
    scales = read_scales(path, spec.num_layers, kv_dtype, rank, config.tp_size) if path else None
    return Precision(scheme, kv_dtype, scales)
