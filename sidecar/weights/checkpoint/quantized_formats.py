"""Each format's tensors for one weight, as a `Quantized`. A ValueError says what does not fit."""

import json
import math
from collections.abc import Callable, Mapping

import torch

from sidecar.kernels.matrix import CODE_BOOKS, ZERO_POINTS, Quantized, nibbles
from sidecar.weights.checkpoint.quantization_config import Quantization

Tensors = Mapping[str, torch.Tensor]  # by what follows the module's name
_AWQ_COLUMNS = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of eight columns lies in its word


def _scaled(tensors: Tensors, config: Quantization) -> Quantized:
    """Values of 8 bits, with a scale for the tensor, for each row or for each block."""
    values = _typed(tensors, "weight", config.scheme.storage)
    scales = tensors["weight_scale_inv" if "weight_scale_inv" in tensors else "weight_scale"]
    return _with_scales(values, scales, config)


def _awq(tensors: Tensors, config: Quantization) -> Quantized:
    values, zeros = (
        _fields(_typed(tensors, name, torch.int32), 4).unflatten(1, (-1, 8))[..., _AWQ_COLUMNS]
        for name in ("qweight", "qzeros")
    )
    return _with_zeros(values.flatten(1).T, tensors["scales"].T, zeros.flatten(1).T, None, config)


def _gptq(tensors: Tensors, config: Quantization) -> Quantized:
    bits, words = _bits(config), _typed(tensors, "qzeros", torch.int32)
    if config.has_lowered_zeros:  # by whole words, as a zero point of 0 borrowed from the next
        words = words + (0x11111111 if bits == 4 else 0x01010101)
    values, zeros = _fields(_typed(tensors, "qweight", torch.int32).T, bits), _fields(words, bits)
    return _with_zeros(values, tensors["scales"].T, zeros.T, tensors.get("g_idx"), config)


def _compressed_tensors(tensors: Tensors, config: Quantization) -> Quantized:
    bits, scales, zeros = _bits(config), tensors["weight_scale"], tensors.get("weight_zero_point")
    has_zeros, middle = config.scheme.form == ZERO_POINTS, 1 << bits - 1
    if "weight_packed" in tensors:
        values = _fields(_typed(tensors, "weight_packed", torch.int32), bits)
        values = values[..., : int(tensors["weight_shape"][-1])]
    elif has_zeros:
        values = (_typed(tensors, "weight", torch.int8).short() + middle).byte()
    else:
        values = _typed(tensors, "weight", config.scheme.storage)
    if not has_zeros:
        if zeros is not None and zeros.float().any():
            raise ValueError("it has zero points, and the config says symmetric")
        return _with_scales(
            _signed(values) if "weight_packed" in tensors else values, scales, config
        )
    if zeros is None:
        zeros = torch.full_like(scales, middle)
    elif zeros.dtype == torch.int32:
        zeros = _fields(zeros.mT, bits).mT[..., : values.shape[-2], :]
    else:
        zeros = zeros.short() + middle
    return _with_zeros(values, scales, zeros, tensors.get("weight_g_idx"), config)


def _mxfp4(tensors: Tensors, config: Quantization) -> Quantized:
    values = _fields(_typed(tensors, "blocks", torch.uint8), 4).flatten(-2)
    scales = _typed(tensors, "scales", torch.uint8)
    _require_shape(scales, config.scheme.shapes(values.shape)[1])
    if (scales == 255).any():
        raise ValueError("a scale is NaN")
    return Quantized(config.scheme, values, scales)


def _bitsandbytes(tensors: Tensors, config: Quantization) -> Quantized:
    if not (book := config.scheme.form):
        if "weight_format" in tensors and tensors["weight_format"].any():
            raise ValueError("its weight_format is not by rows")
        return _with_scales(_typed(tensors, "weight", torch.int8), tensors["SCB"] / 127, config)
    state = json.loads(bytes(tensors[f"weight.quant_state.bitsandbytes__{book}"].tolist()))
    if not torch.allclose(
        tensors["weight.quant_map"].float().cpu(), torch.tensor(CODE_BOOKS[book])
    ):
        raise ValueError(f"its quant_map is not {book}'s")
    scales, shape, block = tensors["weight.absmax"], state["shape"], state["blocksize"]
    if "weight.nested_absmax" in tensors:
        outer = tensors["weight.nested_absmax"].repeat_interleave(state["nested_blocksize"])
        scales = tensors["weight.nested_quant_map"][scales.int()] * outer[: len(scales)]
        scales += state["nested_offset"]
    pairs, count = tensors["weight"].flatten().view(torch.uint8), math.prod(shape)
    _require_shape(scales, (-(-count // block),))
    values = torch.stack([pairs >> 4, pairs & 15], 1).flatten()[:count].view(shape)
    group = math.gcd(block, shape[-1])  # blocks run on from one row into the next
    scales = scales.repeat_interleave(block // group)[: count // group].view(*shape[:-1], -1)
    return Quantized(config.scheme._replace(group=group), values, scales)


DECODERS: dict[str, Callable[[Tensors, Quantization], Quantized]] = {
    "fp8": _scaled,
    "modelopt": _scaled,
    "awq": _awq,
    "gptq": _gptq,
    "compressed-tensors": _compressed_tensors,
    "mxfp4": _mxfp4,
    "bitsandbytes": _bitsandbytes,
}


def _with_scales(values: torch.Tensor, scales: torch.Tensor, config: Quantization) -> Quantized:
    if values.is_floating_point() and (values.view(torch.uint8) & 127 == 127).any():
        raise ValueError("a value is NaN")
    group, scales = _for_each_row(scales, values.shape, config)
    return Quantized(config.scheme._replace(group=config.scheme.group and group), values, scales)


def _with_zeros(
    values: torch.Tensor,
    steps: torch.Tensor,
    zeros: torch.Tensor,
    groups: torch.Tensor | None,
    config: Quantization,
) -> Quantized:
    """`values` and `zeros` are unsigned. `groups` has the group of each input."""
    scheme, inputs, order = config.scheme, values.shape[-1], None
    in_turn = torch.arange(inputs, device=values.device) // (config.group or inputs)
    if groups is None or (groups == -1).all():  # compressed-tensors' mark for none
        groups = in_turn
    if scheme.is_reordered:
        groups, order = groups.sort(stable=True)
        values = values[..., order]
    if not torch.equal(groups.long(), in_turn):
        raise ValueError("its g_idx does not fit the config's group_size and desc_act or actorder")
    if not scheme.has_nibbles:
        values, zeros = _signed(values), zeros.float() - 128
    (group, steps), (_, zeros) = (_for_each_row(x, values.shape, config) for x in (steps, zeros))
    scales = torch.stack([steps, zeros], -1).flatten(-2)
    return Quantized(scheme._replace(group=group), values, scales, order)


def _for_each_row(
    scales: torch.Tensor, shape: torch.Size, config: Quantization
) -> tuple[int, torch.Tensor]:
    """A group that divides the inputs, and the scales `[..., row, group]`."""
    (*experts, rows, inputs), height, scales = shape, config.scheme.block_rows, scales.float()
    if not config.group:
        return inputs, scales.reshape(*experts, -1, 1).expand(*experts, rows, 1)
    _require_shape(scales, (*experts, -(-rows // height), -(-inputs // config.group)))
    group = math.gcd(config.group, inputs)
    scales = scales.repeat_interleave(height, -2).repeat_interleave(config.group // group, -1)
    return group, scales[..., :rows, : inputs // group]


def _fields(words: torch.Tensor, bits: int) -> torch.Tensor:
    """The unsigned fields of each word in turn along the last axis, the lowest first."""
    octets = words.flatten().contiguous().view(torch.uint8).view(*words.shape[:-1], -1)
    return nibbles(octets) if bits == 4 else octets


def _signed(octets: torch.Tensor) -> torch.Tensor:
    """Less 128."""
    return (octets ^ 128).view(torch.int8)


def _bits(config: Quantization) -> int:
    return 4 if config.scheme.has_nibbles else 8


def _typed(tensors: Tensors, name: str, dtype: torch.dtype) -> torch.Tensor:
    if tensors[name].dtype != dtype:
        raise ValueError(f"its {name} has dtype {tensors[name].dtype}, not {dtype}")
    return tensors[name]


def _require_shape(scales: torch.Tensor, shape: tuple[int, ...]) -> None:
    if scales.shape != shape:
        raise ValueError(f"its scales have shape {list(scales.shape)}, not {list(shape)}")
