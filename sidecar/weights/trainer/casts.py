"""Finds out which parameters a trainer's forward pass casts to 16 bits before it uses them.

Such a trainer computes with weights rounded to nearest, and the engine must get those. FSDP,
accelerate and DeepSpeed leave their settings on the module. Otherwise `AutocastWatch` tells.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from sidecar.errors import WeightUpdateError
from sidecar.weights.rounding import SIXTEEN_BITS, Rounding
from sidecar.weights.trainer.autocast_watch import NAME_IT, AutocastWatch, autocast_dtype
from sidecar.weights.trainer.shards import whole

_CONVOLUTIONS = (torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)


class _Settings(NamedTuple):
    """What the wrappers around a module have set."""

    parameter_dtype: torch.dtype | None = None  # FSDP's, which casts every parameter
    autocast: torch.dtype | None = None


@dataclass
class PrecisionGuess:
    """Identifies the weights that an engine last assumed were used in fp32, with no pass seen."""

    checksum: float | None = None


class TrainerCasts:
    """Reads a module's parameters as its forward pass sees them."""

    def __init__(self) -> None:
        self._dtypes: dict[int, torch.dtype] = {}  # by the id of a parameter
        self._undecided: set[int] = set()  # trained weights that an unseen autocast would cast
        self._watch: AutocastWatch | None = None
        self._checksum: float | None = None  # of the first of those that is off the grid
        self.last_guess = PrecisionGuess()  # an engine that rounds by the guess puts its own here
        self.is_for_an_update = False

    def find(
        self,
        root: Any,
        models: Sequence[Any],
        parameters: Sequence[Any],
        rounding: Rounding,
        outside_autocast: Collection[int],
    ) -> None:
        """Find the casts of the policy's `parameters`. `models` are the policy and its backbone."""
        wide = {id(each) for each in parameters if each.is_floating_point() and each.itemsize > 2}
        if not wide:
            return
        products: list[tuple[str, torch.nn.Parameter]] = []
        told = rounding.trainer_dtype
        outermost = _Settings(
            rounding.dtype if told in ("bfloat16", "float16") else None,
            rounding.dtype if told == "autocast" else None,
        )
        for name, parameter, is_in_product, settings in _parameters(root, "", outermost):
            if id(parameter) not in wide:
                continue
            is_in_product &= id(parameter) not in outside_autocast
            # DeepSpeed marks the parameters of the layers that its autocast covers.
            autocast = settings.autocast or getattr(parameter, "comm_dtype", None)
            if dtype := settings.parameter_dtype or (is_in_product and autocast):
                self._dtypes[id(parameter)] = dtype
            elif is_in_product:
                products.append((name, parameter))
        if not products:
            return
        self._watch = AutocastWatch.on(root, models, [each for _, each in products])
        if dtype := self._watch.dtype(is_told=told is not None):
            self._dtypes |= {id(parameter): dtype for _, parameter in products}
        elif not self._watch.has_seen_a_pass:
            # LoRA's first factor is off the grid from the start, and has no effect yet.
            trained = (
                each for name, each in products if each.requires_grad and "lora_A" not in name
            )
            self._undecided = {*map(id, trained)}

    def read(self, name: str, parameter: torch.Tensor) -> torch.Tensor:
        tensor = whole(name, parameter)
        if id(parameter) in self._undecided and self._checksum is None:
            self._guess(tensor)
        dtype = self._dtypes.get(id(parameter))
        return tensor.to(dtype) if dtype else tensor

    def dtype_of(self, parameter: torch.Tensor) -> torch.dtype:
        return self._dtypes.get(id(parameter), parameter.dtype)

    def leave_out(self, parameters: Iterable[Any]) -> None:
        """Read `parameters` without their casts, which the caller makes."""
        for each in parameters:
            self._dtypes.pop(id(each), None)

    def skip_guess(self, parameters: Sequence[torch.Tensor]) -> None:
        """Stop guessing about `parameters`, which are served in 16 bits whatever the answer."""
        self._undecided.difference_update(map(id, parameters))

    def note_update(self) -> None:
        """Remember the guess, if any, once the engine has taken what was read."""
        self.last_guess.checksum = self._checksum
        if self._watch:
            self._watch.has_guessed = self._checksum is not None

    def _guess(self, tensor: torch.Tensor) -> None:
        """Assume fp32. Refuse a second guess about new weights: no pass ever checks a mere copy."""
        if any(torch.equal(tensor, tensor.to(each)) for each in SIXTEEN_BITS):
            return
        self._checksum = tensor.nansum(dtype=torch.float64).item()
        if self.is_for_an_update and self.last_guess.checksum not in (None, self._checksum):
            raise WeightUpdateError(
                "these fp32 weights keep changing in a model that runs no pass with gradients, "
                f"such as a copy of the trainer's, {NAME_IT}"
            )


def cast_dtype(root: Any) -> torch.dtype | None:
    """The 16 bits that the module's wrappers, or the caller's autocast, have it compute in."""
    for _, parameter, is_in_product, settings in _parameters(root, "", _Settings()):
        autocast = settings.autocast or getattr(parameter, "comm_dtype", None)
        dtype = settings.parameter_dtype or autocast or autocast_dtype(parameter.device.type)
        if is_in_product and dtype in SIXTEEN_BITS:
            return dtype
    return None


def in_products(module: Any) -> list[torch.nn.Parameter]:
    """The parameters that autocast casts."""
    return [each for _, each, is_cast, _ in _parameters(module, "", _Settings()) if is_cast]


def _parameters(
    module: Any, path: str, outer: _Settings, is_grouped: bool = False
) -> Iterator[tuple[str, torch.nn.Parameter, bool, _Settings]]:
    """Each with its name, and whether it goes into a product, which is all that autocast casts."""
    settings = _Settings(_fsdp_dtype(module, outer), decorators_dtype(module) or outer.autocast)
    if config := vars(module).get("config"):  # autocast does not cover torch's grouped product
        is_grouped = getattr(config, "_experts_implementation", None) in ("grouped_mm", "auto")
    is_layer = isinstance(module, (torch.nn.Linear, *_CONVOLUTIONS))
    is_layer |= type(module).__name__ == "Conv1D"  # GPT-2's linear layer
    for name, parameter in module._parameters.items():
        if parameter is not None:
            ndim = len(getattr(parameter, "ds_shape", parameter.shape))
            is_lookup = isinstance(module, torch.nn.Embedding) or "embedding" in name
            is_matrix = (ndim == 2 and not is_lookup) or (ndim == 3 and not is_grouped)
            yield path + name, parameter, is_layer or is_matrix, settings
    for name, child in module._modules.items():
        if child is not None and (child._parameters or child._modules):
            yield from _parameters(child, f"{path}{name}.", settings, is_grouped)


def _fsdp_dtype(module: Any, outer: _Settings) -> torch.dtype | None:
    if hasattr(type(module), "_get_fsdp_state"):
        dtype = module._get_fsdp_state()._mp_policy.param_dtype
    elif policy := vars(module).get("mixed_precision"):  # FSDP1
        dtype = getattr(policy, "param_dtype", None)
    else:
        return outer.parameter_dtype
    return dtype if dtype in SIXTEEN_BITS else None


def decorators_dtype(module: Any) -> torch.dtype | None:
    """accelerate replaces a module's `forward` by one that is decorated with autocast."""
    forward = vars(module).get("forward")
    while forward is not None:
        for cell in getattr(forward, "__closure__", None) or ():
            if isinstance(scope := cell.cell_contents, torch.autocast) and scope._enabled:
                return scope.fast_dtype
        forward = getattr(forward, "__wrapped__", None)
    return None
