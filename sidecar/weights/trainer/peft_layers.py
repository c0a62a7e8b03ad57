"""Computes a PEFT layer's weights with its adapters merged in, without changing the layer."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from sidecar.errors import WeightUpdateError
from sidecar.weights.lora.bank import MAX_RANK
from sidecar.weights.lora.reader import LoraPair
from sidecar.weights.trainer.quantized import dequantizer, is_bitsandbytes_linear
from sidecar.weights.trainer.shards import TensorSource, parameters_of

_Compute = Callable[[], torch.Tensor]
_Read = Callable[[torch.Tensor], torch.Tensor]  # a parameter, as the forward pass sees it


def is_peft_layer(module: torch.nn.Module) -> bool:
    if "peft" not in sys.modules:
        return False
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    return isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper)


def check_peft_method(module: torch.nn.Module) -> None:
    """Refuse other methods by their config: some act through hooks, which no layer shows."""
    configs = vars(module).get("peft_config") or vars(module).get("_peft_config") or {}
    for config in configs.values():
        if config.peft_type != "LORA":
            raise WeightUpdateError(
                f"of PEFT's methods only LoRA is merged, not {config.peft_type}"
            )
        if config.layer_replication:
            raise WeightUpdateError("LoRA with layer_replication is not supported")


def module_in_use(layer: Any) -> torch.nn.Module | None:
    """The copy that a `modules_to_save` wrapper calls, or None for another kind of layer."""
    from peft.utils.other import ModulesToSaveWrapper

    if not isinstance(layer, ModulesToSaveWrapper):
        return None
    active = layer.active_adapters
    if layer.disable_adapters or not active or any(a not in layer.modules_to_save for a in active):
        return layer.original_module
    return layer.modules_to_save[active[0]]


def layer_sources(name: str, layer: Any, read: _Read) -> dict[str, TensorSource]:
    """How to compute the layer's `weight` and `bias`, with its active adapters merged in."""
    adapters = _active_adapters(name, layer)
    base = layer.base_layer
    dequantize = dequantizer(name, base)
    weight = dequantize or partial(read, base.weight)
    parameters = parameters_of(layer)
    biased = [a for a in adapters if layer.lora_bias.get(a)]
    is_plain = not biased and all(
        a in layer.lora_A and a not in layer.lora_variant for a in adapters
    )
    apart = None
    if is_plain and 0 < sum(layer.r[each] for each in adapters) <= MAX_RANK:
        apart = partial(_weight_and_factors, layer, adapters, weight, read)
    merged = partial(_merged_weight, layer, adapters, weight, read)
    stored = None if dequantize or (adapters and not apart) else base.weight
    sources = {"weight": TensorSource(parameters, merged, apart, bool(dequantize), stored)}
    if getattr(base, "bias", None) is not None:
        bias = partial(_merged_bias, layer, biased, read)
        sources["bias"] = TensorSource(parameters, bias, stored=None if biased else base.bias)
    elif biased:
        raise WeightUpdateError(f"{name} has a lora_bias, and the model has no bias to take it")
    return sources


def has_adapter_in_use(layer: Any) -> bool:
    return bool(layer.merged or (layer.active_adapters and not layer.disable_adapters))


def wraps_parameter(layer: Any) -> bool:
    """PEFT adapts packed experts and routers so. Such layers nest, one for each parameter."""
    from peft.tuners import lora

    return isinstance(layer, getattr(lora, "ParamWrapper", ()))


def merged_parameter(name: str, layer: Any, base: TensorSource, read: _Read) -> TensorSource:
    adapters = _active_adapters(name, layer)

    def compute() -> torch.Tensor:
        merged = base.compute().to(torch.float32, copy=True)
        stack = merged.view(-1, *merged.shape[-2:])
        is_swapped = getattr(layer, "_did_swap_in_out_features", False)
        outputs_first = stack if merged.ndim == 2 or is_swapped else stack.mT
        for adapter in adapters:
            factors = [layer.lora_B[adapter].weight, layer.lora_A[adapter].weight]
            up, down = (read(factor).to(merged) for factor in factors)
            ups = up.unflatten(1, (-1, len(stack))).permute(2, 0, 1)
            downs = down.unflatten(0, (len(stack), -1))
            outputs_first.baddbmm_(ups, downs, alpha=layer.scaling[adapter])
        return merged

    own = [*layer.lora_A.parameters(), *layer.lora_B.parameters()]
    return TensorSource([*base.parameters, *own], compute)


def _active_adapters(name: str, layer: Any) -> list[str]:
    from peft.tuners import lora
    from transformers.pytorch_utils import Conv1D

    base = getattr(layer, "base_layer", layer)
    if wraps_parameter(layer):
        is_known = True
    elif is_bitsandbytes_linear(base):
        is_known = isinstance(layer, lora.Linear | lora.Linear4bit | lora.Linear8bitLt)
    else:
        is_lora = isinstance(layer, lora.Linear | lora.Embedding)
        plain = (torch.nn.Linear.forward, torch.nn.Embedding.forward, Conv1D.forward)
        is_known = is_lora and type(base).forward in plain
    if not is_known:
        raise WeightUpdateError(
            f"{name} is a {type(layer).__name__} of PEFT's on a {type(base).__name__}; only LoRA "
            "on plain or bitsandbytes linear layers, plain embeddings and target_parameters, and "
            "modules_to_save, can be merged"
        )
    if layer.merged and layer.disable_adapters:
        raise WeightUpdateError(f"{name} is both merged and disabled; call unmerge_adapter() first")
    if layer.merged or layer.disable_adapters:
        return []
    factors = layer.lora_embedding_A if isinstance(layer, lora.Embedding) else layer.lora_A
    adapters = [adapter for adapter in layer.active_adapters if adapter in factors]
    for adapter in adapters:
        variant = layer.lora_variant.get(adapter)
        if variant and (type(variant).__name__ != "DoraLinearVariant" or len(adapters) > 1):
            raise WeightUpdateError(
                f"{name} uses {type(variant).__name__}. Of LoRA's variants, only rsLoRA and one "
                "DoRA adapter on linear layers can be merged"
            )
    return adapters


def _merged_weight(layer: Any, adapters: list[str], base: _Compute, read: _Read) -> torch.Tensor:
    weight = base()
    if not adapters:
        return weight
    result = weight.to(torch.float32, copy=True)
    merged = result.T if getattr(layer, "is_target_conv_1d_layer", False) else result  # as in GPT-2
    for adapter in adapters:
        if adapter in layer.lora_A:
            factors = [layer.lora_B[adapter].weight, layer.lora_A[adapter].weight]
            left, right = (read(factor).to(merged) for factor in factors)
        else:
            factors = [layer.lora_embedding_A[adapter], layer.lora_embedding_B[adapter]]
            left, right = (read(factor).to(merged).T for factor in factors)
        merged.addmm_(left, right, alpha=layer.scaling[adapter])
        if adapter in layer.lora_variant:
            magnitude = read(layer.lora_magnitude_vector[adapter].weight).to(merged)
            merged *= (magnitude / merged.norm(dim=1))[:, None]
    return result


def _weight_and_factors(
    layer: Any, adapters: list[str], base: _Compute, read: _Read
) -> tuple[torch.Tensor, LoraPair]:
    """The base weight and its unmerged factors. Several adapters make one of a higher rank."""
    weight, ups, downs = base(), [], []
    for adapter in adapters:
        ups.append(read(layer.lora_B[adapter].weight).float() * layer.scaling[adapter])
        downs.append(read(layer.lora_A[adapter].weight))
    down, up = (torch.cat(downs), torch.cat(ups, dim=1)) if len(ups) > 1 else (*downs, *ups)
    return weight, LoraPair(down, up, 1.0)


def _merged_bias(layer: Any, adapters: list[str], read: _Read) -> torch.Tensor:
    bias = read(layer.base_layer.bias)
    for adapter in adapters:
        extra = read(layer.lora_B[adapter].bias).to(bias.device, torch.float32)
        bias = bias.float() + layer.scaling[adapter] * extra
    return bias
