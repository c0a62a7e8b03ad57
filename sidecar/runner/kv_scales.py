"""The scales of an 8-bit KV cache: read from a file, or measured whenever the weights change."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import torch

from sidecar.errors import ConfigError
from sidecar.kernels.cache import LayerCache
from sidecar.kernels.matrix import largest
from sidecar.kernels.reference.attention import attend_alone
from sidecar.models.decoder import Decoder
from sidecar.models.forward_batch import ForwardBatch
from sidecar.models.transformers_decoder import TransformersDecoder

_TRIAL_TOKENS = 128
# For what real text has beyond the trial. As the values are floats, it costs them no precision.
_HEADROOM = 16


class _CacheScales(msgspec.Struct):
    """The factors by rank and then by layer, and the format that they were measured for."""

    dtype: Literal["float8_e4m3fn", "float8_e5m2"]
    scaling_factor: dict[int, dict[int, Annotated[float, msgspec.Meta(gt=1e-30, lt=1e30)]]]


class _ScalesFile(msgspec.Struct):
    """What we read of the file at `quantization_param_path`."""

    kv_cache: _CacheScales


def read_scales(
    path: str, num_layers: int, dtype: torch.dtype, rank: int, size: int
) -> tuple[float, ...]:
    """From SGLang's file: for each rank, a factor for each layer."""
    try:
        fields = json.loads(Path(path).expanduser().read_bytes())
        found = msgspec.convert(fields, _ScalesFile, str_keys=True).kv_cache
    except (OSError, ValueError, RecursionError, msgspec.DecodeError) as problem:
        raise ConfigError(f"cannot read quantization_param_path: {problem}") from None
    if getattr(torch, found.dtype) != dtype:
        raise ConfigError(f"quantization_param_path is for {found.dtype}, not {dtype}")
    factors, layers = found.scaling_factor, range(num_layers)
    is_whole = all(sorted(each) == [*layers] for each in factors.values())
    if sorted(factors) not in ([0], [*range(size)]) or not is_whole:
        raise ConfigError(
            "quantization_param_path must have rank 0 alone, or each of tp_size's ranks, with "
            f"layers 0 to {num_layers - 1}"
        )
    return tuple(factors.get(rank, factors[0])[layer] for layer in layers)


def upload_scales(pairs: list[list[float]], device: torch.device) -> torch.Tensor:
    """`[cache, 2]`. Rows of four keep each pair aligned alike, so the kernels are compiled once."""
    rows = torch.tensor([2 * each for each in pairs], dtype=torch.float32, device="cpu")
    return rows.to(device, non_blocking=True)[:, :2]


@torch.inference_mode()
def measure_scales(
    model: Decoder | TransformersDecoder, like: torch.Tensor, dtype: torch.dtype, length: int
) -> torch.Tensor:
    """`[cache, 2]` powers of two, from a pass over fixed tokens, so the weights decide them."""
    spec = model.spec
    positions = torch.arange(min(_TRIAL_TOKENS, length), dtype=torch.int32, device=like.device)
    ids = positions.long() * 7919 % min(spec.vocab_size, 30_000)  # common tokens come first
    first: Any = getattr(spec.hf_config.get_text_config(), "bos_token_id", None)
    ids[0] = first if first in range(spec.vocab_size) else 0
    # The second page, since the first slots are those of padding.
    caches = spec.blank_caches(like, 2, _TRIAL_TOKENS)

    def attend(q: torch.Tensor, cache: LayerCache) -> torch.Tensor:
        return attend_alone(q, cache._replace(kv=cache.kv[:, 1:]))

    batch = ForwardBatch.of_one_sequence(positions, positions + _TRIAL_TOKENS, caches, attend)
    model.forward(model.embed(ids), batch)
    peaks = like.new_ones(len(spec.cache_layers), 2, dtype=torch.float32)
    for layer, cache in enumerate(caches):
        if isinstance(cache, LayerCache):
            peaks[layer] = cache.kv.abs().flatten(1).amax(1)
    peak = peaks.nan_to_num(1, 1).clamp_min(2**-20)
    return 2 ** (peak * (_HEADROOM / largest(dtype))).log2().ceil()
