"""The tensor-parallel ranks as the model and the runner use them: collectives and orders."""

import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from typing import Any, TypeVar

import msgspec
import torch
import torch.distributed as dist

from sidecar.distributed.links import SHUT_DOWN, Links
from sidecar.distributed.orders import ORDERS, Order
from sidecar.distributed.process_group import CUMEM, cumem_setting, host_store, new_group
from sidecar.errors import EngineStateError

_ANSWERS = "answers"  # a lane
_ABORT_S = 10

_Result = TypeVar("_Result")


class Ranks:
    """The interface, and its form for an engine on one device, where each method does nothing."""

    rank, size, is_group = 0, 1, False

    def tell(self, order: Order) -> None:
        """From rank 0, have the others carry out `order`. On them, it does nothing."""

    def together(self, action: Callable[[], _Result]) -> list[_Result]:
        """Each rank's result of `action`. If any raises, all do, and they stay in step."""
        return [action()]

    def in_step(self) -> AbstractContextManager[None]:
        """The scope of work that all ranks do together. A fault or a stall in it ends them."""
        return nullcontext()

    def broadcast(self, tensor: torch.Tensor) -> torch.Tensor:
        """In place, from rank 0."""
        return tensor

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """In place."""
        return tensor

    def stack(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor[None]

    def require_alive(self) -> None:
        pass

    def close(self, cause: str = SHUT_DOWN) -> None:
        pass


class Group(Ranks):
    """A split engine's ranks: messages go over `links`, and tensors over NCCL or gloo."""

    is_group = True

    def __init__(self, links: Links, device: torch.device) -> None:
        self.rank, self.size, self._links = links.rank, links.size, links
        self._is_nccl = device.type == "cuda"
        with links.in_step():
            self._backend: Any = self._join()
        # It starts now, since an exit handler may start no thread.
        self._ender = threading.Thread(target=self._end, name="sidecar-abort", daemon=True)
        self._ender.start()

    def tell(self, order: Order) -> None:
        if self.rank == 0:
            self._links.send(ORDERS, msgspec.msgpack.encode(order))

    def together(self, action: Callable[[], _Result]) -> list[_Result]:
        try:
            result = action()
        except Exception as problem:
            self._links.exchange(_ANSWERS, [None, str(problem)])
            raise
        answers = self._links.exchange(_ANSWERS, [result, None])
        for rank, (_, refusal) in enumerate(answers):
            if refusal is not None:
                raise EngineStateError(f"on rank {rank}, {refusal}")
        return [each for each, _ in answers]

    def in_step(self) -> AbstractContextManager[None]:
        return self._links.in_step()

    def broadcast(self, tensor: torch.Tensor) -> torch.Tensor:
        self._run("broadcast", [tensor], options=dist.BroadcastOptions())
        return tensor

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        self._run("allreduce", [tensor], options=dist.AllreduceOptions())
        return tensor

    def stack(self, tensor: torch.Tensor) -> torch.Tensor:
        out = tensor.new_empty(self.size, *tensor.shape)
        options = dist.distributed_c10d.AllgatherOptions()
        self._run("_allgather_base", out.view(-1), tensor.view(-1), options=options)
        return out

    def require_alive(self) -> None:
        self._links.require_alive()

    def close(self, cause: str = SHUT_DOWN) -> None:
        """Drop the graphs first: NCCL does not end while one holds its kernels."""
        self._links.fail(cause)
        self._ender.join(_ABORT_S)

    def _run(self, name: str, *tensors: Any, options: Any) -> None:
        self.require_alive()
        options.asyncOp = False  # so NCCL uses the current stream, and the host does not wait
        work = getattr(self._backend, name)(*tensors, options)
        if not self._is_nccl:
            work.wait()

    def _join(self) -> Any:
        links, timeout = self._links, timedelta(seconds=self._links.timeout)
        if self.rank == 0:
            store = host_store(links.host, 0, timeout)
            links.send(_ANSWERS, [host := links.host, store.port, cumem_setting()])
        else:
            host, port, cumem = links.receive(_ANSWERS)
            if cumem != cumem_setting():  # as in a process that was started on another machine
                os.environ[CUMEM] = cumem
            store = dist.TCPStore(host, port, timeout=timeout)
        if self._is_nccl:
            # Or NCCL ties a graph's buffers to physical pages, which a resume replaces. It stays
            # set, since NCCL reads it late.
            os.environ["NCCL_GRAPH_REGISTER"] = "0"
        backend = "nccl" if self._is_nccl else "gloo"
        return new_group(backend, store, self.rank, self.size, timeout, host)

    def _end(self) -> None:
        """It ends the collectives in which our stream waits, or with gloo, other ranks."""
        self._links.when_failed((has_failed := threading.Event()).set)  # after earlier listeners
        has_failed.wait()
        if self._is_nccl:
            self._backend.abort()
        self._backend = None
