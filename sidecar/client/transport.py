"""What a client needs of the way to its servers."""

from collections.abc import AsyncGenerator
from typing import Any, NamedTuple, Protocol

from sidecar.client.loop import Work
from sidecar.protocol.call import Call
from sidecar.protocol.generate import Generate


class SharedTensors(NamedTuple):
    """Tensors on their way as CUDA IPC handles."""

    names: list[str]
    unsent: list[Any]  # a set of handles for each server, which is taken out when it is sent


class Transport(Protocol):
    """A `Connection` to one server, or a router's `Switchboard`. An event loop runs its work."""

    num_servers: int

    def call(self, call: Call[Any]) -> Work:
        """A call's `named_tensors` are a `Tee` of safetensors files, or `SharedTensors`."""

    def events(self, call: Generate) -> AsyncGenerator[Any, None]:
        """It yields None once the requests are taken, and then the replies."""

    def close(self) -> None: ...
