"""Writes an update into the weight store: checks each tensor, rounds it, and copies it in."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch

from sidecar.errors import WeightsIncomplete, WeightUpdateError, name_some, suggest
from sidecar.kernels.matrix import Quantized
from sidecar.weights.lora.unmerged import is_factor
from sidecar.weights.named_tensors import (
    UNCHANGED,
    check_pair,
    drain_on_error,
    not_finite,
    pairs_of,
    require_data,
)
from sidecar.weights.rounding import Rounding
from sidecar.weights.store import WeightStore

_FROZEN = (
    "the engine holds a checkpoint's packed weights, in a format that it cannot quantize to. Load "
    "a LoRA adapter on top, or a checkpoint of the same format with update_weights_from_disk. To "
    "send a trainer's weights, start from an unquantized or an FP8 checkpoint"
)


class Consensus(AbstractContextManager[Any]):
    """Lets ranks that each have the tensors agree to write them. This base is for a lone rank."""

    def agree(self, names: Iterable[str | None] = ()) -> None:
        """Return if all ranks have come this far with the same names."""

    def __exit__(self, kind: Any, problem: BaseException | None, traceback: Any) -> None:
        """Tell the others of a fault, before this rank joins any more of their gathers."""


class UpdateOptions(NamedTuple):
    """What an update call says about its tensors."""

    rounding: Rounding | None = None  # without it, tensors are rounded to nearest
    is_partial: bool = False  # leaving tensors out is meant
    version: Any = None
    has_adapter: bool = False  # a LoRA adapter is merged into them, or its factors are among them
    is_checkpoint: bool = False  # they come from files, so they may be `Quantized`


class WeightWriter:
    """Checks and writes one call's tensors. `written` has the changed parts, after an error too."""

    def __init__(
        self, store: WeightStore, consensus: Consensus | None, options: UpdateOptions
    ) -> None:
        self._store, self._consensus, self._options = store, consensus or Consensus(), options
        self._factors: dict[str, torch.Tensor] = {}
        self._given: dict[str, str] = {}  # each part sent so far, and under which name
        self._unequal: set[str] = set()  # tied names that differ from an earlier call's tensor
        self._names: list[str] = []  # of the tensors whose write has ended
        self.written: set[str] = set()
        self._has_unused = False  # a trainer's bucket may hold nothing else

    def describe(self) -> str:
        return f"updated {len(self.written)} tensors for weight version {self._store.version}"

    @property
    def store(self) -> WeightStore:
        return self._store

    def apply(self, named_tensors: Any) -> None:
        """An iterator may reuse its buffer, so each tensor is copied before the next is taken."""
        if isinstance(items := pairs_of(named_tensors), Collection):
            return self.apply_whole(lambda: items)
        with self._writing(), drain_on_error(stream := iter(items)), self._consensus:
            for item in stream:
                (name,) = self._check(iter([item]))
                self._consensus.agree([name])
                self._write([(name, item)])
            self._check_ties(self._names)
            self._consensus.agree()
            self._store.versions.record(self._names, self._options.is_partial)

    def apply_whole(self, read: Callable[[], Iterable[Any]], must_cover: bool = False) -> None:
        """Check all before any write. `read` gives a collection, or is called twice."""
        with self._writing(), self._consensus:
            are_held = isinstance(items := read(), Collection)
            names = self._check(iter(items), are_held)
            self._check_ties(used := [*filter(None, names)])
            if must_cover and (missing := self._store.names.not_covered_by(used)):
                raise WeightUpdateError(f"{len(missing)} tensors are missing: {name_some(missing)}")
            self._prepare_adapter(self._factors)
            self._consensus.agree(names)
            named = zip(names, items if are_held else read(), strict=True)
            for batch in [named] if are_held and self._store.takes_batches else zip(named):
                self._write(batch)
            self._store.versions.record(used, self._options.is_partial)

    def _prepare_adapter(self, factors: dict[str, torch.Tensor]) -> None:
        """For a subclass: gets the LoRA factors that came among the tensors, before any write."""

    def _take_unused(self, given: str, tensor: torch.Tensor) -> None:
        """For a subclass: gets each tensor that checkpoints have beside the model."""

    def _before_write(self, parts: Sequence[str], is_first: bool) -> None:
        """For a subclass, which keeps the KV cache and the adapters in step with the weights."""

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except BaseException as problem:
            aftermath = UNCHANGED
            if self.written:
                # A fault after the last tensor, as a broken tie is, may be about any of them.
                rest = self._store.names.not_covered_by(self._names)
                self._store.invalidate(rest if rest and not self._unequal else None)
                self._store.versions.record(self._names)
                aftermath = f"The engine's weights are incomplete: {self._store.name_invalid()}."
            if isinstance(problem, WeightUpdateError):
                kind = WeightsIncomplete if self.written else WeightUpdateError
                raise kind(problem.reason, aftermath=aftermath) from problem.__cause__
            problem.add_note(aftermath)
            raise
        if not (self.written or self._has_unused):
            raise WeightUpdateError("the update has no tensors. Was its iterator already used up?")

    def _write(self, batch: Iterable[tuple[str | None, Any]]) -> None:
        store, rounding = self._store, self._options.rounding
        if not (tensors := {name: _detached(item[1]) for name, item in batch if name}):
            return
        self.written.update(parts := [p for name in tensors for p in store.names.parts_of[name]])
        self._before_write(parts, is_first=not self._names)
        if rounding and len(tensors) > 1:
            store.write_all(tensors, rounding)
        else:
            for name, tensor in tensors.items():
                is_quantized = isinstance(tensor, Quantized)
                store.write(name, tensor if is_quantized else self._rounded(name, tensor))
        self._names += tensors

    def _rounded(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        return self._options.rounding.of_bare(name, tensor) if self._options.rounding else tensor

    def _check(self, items: Iterator[Any], are_held: bool = False) -> list[str | None]:
        """Return our name for each item, or None for one that the engine has no use for."""
        store, rounding = self._store, self._options.rounding
        names, tied, extremes, is_off_grid = [], {}, {}, {}
        with drain_on_error(items):
            for item in items:
                names.append(name := self._check_item(item))
                if name is None:
                    continue
                if isinstance(tensor := _detached(item[1]), Quantized):
                    extremes[name] = tensor.scales.float().abs().amax()
                    continue
                is_batched = are_held and tensor.is_cuda  # else its two ends stand in for it
                extremes[name] = tensor if is_batched else torch.stack(tensor.aminmax())
                if rounding and rounding.is_ambiguous(name, tensor):
                    is_off_grid[name] = (tensor != tensor.to(store.dtype)).any()
                if name in store.names.tied_to:
                    tied[name] = tensor
        if bad := not_finite(extremes, store.dtype):
            raise WeightUpdateError(
                f"NaN, infinity or a value too large for {store.dtype} in {name_some(bad)}"
            )
        if off_grid := [name for name, is_off in is_off_grid.items() if is_off]:
            raise _unknown_precision(off_grid, store.dtype)
        for name in tied:
            if (other := store.names.tied_to[name]) in self._given:
                if not self._are_equal(name, other, tied):
                    raise _untied(name, other)
                self._unequal.discard(other)  # with both names, it replaces the earlier tensor
            elif name in store.versions.awaited and not self._are_equal(name, other, tied):
                self._unequal.add(name)
        return names

    def _are_equal(self, name: str, other: str, tied: dict[str, torch.Tensor]) -> bool:
        """If `other` is not among the `tied`, it came earlier, and is in the store."""
        store = self._store
        if other not in tied:
            return store.holds(name, self._rounded(name, tied[name]))
        both = (self._rounded(n, tied[n]).to(store.device, store.dtype) for n in (name, other))
        return tied[name].data_ptr() == tied[other].data_ptr() or torch.equal(*both)

    def _check_ties(self, names: Sequence[str]) -> None:
        """Within a sync, a tied tensor must be the same under both of its names."""
        if self._unequal and self._store.versions.continues_sync(names):
            raise _untied(name := min(self._unequal), self._store.names.tied_to[name])

    def _check_item(self, item: Any) -> str | None:
        store, names = self._store, self._store.names
        if store.is_frozen and not self._options.is_checkpoint:
            raise WeightUpdateError(_FROZEN)
        is_quantized = self._options.is_checkpoint and isinstance(item[1], Quantized)
        given, tensor = item if is_quantized else check_pair(item)
        if self._options.has_adapter and is_factor(given):
            self._factors[given] = tensor
            return None
        if (name := names.resolve(given)) is None:
            if "lora_" in given:
                raise WeightUpdateError(
                    f"{given} is a LoRA factor, which carries no scale; "
                    "use update_weights_from_model or load_lora_adapter_from_tensors"
                )
            if names.is_unused(given):
                self._has_unused = True
                self._take_unused(given, tensor)
                return None
            raise WeightUpdateError(f"unknown tensor {given!r}{suggest(given, store.tensors)}")
        if not is_quantized:
            require_data(given, tensor, store.shapes[name])
            if name in store.schemes and store.schemes[name].form:
                raise WeightUpdateError(f"{given} is not quantized as the engine's is: {_FROZEN}")
        for part in (name,) if name in names.aliases else names.parts_of[name]:
            if part in self._given:
                raise WeightUpdateError(f"{part} comes twice, as {self._given[part]} and {given}")
            self._given[part] = given
        return name


def _detached(weight: Any) -> Any:
    return weight if isinstance(weight, Quantized) else weight.detach()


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
