"""Receives tensors that a trainer broadcasts, in a process group of their own."""

import math
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from sidecar.distributed.addresses import machine_id
from sidecar.distributed.process_group import CUMEM, cumem_setting, new_group
from sidecar.errors import WeightUpdateError
from sidecar.protocol.weights import InitWeightsUpdateGroup
from sidecar.weights.transfer.bucket import parse_dtype, reinterpret

_WIDEST_MISTAKE = 4  # as of float64 sent for bfloat16
_GUARD_BYTES = 8


class Announced(NamedTuple):
    """A tensor that the sender says it will broadcast."""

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
    """One rank's receiving end of a trainer's update group."""

    def __init__(self, options: InitWeightsUpdateGroup, device: torch.device) -> None:
        self._options = options
        is_nccl = options.backend == "nccl"
        if is_nccl and device.type != "cuda":
            raise WeightUpdateError('NCCL needs an engine on a GPU; pass backend="gloo"')
        self.device = device if is_nccl else torch.device("cpu")
        self._bytes: dict[str, Any] = {"dtype": torch.uint8, "device": self.device}
        host, port, size = options.master_address, options.master_port, options.world_size
        try:
            store = dist.TCPStore(host, port, size, timeout=timedelta(seconds=options.timeout))
            if is_nccl:
                require_same_cumem(store)
            self._backend: Any = join_peers(store, options.rank_offset, options)
        except (RuntimeError, OSError) as problem:
            raise WeightUpdateError(
                f"could not join the group {options.group_name!r} at {host}:{port} "
                f"within {options.timeout:g} s: {problem}"
            ) from problem

    @property
    def is_closed(self) -> bool:
        return self._backend is None

    def receive(self, num_bytes: int) -> torch.Tensor | None:
        """The next broadcast, or None if it was longer. What a shorter one leaves reads as NaN.

        Only gloo can tell either: NCCL's messages have no length.
        """
        if self._options.backend == "nccl":
            self._broadcast(tensor := torch.full([num_bytes], 255, **self._bytes))
            return tensor
        # gloo ends the process if a message does not fit. Pages that stay untouched cost nothing.
        room = torch.empty(_WIDEST_MISTAKE * num_bytes + _GUARD_BYTES, **self._bytes)
        tensor, guard = room[: num_bytes + _GUARD_BYTES].fill_(255).split([num_bytes, _GUARD_BYTES])
        self._broadcast(room)
        return tensor.clone() if guard.eq(255).all() else None

    def receive_each(self, announced: Sequence[Announced]) -> Iterator[tuple[str, torch.Tensor]]:
        for index, each in enumerate(announced):
            if (data := self.receive(each.num_bytes)) is None:
                for later in announced[index + 1 :]:  # so that the sender does not hang
                    self.receive(later.num_bytes)
                raise _too_long(f"{each.name}, as {each.dtype} of shape {list(each.shape)}")
            yield each.name, data.view(each.dtype).view(each.shape)

    def receive_bucket(self, announced: Sequence[Announced]) -> list[tuple[str, torch.Tensor]]:
        sizes = [each.num_bytes for each in announced]
        if (flat := self.receive(sum(sizes))) is None:
            raise _too_long("the bucket")
        pairs = zip(announced, flat.split(sizes), strict=True)
        return [
            (name, reinterpret(span, dtype).view(shape)) for (name, dtype, shape), span in pairs
        ]

    def close(self) -> None:
        backend, self._backend = self._backend, None
        if backend is not None and self._options.backend == "nccl":
            backend.abort()  # unlike a shutdown, it does not wait for peers

    def _broadcast(self, tensor: torch.Tensor) -> None:
        try:
            self._backend.broadcast([tensor], dist.BroadcastOptions()).wait()
        except BaseException as problem:
            self.close()  # a late broadcast would land in the next call's tensor
            if not isinstance(problem, RuntimeError):
                raise
            advice = f". A sender on this machine needs {CUMEM}={cumem_setting()}, as we have it"
            raise WeightUpdateError(
                f"rank 0 of {self._options.group_name!r} sent nothing within "
                f"{self._options.timeout:g} s, or was lost, so the group is destroyed: {problem}"
                f"{advice if tensor.is_cuda else ''}"
            ) from problem


def join_peers(store: dist.Store, rank: int, options: InitWeightsUpdateGroup) -> Any:
    """Join as `rank`, under the keys that a sender with SGLang's helper uses."""
    name, backend = options.group_name, options.backend
    # The trainer's prefix, and then the two that torch adds when it makes the trainer's group.
    for prefix in (name, f"{name}/", "cpu/" if backend == "gloo" else "cuda/"):
        store = dist.PrefixStore(prefix, store)
    size, host = options.world_size, options.master_address
    return new_group(backend, store, rank, size, timedelta(seconds=options.timeout), host)


def announce_sender(store: dist.Store) -> None:
    store.set(_cumem_key(cumem_setting()), "")


def require_same_cumem(store: dist.Store) -> None:
    """Refuse a sender whose NCCL would hang with ours. Only a `Broadcaster` announces it."""
    theirs = "1" if cumem_setting() == "0" else "0"
    if store.check([_cumem_key(theirs)]):
        raise WeightUpdateError(
            f"the sender has {CUMEM}={theirs}, and the engine {cumem_setting()}; on one machine, "
            "start both with the same"
        )


def _too_long(what: str) -> WeightUpdateError:
    return WeightUpdateError(
        f"rank 0 sent more bytes than it announced for {what}; check its dtype"
    )


def _cumem_key(setting: str) -> str:
    return f"sidecar/1/{machine_id()}/{CUMEM}={setting}"
