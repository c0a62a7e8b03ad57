"""Receives tensors that a trainer broadcasts, in a process group of their own."""

import math
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import torch
import torch.distributed as dist

from sidecar.errors import WeightUpdateError
from sidecar.nccl import join_nccl
from sidecar.weights.bucket import parse_dtype, reinterpret

Seconds = Annotated[float, msgspec.Meta(gt=0, le=7 * 86_400)]


class GroupOptions(msgspec.Struct, frozen=True):
    master_address: Annotated[str, msgspec.Meta(min_length=1)]
    master_port: Annotated[int, msgspec.Meta(ge=1, le=65_535)]
    rank_offset: Annotated[int, msgspec.Meta(ge=1)]  # rank 0 sends
    world_size: Annotated[int, msgspec.Meta(ge=2, le=2**20)]
    group_name: Annotated[str, msgspec.Meta(min_length=1)]
    backend: Literal["nccl", "gloo"]
    timeout: Seconds

    def __post_init__(self) -> None:
        if self.rank_offset >= self.world_size:
            raise ValueError("rank_offset must be less than world_size")


class Announced(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def num_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def parse_announcement(names: Any, dtypes: Any, shapes: Any) -> list[Announced]:
    try:
        rows = list(zip(names, dtypes, map(tuple, shapes), strict=True))
    except (TypeError, ValueError):
        raise WeightUpdateError("names, dtypes and shapes must be lists of one length") from None
    for name, _, shape in rows:
        if not all(isinstance(size, int) and size >= 0 for size in shape):
            raise WeightUpdateError(f"{name} has the shape {shape!r:.60}")
    return [Announced(name, parse_dtype(dtype), shape) for name, dtype, shape in rows]


class PeerGroup:
    """It is not registered with torch.distributed, so the trainer's own groups never meet it."""

    def __init__(self, options: GroupOptions, device: torch.device) -> None:
        self._options = options
        self._timeout = timedelta(seconds=options.timeout)
        is_nccl = options.backend == "nccl"
        if is_nccl and device.type != "cuda":
            raise WeightUpdateError('NCCL needs an engine on a GPU; pass backend="gloo"')
        self.device = device if is_nccl else torch.device("cpu")
        self._backend: Any = None
        try:
            self._backend = self._join()
        except RuntimeError as problem:
            raise WeightUpdateError(
                f"could not join the group {options.group_name!r} at {options.master_address}:"
                f"{options.master_port} within {options.timeout:g} s: {problem}"
            ) from problem

    @property
    def is_closed(self) -> bool:
        return self._backend is None

    def receive(self, num_bytes: int) -> torch.Tensor:
        """All bits set is NaN, so a message shorter than announced fails the update's check."""
        tensor = torch.full([num_bytes], 255, dtype=torch.uint8, device=self.device)
        try:
            self._backend.broadcast([tensor], dist.BroadcastOptions()).wait()
        except BaseException as problem:
            self.close()  # a late broadcast would land in the next call's tensor
            if not isinstance(problem, RuntimeError):
                raise
            raise WeightUpdateError(
                f"rank 0 of {self._options.group_name!r} sent nothing within "
                f"{self._options.timeout:g} s, or was lost, so the group is destroyed: {problem}"
            ) from problem
        return tensor

    def receive_each(self, announced: Sequence[Announced]) -> Iterator[tuple[str, torch.Tensor]]:
        for each in announced:
            yield each.name, self.receive(each.num_bytes).view(each.dtype).view(each.shape)

    def receive_bucket(self, announced: Sequence[Announced]) -> list[tuple[str, torch.Tensor]]:
        sizes = [each.num_bytes for each in announced]
        flat = self.receive(sum(sizes))
        pairs = zip(announced, flat.split(sizes), strict=True)
        return [
            (name, reinterpret(span, dtype).view(shape)) for (name, dtype, shape), span in pairs
        ]

    def close(self) -> None:
        backend, self._backend = self._backend, None
        if backend is not None and self._options.backend == "nccl":
            backend.abort()  # unlike a shutdown, it does not wait for peers

    def _join(self) -> Any:
        options, name = self._options, self._options.group_name
        store: dist.Store = dist.TCPStore(
            options.master_address, options.master_port, options.world_size, timeout=self._timeout
        )
        # The trainer's prefix, and then the two that torch adds when it makes the trainer's group.
        for prefix in (name, f"{name}/", f"{self.device.type}/"):
            store = dist.PrefixStore(prefix, store)
        place = (store, options.rank_offset, options.world_size)
        if options.backend == "gloo":
            return dist.ProcessGroupGloo(*place, timeout=self._timeout)
        return join_nccl(*place, self._timeout)
