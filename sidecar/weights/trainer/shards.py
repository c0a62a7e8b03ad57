"""Gathers whole tensors from parameters that FSDP2 or ZeRO-3 may have sharded."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch

from sidecar.weights.lora.reader import LoraPair
from sidecar.weights.named_tensors import require_data

BUCKET_BYTES = 512 * 2**20


class TensorSource(NamedTuple):
    """How to get one of a model's tensors: call `compute` while `parameters` are gathered."""

    parameters: Sequence[Any]
    compute: Callable[[], torch.Tensor]
    # The same weight and its LoRA factors, by the same gathers, if they can be served unmerged.
    compute_apart: Callable[[], tuple[torch.Tensor, LoraPair]] | None = None
    is_quantized: bool = False
    stored: torch.Tensor | None = None  # what holds the tensor as it is, apart from such factors


def whole(name: str, parameter: torch.Tensor) -> torch.Tensor:
    """The full tensor. For an FSDP2 shard, this is a collective."""
    tensor: Any = parameter.detach()
    tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
    require_data(name, tensor)
    return tensor.clone() if is_zero3(parameter) else tensor  # it must outlive its bucket


def is_sharded(sources: Mapping[str, TensorSource]) -> bool:
    return any(is_shard(each) for source in sources.values() for each in source.parameters)


def is_shard(parameter: torch.Tensor) -> bool:
    return is_zero3(parameter) or hasattr(parameter, "full_tensor")


def submodules(root: Any) -> list[Any]:
    """As `root.modules()`, but breadth first, which is several times faster."""
    found, seen = [root], {id(root), id(None)}
    for module in found:
        for child in module._modules.values():
            if id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return found


def parameters_of(root: Any) -> list[torch.Tensor]:
    """As `root.parameters()`, but faster, and a tied one comes once for each module."""
    return [p for each in submodules(root) for p in each._parameters.values() if p is not None]


def reshard(root: Any) -> None:
    """After a forward pass FSDP2 may show gathered copies, which the optimizer does not step."""
    for module in submodules(root):
        if is_fsdp2(module):
            module.reshard()


def gathered(sources: Mapping[str, TensorSource], bucket_bytes: int) -> Iterator[str]:
    """Yield each source's path while ZeRO-3 has its parameters gathered."""
    for paths in _buckets(sources, bucket_bytes):
        with _gathering([each for path in paths for each in sources[path].parameters]):
            yield from paths


def _buckets(sources: Mapping[str, TensorSource], bucket_bytes: int) -> Iterator[list[str]]:
    paths: list[str] = []
    total = 0
    for path, source in sources.items():
        size = sum(each.ds_numel * each.itemsize for each in source.parameters if is_zero3(each))
        if paths and total + size > bucket_bytes:
            yield paths
            paths, total = [], 0
        paths.append(path)
        total += size
    yield paths


def _gathering(parameters: list[Any]) -> AbstractContextManager[Any]:
    # Those that are there already belong to the caller's own gather, or are kept whole.
    absent = [each for each in parameters if is_zero3(each) and each.ds_status.name != "AVAILABLE"]
    if not absent:
        return nullcontext()
    from deepspeed.runtime.zero import GatheredParameters

    return GatheredParameters(absent)


def is_fsdp2(module: Any) -> bool:
    return hasattr(type(module), "reshard")


def is_zero3(parameter: torch.Tensor) -> bool:
    return hasattr(parameter, "ds_id")
