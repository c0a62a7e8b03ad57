"""Checks named tensors and writes them into the store."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import torch

from sidecar.errors import WeightsIncomplete, WeightUpdateError, name_some, suggest
from sidecar.weights.lora.reader import LoraPair
from sidecar.weights.lora.unmerged import is_factor, paired
from sidecar.weights.named_tensors import (
    IF_PACKED,
    UNCHANGED,
    NamedTensors,
    check_pair,
    drain_on_error,
    pairs_of,
    require_data,
)
from sidecar.weights.rounding import Rounding
from sidecar.weights.store import WeightStore


class Consensus:
    """How ranks that each have the tensors agree to write them. One engine needs no agreement."""

    def agree(self, names: Iterable[str | None] = ()) -> None:
        """Return if all ranks have come this far with the same names."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, problem: BaseException | None, traceback: Any) -> None:
        """Tell the others of a fault, before this rank joins any more of their gathers."""


class Hooks:
    """Where an update's owner keeps the KV cache and the adapters in step with it."""

    def check_adapter(self, pairs: dict[str, LoraPair]) -> None:
        """With the LoRA factors that came among the tensors, before any write."""

    def before_first_write(self) -> None:
        pass

    def before_write(self, parts: Sequence[str]) -> None:
        pass


class UpdateOptions(NamedTuple):
    """What a call says about its tensors."""

    rounding: Rounding | None = None  # for bare tensors; without it, they are rounded to nearest
    is_partial: bool = False  # leaving tensors out is meant
    version: Any = None
    has_adapter: bool = False  # a LoRA adapter is merged into them, or its factors are among them


class WeightWriter:
    """One call's worth of tensors. `written` says what has changed, also after an error."""

    def __init__(
        self,
        store: WeightStore,
        ballot: Consensus | None = None,
        terms: UpdateOptions | None = None,
        hooks: Hooks | None = None,
    ) -> None:
        self._store, self._ballot, terms = store, ballot or Consensus(), terms or UpdateOptions()
        self._rounding, self._has_adapter = terms.rounding, terms.has_adapter
        self._hooks = hooks or Hooks()
        self._factors: dict[str, torch.Tensor] = {}
        self._given: dict[str, str] = {}  # each part sent so far, and under which name
        self._is_second_sync = store.versions.is_whole
        # A tied tensor that differs starts a second sync, unless nothing follows it.
        self._doubt: WeightUpdateError | None = None
        self.written: set[str] = set()

    def describe(self) -> str:
        return f"updated {len(self.written)} tensors for weight version {self._store.version}"

    def apply(self, named_tensors: NamedTensors) -> None:
        items = pairs_of(named_tensors)
        if isinstance(items, Collection):
            self.apply_whole(lambda: items)
        else:
            self._apply_as_they_come(iter(items))

    def apply_whole(self, read: Callable[[], Iterable[Any]], must_cover: bool = False) -> None:
        """Check all before any write. `read` is called twice, so tensors may be made on demand."""
        with self._writing(), self._ballot:
            names = self._check(iter(read()), is_whole_call=True)
            if must_cover and (missing := self._store.names.not_covered_by(filter(None, names))):
                raise WeightUpdateError(f"{len(missing)} tensors are missing: {name_some(missing)}")
            if self._factors:
                self._hooks.check_adapter(paired(self._factors))
            self._ballot.agree(names)
            for name, (_, tensor) in zip(names, read(), strict=True):
                self._write(name, tensor)

    def _apply_as_they_come(self, items: Iterator[Any]) -> None:
        """An iterator may reuse its buffer, so each tensor is copied before the next is taken."""
        with self._writing(), drain_on_error(items), self._ballot:
            for item in items:
                (name,) = self._check(iter([item]), is_whole_call=False)
                self._ballot.agree([name])
                self._write(name, item[1])
            if self._doubt and len(self.written) == 1:
                raise self._doubt
            self._ballot.agree()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except BaseException as problem:
            aftermath = UNCHANGED
            if self.written:
                # A fault after the last tensor may be about any of them.
                is_all = len(self.written) == len(self._store.names.parts)
                self._store.invalidate(keep=frozenset(() if is_all else self.written))
                aftermath = f"The engine's weights are incomplete: {self._store.name_invalid()}."
            if isinstance(problem, WeightUpdateError):
                kind = WeightsIncomplete if self.written else WeightUpdateError
                raise kind(f"{problem}. {aftermath}") from problem.__cause__
            problem.add_note(aftermath)
            raise
        if not self.written:
            raise WeightUpdateError("the update has no tensors. Was its iterator already used up?")

    def _write(self, name: str | None, tensor: torch.Tensor) -> None:
        if name is None:
            return
        if self._is_second_sync:
            self._store.versions.start_over()
            self._is_second_sync = False
        is_first, parts = not self.written, self._store.names.parts_of[name]
        self.written.update(parts)
        if is_first:
            self._hooks.before_first_write()
        self._hooks.before_write(parts)
        self._store.write(name, self._rounded(name, tensor.detach()))

    def _rounded(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        return self._rounding.of_bare(name, tensor) if self._rounding else tensor

    def _check(self, items: Iterator[Any], is_whole_call: bool) -> list[str | None]:
        """Our name for each item, or None for one that the engine has no use for."""
        store, names, tied, extremes = self._store, [], {}, {}
        is_off_grid = {}
        with drain_on_error(items):
            for item in items:
                names.append(name := self._check_item(item))
                if name is None:
                    continue
                tensor = item[1].detach()
                extremes[name] = tensor.aminmax()
                if self._rounding and self._rounding.is_in_doubt(name, tensor):
                    is_off_grid[name] = (tensor != tensor.to(store.dtype)).any()
                if name in store.versions.partners:
                    tied[name] = self._rounded(name, tensor)
        if bad := _not_finite(extremes, store.dtype):
            raise WeightUpdateError(
                f"NaN, infinity or a value too large for {store.dtype} in {name_some(bad)}"
            )
        if off_grid := [name for name, is_off in is_off_grid.items() if is_off]:
            raise _unknown_precision(off_grid, store.dtype)
        for name, tensor in tied.items():
            partner = store.versions.partners[name]
            if partner in tied:
                if not _are_equal(tensor, tied[partner], store):
                    raise _untied(name, partner)
            elif partner in store.versions.unpaired:
                if self._is_second_sync and len(extremes) > 1:
                    continue
                if store.holds(name, tensor):
                    self._is_second_sync = False  # it is the last tensor of the first
                elif is_whole_call or not self._is_second_sync:
                    raise _untied(name, partner)
                else:
                    self._doubt = _untied(name, partner)
        return names

    def _check_item(self, item: Any) -> str | None:
        given, tensor = check_pair(item)
        store, names = self._store, self._store.names
        name = names.resolve(given)
        if name is None:
            if self._has_adapter and is_factor(given):
                self._factors[given] = tensor
                return None
            if "lora_" in given:
                raise WeightUpdateError(
                    f"{given} is a LoRA factor, which carries no scale; "
                    "use update_weights_from_model or load_lora_adapter_from_tensors"
                )
            if names.is_unused(given):
                return None
            raise WeightUpdateError(f"unknown tensor {given!r}{suggest(given, store.tensors)}")
        require_data(given, tensor)
        if tensor.shape != store.shapes[name]:
            hint = f". {IF_PACKED}" if tensor.shape[1:] == (1,) else ""  # 4 bits, stored as floats
            raise WeightUpdateError(
                f"{given} has shape {list(tensor.shape)}, "
                f"and the engine's has {list(store.shapes[name])}{hint}"
            )
        for part in (name,) if name in names.aliases else names.parts_of[name]:
            if part in self._given:
                raise WeightUpdateError(f"{part} comes twice, as {self._given[part]} and {given}")
            self._given[part] = given
        return name


def _are_equal(first: torch.Tensor, second: torch.Tensor, store: WeightStore) -> bool:
    return first.data_ptr() == second.data_ptr() or torch.equal(
        *(each.to(store.device, store.dtype) for each in (first, second))
    )


def _unknown_precision(names: list[str], dtype: torch.dtype) -> WeightUpdateError:
    ours = str(dtype).removeprefix("torch.")
    return WeightUpdateError(
        f"rounding to {ours} would change {name_some(names, 3)}, and bare tensors do not say how "
        'the trainer computes. Start the engine with trainer_dtype="float32" if it computes in '
        "fp32 or merges an adapter, which keeps small steps; with "
        f'trainer_dtype="{ours}" if it casts all weights, as FSDP\'s mixed precision does; or with '
        'trainer_dtype="autocast". update_weights_from_model finds out by itself'
    )


def _untied(*names: str) -> WeightUpdateError:
    return WeightUpdateError(
        f"{' and '.join(sorted(names))} differ, but the model's config ties them. To train them "
        'apart, start the engine with load_format="dummy" and '
        'json_model_override_args={"tie_word_embeddings": False}'
    )


def _not_finite(extremes: Mapping[str, tuple[torch.Tensor, ...]], dtype: torch.dtype) -> list[str]:
    """The names that would not be finite in `dtype`, found with one wait for each device."""
    batches = defaultdict(list)
    for name, (lowest, _) in extremes.items():
        batches[lowest.device, lowest.dtype].append(name)
    bad = []
    for names in batches.values():
        ends = torch.stack([end for name in names for end in extremes[name]])
        is_finite = (ends.double().abs() <= torch.finfo(dtype).max).view(-1, 2).all(1).tolist()
        bad += [name for name, ok in zip(names, is_finite, strict=True) if not ok]
    return bad
