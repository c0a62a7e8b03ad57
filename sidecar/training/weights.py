"""The weights that an engine would get from the trainer's parameters, with gradients to those."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from sidecar.errors import ConfigError, name_some
from sidecar.kernels.matrix import Matrix, Scheme
from sidecar.kernels.routing import Factors
from sidecar.models.layout import Parameter
from sidecar.models.spec import HEAD
from sidecar.training.policy import Policy
from sidecar.weights.lora.bank import loaded_rounding, padded_rank
from sidecar.weights.lora.reader import LoraPair
from sidecar.weights.lora.unmerged import named_factors
from sidecar.weights.rounding import Rounding
from sidecar.weights.trainer.casts import in_products
from sidecar.weights.trainer.shards import parameters_of
from sidecar.weights.trainer.sources import ModuleSources

_Quantized = dict[str, tuple[torch.Tensor, torch.Tensor]]  # values and scales, by parameter


class LoadedAdapter(NamedTuple):
    """The engine sampled with a `lora_path`, and so kept the adapter apart from the weights."""

    trainer_dtype: str | None  # the engine's argument


class Precision(NamedTuple):
    """How the trainer would compute, and what we compute in."""

    autocast: torch.dtype | None
    trainers: torch.dtype
    ours: torch.dtype
    loaded: LoadedAdapter | None


class Weights(NamedTuple):
    """What a `Decoder` and its batch take, by the engine's names."""

    tensors: dict[str, torch.Tensor]
    matrices: dict[str, Matrix]
    adapters: dict[str, Factors]


class PartWeights:
    """Reads one part of the model, such as a layer. Make it while its parameters are gathered."""

    def __init__(
        self,
        policy: Policy,
        name: str,
        precision: Precision,
        schemes: dict[str, Scheme],
        quantize: Callable[..., Any],
    ) -> None:
        module, layout = policy.part(name), policy.spec.layout
        self._policy, self._precision = policy, precision
        self._schemes, self._quantize = schemes, quantize
        self._rounding = Rounding(layout, precision.ours, None)
        self._casts: dict[int, torch.dtype] = {}  # by the id of a parameter
        is_tied = layout.aliases.get(HEAD) == f"{name}.weight"  # and so is cast as the head is
        is_fp32 = policy.spec.has_fp32_head and (is_tied or name == "lm_head")
        autocast = None if is_fp32 else precision.autocast
        if autocast and any(each.dtype != autocast for each in parameters_of(module)):
            cast = module.parameters() if is_tied else in_products(module)
            self._casts = dict.fromkeys(map(id, cast), autocast)
        self._sum_dtype = self._factor_dtype = precision.trainers
        if precision.loaded:
            sum_dtype, casts = loaded_rounding(precision.loaded.trainer_dtype, precision.ours)
            self._sum_dtype, self._factor_dtype = getattr(torch, sum_dtype), precision.ours
            factors = (each for path, each in module.named_parameters() if ".lora_" in path)
            self._casts |= {id(each): precision.ours if casts else each.dtype for each in factors}
        found = ModuleSources(module, f"{name}.", self._read)
        for refusal in found.refusals.values():
            raise ConfigError(str(refusal))
        self._sources = found.sources
        self._parameters = policy.layouts[name]
        expected = {part for each in self._parameters for part in self._parts(each)}
        if differences := sorted(expected ^ self._sources.keys()):
            raise ConfigError(
                f"the model is not the {policy.spec.hf_config.model_type} that its config "
                f"describes: they differ in {name_some(differences)}"
            )

    def read(self, quantized: _Quantized | None = None) -> Weights:
        """It takes from `quantized` what an earlier call has put there."""
        quantized = {} if quantized is None else quantized
        tensors, adapters = {}, {}
        for parameter in self._parameters:
            parts = self._parts(parameter)
            is_apart = self._is_served_apart(parameter)
            dtype = torch.float32 if parameter.is_fp32 else self._precision.ours
            values, pairs = zip(*(self._value(x, is_apart, dtype) for x in parts), strict=True)
            # A norm's is copied too: the next layer may need it when this one is sharded again.
            is_whole = len(parts) == 1 and len(parameter.shape) > 1
            tensors[parameter.name] = values[0].contiguous() if is_whole else torch.cat(values)
            if is_apart:
                module = parameter.name.removesuffix(".weight")
                adapters[module] = _fused(values, pairs, self._sum_dtype)
        matrices = {
            each.name.removesuffix(".weight"): self._matrix(each.name, tensors, quantized)
            for each in self._parameters
            if each.is_projection
        }
        return Weights(tensors, matrices, adapters)

    def _matrix(self, name: str, tensors: dict[str, torch.Tensor], quantized: _Quantized) -> Matrix:
        weight, bias = tensors[name], tensors.get(f"{name.removesuffix('.weight')}.bias")
        if not (scheme := self._schemes.get(name)):
            return Matrix(weight, bias)
        if name not in quantized:
            quantized[name] = self._quantize(weight.detach(), scheme)
        values, scales = quantized[name]
        return Matrix(values, bias, scales, scheme, master=weight)

    def _parts(self, parameter: Parameter) -> list[str]:
        is_fused = parameter.name in self._sources or parameter.num_experts
        return [parameter.name] if is_fused else [*parameter.parts]

    def _read(self, name: str, parameter: torch.Tensor) -> torch.Tensor:
        if hasattr(parameter, "full_tensor"):
            raise ConfigError(f"{name} is still a shard within its module's call")
        return parameter.to(dtype) if (dtype := self._casts.get(id(parameter))) else parameter

    def _is_served_apart(self, parameter: Parameter) -> bool:
        """The engine then takes an adapter's path in all layers, also in those that have none."""
        kinds = (name.split(".")[-2] for name in (parameter.name, *parameter.parts))
        is_dense = parameter.is_projection and not parameter.num_experts
        is_apart = self._precision.trainers.itemsize == 2 or self._precision.loaded is not None
        return is_dense and is_apart and not self._policy.adapted_kinds.isdisjoint(kinds)

    def _value(
        self, name: str, is_apart: bool, dtype: torch.dtype
    ) -> tuple[torch.Tensor, LoraPair | None]:
        source, pair = self._sources[name], None
        if is_apart and source.compute_apart:
            value, pair = source.compute_apart()
            with torch.no_grad():
                (_, down), (_, up) = named_factors({name: (pair, self._factor_dtype)})
            pair = LoraPair(_Rounded.apply(pair.down, down), _Rounded.apply(pair.up, up), 1.0)
        else:
            value = source.compute()
        if value.shape != (shape := self._rounding.layout.shapes[name]):
            raise ConfigError(f"{name} has the shape {[*value.shape]}, and its config {[*shape]}")
        if value.dtype != dtype:
            value = _Rounded.apply(value, self._rounding.unbiased(name, value.detach()).to(dtype))
        return value, pair


# From one pass to the next. A reader is in a cycle, so it would free its tensors too late.
KeptLayers = dict[str, tuple[PartWeights, _Quantized]]


def _fused(
    values: tuple[torch.Tensor, ...], pairs: tuple[LoraPair | None, ...], sum_dtype: torch.dtype
) -> Factors:
    """The parts' factors as one slot of the engine's bank holds them."""
    rank = padded_rank(max((len(pair.down) for pair in pairs if pair), default=1))
    downs, ups = [], []
    for value, pair in zip(values, pairs, strict=True):
        down, up, _ = pair or LoraPair(value[:0], value[:, :0], 1.0)
        downs.append(functional.pad(down, (0, 0, 0, rank - len(down))))
        ups.append(functional.pad(up, (0, rank - len(down))))
    down, up = (torch.cat(each).to(values[0].dtype)[None] for each in (downs, ups))
    return Factors(down, up, tuple(map(len, values)), sum_dtype)


class _Rounded(torch.autograd.Function):
    """A rounding that the gradient passes straight through, as it does a cast."""

    @staticmethod
    def forward(ctx: Any, value: torch.Tensor, rounded: torch.Tensor) -> torch.Tensor:
        return rounded.detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return grad, None
