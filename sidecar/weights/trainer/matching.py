"""Finds the engine's model within a trainer's module, which may also hold a critic."""

import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any
from weakref import WeakSet

import torch

from sidecar.errors import ConfigError, WeightUpdateError, name_some
from sidecar.models.hf_config import Spec, check_same_computation
from sidecar.weights.lora.bank import adaptable_names
from sidecar.weights.named_tensors import unchanged_on_error
from sidecar.weights.names import WeightNames
from sidecar.weights.rounding import SIXTEEN_BITS, Rounding
from sidecar.weights.trainer.casts import PrecisionGuess
from sidecar.weights.trainer.module import ModuleTensors
from sidecar.weights.trainer.same_model import as_computed, check_buffers, check_soft_cap
from sidecar.weights.writer import UpdateOptions

_TEXT_MODEL = "language_model."  # within a multimodal backbone
_VALUE_HEAD = re.compile(r"(v_head|value\w*|critic\w*)\.")


class ModelMatcher:
    """Checks that a trainer's module is the engine's model, and maps its tensors to our names."""

    def __init__(self, spec: Spec, dtype: torch.dtype, trainer_dtype: str | None) -> None:
        self._spec, self.layout = spec, spec.layout
        self.names = WeightNames(self.layout)
        self.rounding = Rounding(self.layout, dtype, trainer_dtype)
        # A module's tensors are the values that it computes with, as an fp32 trainer's are.
        self.for_modules = self.rounding._replace(trainer_dtype="float32")
        self._adaptable = adaptable_names(spec)
        self._last_guess = PrecisionGuess()
        self._known: WeakSet[torch.nn.Module] = WeakSet()

    def check_fit(self, model: torch.nn.Module) -> None:
        """Refuse a wrong model early, once for each. Its update checks again."""
        if not (isinstance(model, torch.nn.Module) and model in self._known):
            self.match(ModuleTensors(model))
            self._known.add(model)

    def match(self, module: ModuleTensors) -> None:
        """Tell `module` which tensors to read, or refuse it."""
        spec, names = self._spec, self.names
        prefix = _find_model(module, names)
        idle = {path for path in module.buffers if not names.resolve(path.removeprefix(prefix))}
        paths = [path for path in module.sources if path not in idle]
        wanted = _match_tensors(paths, prefix, names)
        outside = [path for path in paths if not path.startswith(prefix)]
        if outside and spec.task.kind == "embed":  # such as a projection after pooling
            raise WeightUpdateError(f"the engine has no place for the model's {name_some(outside)}")
        if (model := module.configured.get(prefix)) is not None:
            try:
                check_soft_cap(spec.hf_config, model.config)
                check_same_computation(spec, as_computed(model.config))
                check_buffers(model, prefix)
            except ConfigError as problem:
                raise WeightUpdateError(str(problem)) from None
        if self.rounding.dtype in SIXTEEN_BITS and not self.rounding.trainer_dtype:
            module.casts.last_guess = self._last_guess
        module.choose(prefix, wanted, self.rounding)
        module.keep_adapters_apart(self._adaptable)

    def terms(self, module: ModuleTensors, version: Any) -> UpdateOptions:
        return UpdateOptions(self.for_modules, version=version, has_adapter=bool(module.adapted))


@contextmanager
def matched_for_update(
    model: torch.nn.Module, bucket_bytes: int, match: Callable[[ModuleTensors], None]
) -> Iterator[ModuleTensors]:
    """Give the model's tensors. After an error, other ranks still get the gathers they wait for."""
    with unchanged_on_error():
        module = ModuleTensors(model, bucket_bytes)
    module.casts.is_for_an_update = True
    try:
        with unchanged_on_error():
            match(module)
        yield module
    except Exception:
        with suppress(Exception):
            module.finish_passes()
        raise
    module.casts.note_update()


def _find_model(module: ModuleTensors, names: WeightNames) -> str:
    """The path of the submodule that has most of the engine's tensors."""
    paths = module.sources
    anchor = names.parts[0].removeprefix(names.backbone).removeprefix(_TEXT_MODEL)
    backbones = [path.removesuffix(anchor) for path in paths if f".{path}".endswith(f".{anchor}")]
    if not backbones:
        raise next(iter(module.refusals.values()), None) or WeightUpdateError(
            f"the model has no {anchor}, only {name_some(paths, 3)}. Under FSDP1, call this "
            "within summon_full_params"
        )

    @cache
    def count(prefix: str) -> int:
        return sum(names.resolve(name) is not None for name in _within(prefix, paths))

    def outwards(path: str) -> tuple[str, ...]:
        return (
            (wrapper := path.removesuffix(_TEXT_MODEL)).removesuffix(names.backbone),
            wrapper,
            path,
        )

    found = [max(outwards(each), key=count) for each in backbones]
    winners = [prefix for prefix in found if count(prefix) == max(map(count, found))]
    if len(winners) > 1:
        raise WeightUpdateError(
            f"the module holds several such models ({name_some(winners)}); pass one of them"
        )
    for path, refusal in module.refusals.items():
        if path.startswith(winners[0]) or winners[0].startswith(path):
            raise refusal
    return winners[0]


def _match_tensors(paths: Collection[str], prefix: str, names: WeightNames) -> dict[str, str]:
    """The engine's name for each path. A tensor without one may change what the model computes."""
    matched, unknown = {}, []
    for given in _within(prefix, paths):
        if name := names.resolve(given):
            matched[prefix + given] = name
        elif not (names.is_unused(given) or _VALUE_HEAD.match(given)):
            unknown.append(prefix + given)
    if missing := names.not_covered_by(matched.values()):
        raise WeightUpdateError(f"the model lacks {len(missing)} tensors: {name_some(missing)}")
    if unknown:
        raise WeightUpdateError(f"the engine has no place for the model's {name_some(unknown)}")
    return matched


def _within(prefix: str, paths: Collection[str]) -> list[str]:
    return [path.removeprefix(prefix) for path in paths if path.startswith(prefix)]
