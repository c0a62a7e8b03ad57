"""Checks named tensors and writes them into the store."""

from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch

from sidecar.errors import WeightUpdateError, name_some, suggest
from sidecar.weights.names import bare_name, is_derived
from sidecar.weights.store import WeightStore

NamedTensors = Mapping[str, torch.Tensor] | Iterable[tuple[str, torch.Tensor]]

_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


class Update:
    """One call's worth of tensors. `written` says what has changed, also after an error."""

    def __init__(self, store: WeightStore) -> None:
        self._store = store
        self._names: dict[str, str] = {}  # each part sent so far, and under which name
        self.written: set[str] = set()

    def apply(self, named_tensors: NamedTensors) -> None:
        items = named_tensors.items() if isinstance(named_tensors, Mapping) else named_tensors
        if isinstance(items, torch.Tensor | str) or not isinstance(items, Iterable):
            raise WeightUpdateError(
                f"expected a dict or (name, tensor) pairs, not {type(items).__name__}"
            )
        try:
            if isinstance(items, Collection):
                self._write(self._check(items))
            else:
                self._write_as_they_come(iter(items))
        except BaseException as problem:
            if self.written:
                self._store.invalidate(keep=frozenset(self.written))
            if isinstance(problem, WeightUpdateError):
                raise WeightUpdateError(f"{problem}. {self._aftermath()}") from None
            problem.add_note(self._aftermath())
            raise
        if not self.written:
            raise WeightUpdateError("the update has no tensors. Was its iterator already used up?")

    def _aftermath(self) -> str:
        if not self.written:
            return "The engine's weights are unchanged."
        return "The engine's weights are incomplete until the other tensors are sent again."

    def _write_as_they_come(self, items: Iterator[Any]) -> None:
        """An iterator may reuse its buffer, so each tensor is copied before the next is taken."""
        try:
            for item in items:
                self._write(self._check([item]))
        except Exception:
            with suppress(Exception):
                deque(items, maxlen=0)  # peers may be waiting in the iterator's later gathers
            raise

    def _write(self, tensors: dict[str, torch.Tensor]) -> None:
        for name, tensor in tensors.items():
            self.written.update(self._store.parts_of[name])
            self._store.write(name, tensor)

    def _check(self, items: Iterable[Any]) -> dict[str, torch.Tensor]:
        tensors = dict(filter(None, map(self._check_item, items)))
        if names := _not_finite(tensors, self._store.dtype):
            raise WeightUpdateError(
                f"NaN, infinity or a value too large for {self._store.dtype} in {name_some(names)}"
            )
        for alias, name in self._store.aliases.items():
            self._check_tie(tensors, alias, name)
        return tensors

    def _check_item(self, item: Any) -> tuple[str, torch.Tensor] | None:
        match item:
            case (str() as given, torch.Tensor() as tensor):
                name = bare_name(given)
            case (str() as given, other):
                raise WeightUpdateError(f"{given} is a {type(other).__name__}, not a tensor")
            case _:
                raise WeightUpdateError(f"expected a (name, tensor) pair, not {item!r:.60}")
        if is_derived(name):
            return None
        store = self._store
        if name not in store.tensors:
            if "lora_" in name:
                raise WeightUpdateError(f"{given} is a LoRA factor, which carries no scale")
            raise WeightUpdateError(f"unknown tensor {given!r}{suggest(name, store.tensors)}")
        _check_form(given, tensor, store.tensors[name].shape)
        for part in (name,) if name in store.aliases else store.parts_of[name]:
            if part in self._names:
                raise WeightUpdateError(f"{part} comes twice, as {self._names[part]} and {given}")
            self._names[part] = given
        return name, tensor

    def _check_tie(self, tensors: dict[str, torch.Tensor], alias: str, name: str) -> None:
        """The engine has one tensor for both names, so an untied trainer's would be lost."""
        store = self._store
        sent = [tensors[each] for each in (alias, name) if each in tensors]
        if len(sent) == 1 and (name if alias in tensors else alias) in store.unpaired:
            sent.append(store.tensors[name])
        if len(sent) == 2 and sent[0].data_ptr() != sent[1].data_ptr():
            first, second = (each.to(store.device, store.dtype) for each in sent)
            if not torch.equal(first, second):
                raise WeightUpdateError(
                    f"{alias} and {name} differ, but the model's config ties them"
                )


def _check_form(name: str, tensor: torch.Tensor, shape: torch.Size) -> None:
    if tensor.numel() == 0 or hasattr(tensor, "full_tensor"):
        raise WeightUpdateError(f"{name} is a shard (ZeRO-3 or FSDP); gather it first")
    if tensor.shape != shape:
        raise WeightUpdateError(
            f"{name} has shape {list(tensor.shape)}, and the engine's has {list(shape)}"
        )
    if tensor.dtype not in _FLOATS:
        raise WeightUpdateError(f"{name} has dtype {tensor.dtype}; send unquantized floats")
    if tensor.is_meta or tensor.layout != torch.strided:
        raise WeightUpdateError(f"{name} holds no dense data: it is on 'meta', or sparse")
    if tensor.untyped_storage().nbytes() == 0:
        raise WeightUpdateError(f"{name} has had its storage freed; gather or reload it first")


def _not_finite(tensors: dict[str, torch.Tensor], dtype: torch.dtype) -> list[str]:
    """The names that would not be finite in `dtype`, found with one wait for each device."""
    batches = defaultdict(list)
    for name, tensor in tensors.items():
        batches[tensor.device, tensor.dtype].append(name)
    bad = []
    for names in batches.values():
        ends = torch.stack([end for name in names for end in tensors[name].detach().aminmax()])
        is_finite = ends.to(dtype).isfinite().view(-1, 2).all(1).tolist()
        bad += [name for name, ok in zip(names, is_finite, strict=True) if not ok]
    return bad
