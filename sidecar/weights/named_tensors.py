"""Checks of a caller's named tensors that need no store, so that a client can make them too."""

from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch

from sidecar.errors import ConfigError, WeightUpdateError

NamedTensors = Mapping[str, torch.Tensor] | Iterable[tuple[str, torch.Tensor]]

UNCHANGED = "The engine's weights are unchanged."
_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_IF_PACKED = "If bitsandbytes packed it, use update_weights_from_model"


def pairs_of(named_tensors: Any) -> Iterable[Any]:
    items = named_tensors.items() if isinstance(named_tensors, Mapping) else named_tensors
    if isinstance(items, torch.Tensor | str | bytes) or not isinstance(items, Iterable):
        raise WeightUpdateError(
            f"expected a dict or (name, tensor) pairs, not {type(items).__name__}"
        )
    return items


def copied_pairs(given: Any) -> Collection[Any]:
    """The pairs of a module, dict or iterable. An iterator may reuse its buffer, so we clone."""
    items = pairs_of(given.state_dict() if isinstance(given, torch.nn.Module) else given)
    if isinstance(items, Collection):
        return items
    with drain_on_error(stream := iter(items)):
        return [(name, tensor.detach().clone()) for name, tensor in map(check_pair, stream)]


def check_pair(item: Any) -> tuple[str, torch.Tensor]:
    match item:
        case (str() as name, torch.Tensor() as tensor):
            return name, tensor
        case (str() as name, other):
            raise WeightUpdateError(f"{name} is a {type(other).__name__}, not a tensor")
    raise WeightUpdateError(f"expected a (name, tensor) pair, not {item!r:.60}")


def check_format(load_format: Any, *known: str) -> None:
    if load_format not in (None, *known):
        raise WeightUpdateError(f"load_format {load_format!r} is not one of {(None, *known)}")


def require_data(name: str, tensor: torch.Tensor, shape: tuple[int, ...] | None = None) -> None:
    if tensor.numel() == 0 or hasattr(tensor, "full_tensor"):
        raise WeightUpdateError(f"{name} is a shard (ZeRO-3 or FSDP); gather it first")
    if tensor.dtype not in _FLOATS:
        raise WeightUpdateError(
            f"{name} has dtype {tensor.dtype}; send unquantized floats. {_IF_PACKED}"
        )
    if tensor.is_meta or tensor.layout != torch.strided:
        raise WeightUpdateError(f"{name} holds no dense data: it is on 'meta', or sparse")
    if tensor.untyped_storage().nbytes() == 0:
        raise WeightUpdateError(f"{name} has had its storage freed; gather or reload it first")
    if shape is not None and tensor.shape != shape:
        hint = f". {_IF_PACKED}" if tensor.shape[1:] == (1,) else ""  # 4 bits, stored as floats
        raise WeightUpdateError(
            f"{name} has shape {list(tensor.shape)}, and the engine's has {list(shape)}{hint}"
        )


def not_finite(tensors: Mapping[str, torch.Tensor], dtype: torch.dtype) -> list[str]:
    """The names that would not be finite in `dtype`, found with one wait for each device."""
    batches, bad = defaultdict(list), []
    for name, tensor in tensors.items():
        batches[tensor.device, tensor.dtype].append(name)
    for names in batches.values():
        peaks = torch.stack(torch._foreach_norm([tensors[name] for name in names], torch.inf))
        is_finite = (peaks.double() <= torch.finfo(dtype).max).tolist()
        bad += [name for name, ok in zip(names, is_finite, strict=True) if not ok]
    return bad


@contextmanager
def unchanged_on_error() -> Iterator[None]:
    """For the steps before any write: an error says that the weights are unchanged."""
    try:
        yield
    except (ConfigError, WeightUpdateError) as problem:
        kind = type(problem) if isinstance(problem, WeightUpdateError) else WeightUpdateError
        raise kind(problem.reason, aftermath=UNCHANGED) from problem.__cause__


@contextmanager
def drain_on_error(items: Any) -> Iterator[None]:
    """Use up an iterator after an error, as other ranks may be waiting in its later gathers."""
    try:
        yield
    except Exception:
        if isinstance(items, Iterator):
            with suppress(Exception):
                deque(items, maxlen=0)
        raise
