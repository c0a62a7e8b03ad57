"""What a client needs of the way to its servers."""

from collections.abc import AsyncGenerator, Collection
from typing import Any, Protocol

from sidecar.client.loop import Work
from sidecar.client.tee import Tee
from sidecar.protocol.call import Call
from sidecar.protocol.generate import Generate


class Transport(Protocol):
    """A `Connection` to one server, or a router's `Switchboard`. An event loop runs its work.

    `names` are those of the tensors that a call brings, by the time they are sent.
    """

    num_servers: int

    def call(self, call: Call[Any]) -> Work: ...

    def events(self, call: Generate) -> AsyncGenerator[Any, None]:
        """It yields None once the requests are taken, and then the replies."""

    def upload(self, call: Call[Any], tee: Tee, names: Collection[str]) -> Work:
        """With its tensors as safetensors files, which come through `tee`."""

    def share(self, call: Call[Any], handles: list[Any], names: Collection[str]) -> Work:
        """With CUDA IPC handles, a set for each server. Those that are sent are taken out."""

    def close(self) -> None: ...
