"""Finds the engine's tensors in a trainer's module, whatever wraps it."""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from sidecar.errors import WeightUpdateError, name_some
from sidecar.weights import adapters
from sidecar.weights.names import Names, bare_name

_VALUE_HEAD = re.compile(r"(v_head|value\w*|critic\w*)\.")


class TrainerModel:
    """Tensors are gathered and merged one at a time, in the same order on every rank."""

    def __init__(self, module: torch.nn.Module, names: Names) -> None:
        if not isinstance(module, torch.nn.Module):
            raise WeightUpdateError(f"expected a torch.nn.Module, not {type(module).__name__}")
        self._sources: dict[str, adapters.Source] = {}
        self._refusals: dict[str, WeightUpdateError] = {}
        self._configs: dict[str, Any] = {}
        _reshard(module)
        self._visit(module, "")
        prefix = self._find_model(names)
        for path, refusal in self._refusals.items():
            if path.startswith(prefix) or prefix.startswith(path):
                raise refusal
        self.config = self._configs.get(prefix)
        self._ours = self._match(prefix, names)

    def tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        return ((name, source()) for name, source in self._ours.items())

    def _visit(self, module: torch.nn.Module, path: str) -> None:
        if hasattr(config := vars(module).get("config"), "model_type"):
            self._configs[path] = config
        try:
            adapters.check_peft_method(module)
            if adapters.is_peft_layer(module):
                return self._visit_peft_layer(module, path)
        except WeightUpdateError as refusal:
            self._refusals[path] = refusal
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            self._sources[path + name] = partial(adapters.gather, path + name, parameter)
        for name, child in module._modules.items():  # named_children() skips shared ones
            if child is not None:
                self._visit(child, f"{path}{name}." if bare_name(name) else path)

    def _visit_peft_layer(self, layer: torch.nn.Module, path: str) -> None:
        if (in_use := adapters.module_in_use(layer)) is not None:
            return self._visit(in_use, path)
        sources = adapters.merged_sources(path.removesuffix("."), layer)
        self._sources |= {path + name: source for name, source in sources.items()}

    def _find_model(self, names: Names) -> str:
        """The path of the submodule that has most of the engine's tensors."""
        anchor = f".{names.parts[0].removeprefix(names.backbone)}"
        found = [path for path in self._sources if f".{path}".endswith(anchor)]
        if not found:
            reason = next(iter(self._refusals.values()), None)
            raise reason or WeightUpdateError(
                f"the model has no {anchor[1:]}, only {name_some(self._sources, 3)}. Under FSDP1, "
                "call this within summon_full_params"
            )

        def count(prefix: str) -> int:
            inside = (
                path.removeprefix(prefix) for path in self._sources if path.startswith(prefix)
            )
            return sum(names.resolve(path) is not None for path in inside)

        best: dict[str, int] = {}
        for path in found:
            backbone = path.removesuffix(anchor[1:])
            counts = {
                each: count(each) for each in (backbone, backbone.removesuffix(names.backbone))
            }
            prefix = max(counts, key=counts.__getitem__)
            best[prefix] = counts[prefix]
        winners = [prefix for prefix, matches in best.items() if matches == max(best.values())]
        if len(winners) > 1:
            raise WeightUpdateError(
                f"the module holds several such models ({name_some(winners)}); pass one of them"
            )
        return winners[0]

    def _match(self, prefix: str, names: Names) -> dict[str, adapters.Source]:
        """A tensor that the engine has no place for may change what the model computes."""
        ours, unknown = {}, []
        for path, source in self._sources.items():
            if path.startswith(prefix):
                given = path.removeprefix(prefix)
                if name := names.resolve(given):
                    ours[name] = source
                elif not (names.is_unused(given) or _VALUE_HEAD.match(given)):
                    unknown.append(path)
        covered = {part for name in ours for part in names.parts_of[name]}
        if missing := [part for part in names.parts if part not in covered]:
            raise WeightUpdateError(f"the model lacks {len(missing)} tensors: {name_some(missing)}")
        if unknown:
            raise WeightUpdateError(f"the engine has no place for the model's {name_some(unknown)}")
        return ours


def _reshard(root: Any) -> None:
    """After a forward pass FSDP2 may show gathered copies, which the optimizer does not step."""
    for module in root.modules():
        if hasattr(type(module), "reshard"):
            module.reshard()
