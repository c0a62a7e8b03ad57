"""Reads the tensors that a trainer's module computes with, under names without its wrappers."""

from collections import deque
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from sidecar.errors import WeightUpdateError
from sidecar.memory.residency import WEIGHTS
from sidecar.weights.lora.unmerged import named_factors
from sidecar.weights.named_tensors import drain_on_error
from sidecar.weights.names import unwrapped_name
from sidecar.weights.rounding import Rounding
from sidecar.weights.trainer import peft_layers as adapters
from sidecar.weights.trainer import quantized, shards
from sidecar.weights.trainer.autocast_watch import is_model
from sidecar.weights.trainer.casts import TrainerCasts

PASSES_PER_UPDATE = 2  # one to check and one to write


class ModuleTensors:
    """A module's tensors. Its gathers depend on it alone, so a rank with no engine can join."""

    def __init__(self, module: torch.nn.Module, bucket_bytes: int = shards.BUCKET_BYTES) -> None:
        if not isinstance(module, torch.nn.Module):
            raise WeightUpdateError(f"expected a torch.nn.Module, not {type(module).__name__}")
        if not (isinstance(bucket_bytes, int) and bucket_bytes > 0):
            raise WeightUpdateError(
                f"bucket_bytes must be a positive integer, not {bucket_bytes!r}"
            )
        self.sources: dict[str, shards.TensorSource] = {}
        self.buffers: set[str] = set()  # the sources that an engine may have no use for
        self.refusals: dict[str, WeightUpdateError] = {}  # they count only within the policy
        self.configured: dict[str, Any] = {}  # the modules that have a config of transformers'
        self.adapted: set[str] = set()  # the layers that compute with a LoRA adapter
        self.casts = TrainerCasts()
        self.wanted: Mapping[str, str] = {}  # the paths to read, and the engine's name for each
        self._root = module
        self._unmerged: dict[str, torch.dtype] = {}  # and what each such layer computes in
        self._bucket_bytes = bucket_bytes
        self._num_passes = 0
        shards.reshard(module)
        self._visit(module, "")

    def choose(self, prefix: str, wanted: Mapping[str, str], rounding: Rounding) -> None:
        """Say where the policy is, and which tensors to read."""
        self.wanted = wanted
        self.adapted = {path for path in self.adapted if path.startswith(prefix)}
        models = [
            m for path, m in self.configured.items() if path.startswith(prefix) and is_model(m)
        ]
        parameters = [each for path in wanted for each in self.sources[path].parameters]
        self.casts.find(self._root, models, parameters, rounding)

    def keep_adapters_apart(self, adaptable: Collection[str]) -> None:
        """Send LoRA factors unmerged, for the `adaptable` weights that compute in 16 bits."""
        embedding = self.sources[next(iter(self.wanted))].parameters[0]
        for path, name in self.wanted.items():
            source = self.sources[path]
            if not (source.compute_apart and name in adaptable):
                continue
            like = [source.parameters[0]]
            if source.is_quantized:
                # A quantized layer answers in its input's dtype. Autocast narrows attention's.
                like = [embedding, source.parameters[-1]] if ".o_proj." in name else [embedding]
            if narrow := [d for d in map(self.casts.dtype_of, like) if d.itemsize == 2]:
                self._unmerged[path] = narrow[0]
                self.casts.skip_guess(source.parameters)

    def read(self) -> Iterator[tuple[str, torch.Tensor]]:
        """The values that the forward pass computes with, by the engine's names."""
        self._num_passes += 1
        with drain_on_error(paths := shards.gathered(self.sources, self._bucket_bytes)):
            for path in paths:
                source = self.sources[path]
                if path in self._unmerged and source.compute_apart:
                    weight, pair = source.compute_apart()
                    yield self.wanted[path], weight
                    yield from named_factors(self.wanted[path], pair, self._unmerged[path])
                elif path in self.wanted:
                    yield self.wanted[path], source.compute()
                elif any(hasattr(each, "full_tensor") for each in source.parameters):
                    with suppress(WeightUpdateError):  # the other ranks of FSDP2 gather it too
                        source.compute()

    def finish_passes(self, count: int = PASSES_PER_UPDATE) -> None:
        """Join what is left of an update's gathers."""
        while self._num_passes < count and shards.is_sharded(self.sources):
            deque(self.read(), maxlen=0)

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
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            compute = partial(self.casts.read, path + name, parameter)
            self.sources[path + name] = shards.TensorSource([parameter], compute)
        if dequantize:
            self.sources[f"{path}weight"] = shards.TensorSource([module.weight], dequantize)
        for name, buffer in module.named_buffers(recurse=False):
            if name not in module._non_persistent_buffers_set:
                self.buffers.add(path + name)
                compute = partial(shards.whole, path + name, buffer)
                self.sources[path + name] = shards.TensorSource([buffer], compute)
        for name, child in module._modules.items():  # named_children() skips shared ones
            if child is not None:
                self._visit(child, f"{path}{name}." if unwrapped_name(name) else path)

    def _visit_peft_layer(self, layer: Any, path: str) -> None:
        if (in_use := adapters.module_in_use(layer)) is not None:
            return self._visit(in_use, path)
        read = partial(self.casts.read, path.removesuffix("."))
        if adapters.wraps_parameter(layer):
            self._visit(layer.base_layer, path)
            if base := self.sources.get(name := path + layer.parameter_name):
                self.sources[name] = adapters.merged_parameter(name, layer, base, read)
        else:
            for name, each in adapters.layer_sources(path.removesuffix("."), layer, read).items():
                self.sources[path + name] = each
        if adapters.has_adapter_in_use(layer):
            self.adapted.add(path)


def resume_weights(
    engine: Any, model: torch.nn.Module, bucket_bytes: int = shards.BUCKET_BYTES
) -> None:
    """Resume ahead of an update. If that fails, the other ranks still get their gathers."""
    try:
        engine.resume_memory_occupation([WEIGHTS])
    except Exception:
        with suppress(Exception):
            ModuleTensors(model, bucket_bytes).finish_passes()
        raise
