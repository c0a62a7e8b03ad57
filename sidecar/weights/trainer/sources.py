"""Walks a trainer's module, and finds how to compute each tensor that its forward pass uses."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from sidecar.errors import WeightUpdateError
from sidecar.weights.names import WRAPPER_MODULES
from sidecar.weights.trainer import peft_layers as adapters
from sidecar.weights.trainer import quantized, shards


class ModuleSources:
    """By names without wrappers, after `prefix`. `read` gives a parameter as the pass sees it."""

    def __init__(
        self,
        module: torch.nn.Module,
        prefix: str,
        read: Callable[[str, torch.Tensor], torch.Tensor],
    ) -> None:
        self.sources: dict[str, shards.TensorSource] = {}
        self.buffers: set[str] = set()  # the sources that an engine may have no use for
        self.refusals: dict[str, WeightUpdateError] = {}  # they count only within the policy
        self.configured: dict[str, Any] = {}  # the modules that have a config of transformers'
        self.adapted: set[str] = set()  # the layers that compute with a LoRA adapter
        self._read = read
        self._visit(module, prefix)

    def _visit(self, module: Any, path: str) -> None:
        dequantize = None
        try:
            if hasattr(config := vars(module).get("config"), "model_type"):
                self.configured[path] = module
                quantized.check_method(config)
            adapters.check_peft_method(module)
            if adapters.is_peft_layer(module):
                return self._visit_peft_layer(module, path)
            dequantize = quantized.dequantizer(path.removesuffix("."), module)
        except WeightUpdateError as refusal:
            self.refusals[path] = refusal
        for name, parameter in module._parameters.items():
            if parameter is not None:
                compute = partial(self._read, path + name, parameter)
                self.sources[path + name] = shards.TensorSource(
                    [parameter], compute, stored=parameter
                )
        if dequantize:
            self.sources[f"{path}weight"] = shards.TensorSource([module.weight], dequantize)
        for name, buffer in module._buffers.items():
            if buffer is not None and name not in module._non_persistent_buffers_set:
                self.buffers.add(path + name)
                compute = partial(shards.whole, path + name, buffer)
                self.sources[path + name] = shards.TensorSource([buffer], compute, stored=buffer)
        for name, child in module._modules.items():  # named_children() skips shared ones
            if child is not None:
                self._visit(child, path if name in WRAPPER_MODULES else f"{path}{name}.")

    def _visit_peft_layer(self, layer: Any, path: str) -> None:
        if (in_use := adapters.module_in_use(layer)) is not None:
            return self._visit(in_use, path)
        read = partial(self._read, path.removesuffix("."))
        if adapters.wraps_parameter(layer):
            self._visit(layer.base_layer, path)
            if base := self.sources.get(name := path + layer.parameter_name):
                self.sources[name] = adapters.merged_parameter(name, layer, base, read)
        else:
            for name, each in adapters.layer_sources(path.removesuffix("."), layer, read).items():
                self.sources[path + name] = each
        if adapters.has_adapter_in_use(layer):
            self.adapted.add(path)
