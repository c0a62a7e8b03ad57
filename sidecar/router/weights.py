"""A client's sender of tensors, for several servers."""

from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
import torch

from sidecar.client.weights import WeightSender, as_files
from sidecar.weights.named_tensors import unchanged_on_error
from sidecar.weights.transfer import cuda_ipc

_Pairs = Iterable[tuple[str, torch.Tensor]]


class FanOutSender(WeightSender):
    """It also tells which tensors it sent, by which a replica is known to have caught up."""

    _connection: Any  # a Switchboard

    def _upload(self, path: str, pairs: _Pairs, options: dict[str, Any]) -> Any:
        names: list[str] = []

        def noting() -> Iterator[tuple[str, torch.Tensor]]:
            for name, tensor in pairs:
                names.append(name)
                yield name, tensor

        return self._connection.upload(path, as_files(noting()), options, names)

    def _share(self, path: str, pairs: _Pairs, options: dict[str, Any]) -> Any:
        """A handle counts one receiver, so each replica gets its own."""
        shared: list[list[tuple[str, cuda_ipc.CudaHandle]]] = []
        unsent: dict[int, Any] = {}
        try:
            for index in range(len(self._connection.urls)):
                with unchanged_on_error():
                    shared.append(cuda_ipc.share_all(pairs))
                unsent[index] = msgspec.to_builtins(shared[index])
            return self._connection.share(path, unsent, options, [name for name, _ in pairs])
        finally:
            for index in list(unsent):
                if unsent.pop(index, None):
                    cuda_ipc.give_back([handle for _, handle in shared[index]])
