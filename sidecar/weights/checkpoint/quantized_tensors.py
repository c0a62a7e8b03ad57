"""Gathers the tensors that make up each quantized weight, wherever in the files they lie."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

import torch

from sidecar.errors import ConfigError
from sidecar.kernels.matrix import Quantized
from sidecar.weights.checkpoint.quantization_config import Quantization
from sidecar.weights.checkpoint.quantized_formats import DECODERS
from sidecar.weights.store import WeightStore

_OF_A_MODULE = re.compile(
    r"(.+)\.(weight_(?:scale_inv|scale|packed|shape|zero_point|g_idx|format)|qweight|qzeros|scales"
    r"|g_idx|SCB|weight\.(?:(?:nested_)?(?:absmax|quant_map)|quant_state\.\w+))"
)
_OF_STACKED_EXPERTS = re.compile(r"(.+_proj)_(blocks|scales|scale_inv)")
# For inputs and KV, which the engine leaves unquantized or finds scales for itself.
_OF_ACTIVATIONS = re.compile(
    r".+(\.(input|output|[qkv]|kv|prob)|[._]activation)_(scale|zero_point)"
)


class QuantizedTensors:
    """A quantized checkpoint's tensors. `weights` has the pieces of each quantized one."""

    def __init__(self, stored: Iterable[tuple[str, torch.Tensor]], config: Quantization) -> None:
        self._config, self._plain = config, {}
        self.weights = defaultdict[str, dict[str, torch.Tensor]](dict)
        for name, tensor in stored:
            if found := _OF_A_MODULE.fullmatch(name):
                self.weights[f"{found[1]}.weight"][found[2]] = tensor
            elif found := _OF_STACKED_EXPERTS.fullmatch(name):
                self.weights[found[1]][found[2].replace("scale_inv", "weight_scale_inv")] = tensor
            elif not _OF_ACTIVATIONS.fullmatch(name):
                self._plain[name] = tensor
        for name in self.weights.keys() & self._plain.keys():
            self.weights[name]["weight"] = self._plain.pop(name)

    def read(
        self, store: WeightStore, may_stay_packed: bool
    ) -> Iterator[tuple[str, torch.Tensor | Quantized]]:
        """They are decoded on the store's device. What it cannot hold so is dequantized."""
        for name, tensor in self._plain.items():
            # AutoGPTQ gives every layer a bias.
            is_added = name.endswith(".bias") and f"{name[:-5]}.weight" in self.weights
            if not (is_added and store.names.resolve(name) is None and not tensor.any()):
                yield name, tensor
        orders: dict[int, torch.Tensor] = {}
        for given in self.weights:
            weight, name = self._decoded(given, store.device), store.names.resolve(given) or ""
            is_transposed = "blocks" in self.weights[given]
            if not (may_stay_packed and store.can_hold(name, weight)):
                values = weight.dequantized().to(store.dtype)
                yield given, values.mT if is_transposed else values
                continue
            if weight.order is not None:
                order = weight.order.int().cpu()
                if not torch.equal(orders.setdefault(store.place_of_order(name), order), order):
                    raise ConfigError(
                        f"with desc_act or actorder, {given} must have the g_idx of the "
                        "projections that read the same inputs"
                    )
            yield given, weight

    def _decoded(self, name: str, device: torch.device) -> Quantized:
        tensors = {piece: tensor.to(device) for piece, tensor in self.weights[name].items()}
        try:
            return DECODERS[self._config.method](tensors, self._config)
        except (KeyError, ValueError, IndexError, RuntimeError) as problem:
            if isinstance(problem, torch.OutOfMemoryError):
                raise
            why = f"it lacks {problem}" if isinstance(problem, KeyError) else problem
            raise ConfigError(f"{name} does not fit the quantization_config: {why}") from problem
