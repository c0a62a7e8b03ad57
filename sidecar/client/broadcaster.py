"""Sends a trainer's weights to an engine in another process, by broadcast."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import nullcontext, suppress
from datetime import timedelta
from typing import Any, Self

import torch
import torch.distributed as dist

from sidecar.client.weights import sendable
from sidecar.distributed.addresses import host_to_bind
from sidecar.distributed.process_group import host_store
from sidecar.errors import SidecarError, WeightUpdateError
from sidecar.interface import EngineInterface
from sidecar.memory.device import current_gpu
from sidecar.protocol.parsing import parse_options
from sidecar.protocol.weights import GROUP_NAME, InitWeightsUpdateGroup
from sidecar.weights.named_tensors import copied_pairs, unchanged_on_error
from sidecar.weights.transfer.update_group import announce_sender, join_peers

_LAST_BYTES_S = 2  # the engine may answer before our side of the last broadcast has returned


class Broadcaster:
    """Sends tensors to all ranks of an engine or a router, over NCCL or gloo.

    It makes the engine's calls too, so what is announced is what is sent. `address` is this
    machine's, as the engine reaches it. NCCL sends from the current GPU.
    """

    def __init__(
        self,
        engine: EngineInterface,
        address: str = "127.0.0.1",
        port: int = 0,
        *,
        backend: str = "nccl",
        group_name: str = GROUP_NAME,
        timeout: float = 600,
    ) -> None:
        if backend == "nccl" and not torch.cuda.is_available():
            raise WeightUpdateError('NCCL needs a sender with a GPU; pass backend="gloo"')
        self._engine, self._name = engine, group_name
        self._device = torch.device(f"cuda:{current_gpu()}" if backend == "nccl" else "cpu")
        info = engine.get_server_info()
        num_ranks = info["dp_size"] * info["tp_size"]
        fields: dict[str, Any] = {
            "master_address": address, "master_port": port or 1, "rank_offset": 1,
            "world_size": 1 + num_ranks, "group_name": group_name, "backend": backend,
            "timeout": timeout,
        }  # fmt: skip
        options = parse_options(fields, InitWeightsUpdateGroup, "argument", WeightUpdateError)
        store = host_store(host_to_bind(address), port, timedelta(seconds=options.timeout))
        fields["master_port"] = store.port  # with 0, the system has only now chosen it
        announce_sender(store)
        joining = _in_background(lambda: join_peers(store, 0, options))
        engine.init_weights_update_group(**fields)
        self._group: Any = joining.result()

    def send(
        self, named_tensors: Any, *, partial: bool = False, weight_version: str | None = None
    ) -> tuple[bool, str]:
        """As `update_weights_from_tensor`. An iterator's tensors are all copied first."""
        if (group := self._group) is None:
            raise WeightUpdateError("this broadcaster is closed; make a new one")
        with unchanged_on_error():
            pairs = list(sendable(copied_pairs(named_tensors)))
        is_nccl = self._device.type == "cuda"
        for device in {tensor.device for _, tensor in pairs if tensor.is_cuda}:
            torch.cuda.current_stream(device).synchronize()  # another thread reads them

        def broadcast() -> None:
            with torch.cuda.device(self._device) if is_nccl else nullcontext():
                for _, tensor in pairs:
                    data = tensor.to(self._device).contiguous().view(-1).view(torch.uint8)
                    group.broadcast([data], dist.BroadcastOptions()).wait()

        sending = _in_background(broadcast)
        try:
            status = self._engine.update_weights_from_distributed(
                [name for name, _ in pairs], [tensor.dtype for _, tensor in pairs],
                [list(tensor.shape) for _, tensor in pairs], self._name, partial=partial,
                weight_version=weight_version,
            )  # fmt: skip
            sending.result()
        except BaseException as problem:
            if wait([sending], _LAST_BYTES_S).not_done or sending.exception():
                self.close()  # or the next call would receive what is left of this one
                cause = sending.done() and sending.exception()
                why = cause or "the engine did not take all tensors"
                problem.add_note(f"The broadcaster is closed: {why}")
            raise
        return status

    def close(self) -> None:
        """Destroy the group at both ends."""
        group, self._group = self._group, None
        if group is None:
            return
        with suppress(SidecarError):  # the engine may be gone
            self._engine.destroy_weights_update_group(self._name)
        if self._device.type == "cuda":
            group.abort()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()


def _in_background(action: Callable[[], Any]) -> Future[Any]:
    """On a daemon thread, since a collective that nobody joins waits until its timeout."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(action())
        except BaseException as problem:
            future.set_exception(problem)

    threading.Thread(target=run, name="sidecar-broadcast", daemon=True).start()
    return future
