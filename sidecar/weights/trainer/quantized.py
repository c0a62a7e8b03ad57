"""Dequantizes a trainer's bitsandbytes layers. Other quantized modules are refused."""

import copy
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from sidecar.errors import WeightUpdateError
from sidecar.weights.trainer import shards

_ONLY_BITSANDBYTES = "of quantized models, only bitsandbytes' 4-bit and 8-bit linear layers sync"
# What GPTQ, AWQ, HQQ, compressed-tensors and FP8 layers hold, instead of a weight or beside it.
_PACKED_NAMES = ("qweight", "W_q", "weight_packed", "weight_scale", "weight_scale_inv")


def is_bitsandbytes_linear(layer: torch.nn.Module) -> bool:
    if "bitsandbytes" not in sys.modules:
        return False
    from bitsandbytes.nn import Linear4bit, Linear8bitLt

    return type(layer).forward in (Linear4bit.forward, Linear8bitLt.forward)


def dequantizer(name: str, layer: Any) -> Callable[[], torch.Tensor] | None:
    """How to compute the layer's weight into new memory, or None if it is not quantized."""
    if not is_bitsandbytes_linear(layer):
        _refuse_other_kinds(name, layer)
        return None
    weight, described = layer.weight, f"{name} is a {type(layer).__name__} of bitsandbytes"
    if shards.is_shard(weight):
        raise WeightUpdateError(f"{described}, which cannot be synced under FSDP2 or ZeRO-3")
    if not hasattr(layer, "state"):
        # Wrappers that replace the parameter lose its state, so the layer has it too.
        state = getattr(weight, "quant_state", None) or layer.quant_state
        num_bytes, compute = (layer.in_features * layer.out_features + 1) // 2, _from_4bit
    elif layer.state.has_fp16_weights:
        return None
    else:
        # The first forward pass moves the scales from the parameter to the layer.
        scales = getattr(weight, "SCB", None)
        state = layer.state.SCB if scales is None else scales
        num_bytes, compute = layer.in_features * layer.out_features, _from_8bit
    if state is None or weight.is_meta:
        raise WeightUpdateError(f"{described} that holds no quantized data; move it to its device")
    if weight.nbytes != num_bytes or weight.untyped_storage().nbytes() < num_bytes:
        raise WeightUpdateError(
            f"{described} whose packed weight is not {num_bytes} bytes: it is a shard (FSDP), or "
            "was cast to another dtype"
        )
    return partial(compute, weight, state)


def check_method(config: Any) -> None:
    """Some methods quantize within the forward pass, where no tensor shows it."""
    if settings := getattr(config, "quantization_config", None):
        method = (settings if isinstance(settings, dict) else vars(settings)).get("quant_method")
        if method not in ("bitsandbytes", "gguf"):  # a dequantized GGUF model keeps the label
            named = getattr(method, "value", method)
            raise WeightUpdateError(f"the model is quantized by {named}; {_ONLY_BITSANDBYTES}")


def _refuse_other_kinds(name: str, layer: torch.nn.Module) -> None:
    held = layer._parameters | layer._buffers
    weight = getattr(held.get("weight"), "_local_tensor", held.get("weight"))  # within a DTensor
    if any(each in held for each in _PACKED_NAMES):
        raise WeightUpdateError(f"{name} is a {type(layer).__name__}; {_ONLY_BITSANDBYTES}")
    if weight is None:
        return
    # Such a subclass reports the dtype and shape of the floats that it stands for.
    is_wrapper = type(weight).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if is_wrapper or type(weight).__module__.startswith("bitsandbytes"):
        raise WeightUpdateError(
            f"{name} is a {type(layer).__name__} whose weight is a {type(weight).__name__}; "
            f"{_ONLY_BITSANDBYTES}"
        )


def _from_4bit(weight: torch.Tensor, state: Any) -> torch.Tensor:
    from bitsandbytes import functional

    packed = weight.data
    if getattr(state, "packing_format_for_cpu", False):
        # Inference on some CPUs reorders the layer. The way back changes the state that it is
        # given, and leaves the scales transposed, or quantizes them anew.
        state = copy.copy(state)
        state.absmax, state.original_nested = state.absmax.T.flatten().float(), False
        packed, state = functional._convert_weight_packed_for_cpu_inverse(packed, state)
    return functional.dequantize_4bit(packed.reshape(-1, 1), state).view(state.shape)


def _from_8bit(weight: torch.Tensor, state: Any) -> torch.Tensor:
    from bitsandbytes import functional

    return functional.int8_vectorwise_dequant(weight.data, state.to(weight.device))
