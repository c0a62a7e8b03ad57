"""Finds the language model within a trainer's wrappers, and refuses one that we cannot compute."""

import re
from collections import defaultdict
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch.nn import Module

from sidecar.errors import ConfigError, WeightUpdateError
from sidecar.models.layout import Parameter, plain
from sidecar.models.spec import HEAD, decoder_spec, is_native
from sidecar.models.task import Task
from sidecar.weights.names import WRAPPER_MODULES
from sidecar.weights.trainer import peft_layers
from sidecar.weights.trainer.casts import decorators_dtype
from sidecar.weights.trainer.same_model import config_of, device_of, path_to_model
from sidecar.weights.trainer.shards import is_fsdp2, is_zero3, parameters_of, submodules

_LAYER = re.compile(r".*?\.layers\.\d+")
_DTYPES = (None, torch.float32, torch.bfloat16, torch.float16)


class Policy:
    """A trainer's model, with its modules under the engine's names."""

    def __init__(
        self, root: Module, dtype: torch.dtype | None = None, fp32_head: bool = False
    ) -> None:
        if not isinstance(root, Module):
            raise ConfigError(f"expected a torch.nn.Module, not {type(root).__name__}")
        if dtype not in _DTYPES:
            raise ConfigError(f"dtype must be one of {_DTYPES}, not {dtype!r}")
        wrappers = path_to_model(root)
        self.model: Any = wrappers[-1]
        self.dtype = dtype
        self.modules: dict[str, Any] = {}  # of several with one name, the outermost
        self._name_modules("", self.model)
        self._check(wrappers)
        self.part("lm_head")
        config = config_of(self.model)
        if fp32_head:
            config.enable_fp32_lm_head = True
        self.spec = replace(decoder_spec(config, Task("generate")), vision=None)
        steps = self.spec.root.split(".")
        backbone = [self.part(".".join(steps[: depth + 1])) for depth in range(len(steps))]
        self.outer = [*wrappers, *backbone]  # whose calls enclose the whole pass
        # Now, as accelerate has put it into a `forward` that we are about to replace.
        self.autocast = next(filter(None, map(decorators_dtype, wrappers)), None)
        self.device = device_of(next(self.model.parameters()))

    def part(self, name: str) -> Module:
        if name not in self.modules:
            raise ConfigError(f"the model has no {name}, so it is not the engine's architecture")
        return self.modules[name]

    @cached_property
    def layouts(self) -> dict[str, list[Parameter]]:
        """The engine's parameters by their part: the embedding, a layer, the norm or the head."""
        layout, parts = self.spec.layout, defaultdict(list)
        for each in layout.parameters:
            layer = _LAYER.match(each.name)
            parts[layer[0] if layer else each.name.removesuffix(".weight")].append(each)
        return parts | {
            "lm_head": [plain(HEAD, *layout.shapes[HEAD], is_fp32=self.spec.has_fp32_head)]
        }

    @cached_property
    def is_sharded(self) -> bool:
        modules, parameters = submodules(self.model), parameters_of(self.model)
        return any(map(is_fsdp2, modules)) or any(map(is_zero3, parameters))

    @cached_property
    def adapted_kinds(self) -> set[str]:
        """Such as "q_proj", if it computes with an unmerged LoRA adapter in any layer."""
        return {
            name.rpartition(".")[2]
            for name, module in self.modules.items()
            if "lora_A" in module._modules and not module.merged and not module.disable_adapters
            if any(adapter in module.lora_A for adapter in module.active_adapters)
        }

    def _name_modules(self, path: str, module: Module) -> None:
        self.modules.setdefault(path.removesuffix("."), module)
        for name, child in module._modules.items():
            if child is not None:
                self._name_modules(path if name in WRAPPER_MODULES else f"{path}{name}.", child)

    def _check(self, wrappers: list[Module]) -> None:
        config, kind = self.model.config, type(self.model)
        is_known = any(each.__module__.startswith("transformers.models.") for each in kind.__mro__)
        if not (is_known and is_native(config)):
            raise ConfigError(f"a {kind.__name__} does not run on the engine's own layers")
        if getattr(config, "quantization_config", None):
            raise ConfigError("the model is quantized, and the training pass takes plain weights")
        if len({*map(device_of, parameters_of(self.model))}) > 1:
            raise ConfigError("the model lies on several devices, and the training pass takes one")
        for name, module in [*(("", each) for each in wrappers), *self.modules.items()]:
            _check_module(name, module)


def _check_module(name: str, module: Any) -> None:
    own = vars(module)
    rate = own["p"] if isinstance(module, torch.nn.Dropout) else own.get("attention_dropout")
    if module.training and (rate or own.get("jitter_noise")):
        raise ConfigError(
            f"{name} has dropout or noise, and the engine samples without it; set it to 0"
        )
    if own.get("lora_variant"):
        raise ConfigError(f"{name} has a variant of LoRA, and the training pass takes plain LoRA")
    if type(module).__name__ == "FullyShardedDataParallel":
        raise ConfigError("the training pass takes FSDP2, and not FSDP1")
    try:
        peft_layers.check_peft_method(module)
    except WeightUpdateError as problem:
        raise ConfigError(str(problem)) from None
