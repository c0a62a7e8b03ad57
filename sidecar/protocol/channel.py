"""What carries a call: from the public methods to an engine, and from a frontend to a core."""

from collections.abc import AsyncIterator, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import Any, Protocol

from sidecar.protocol.call import Call, Result
from sidecar.protocol.generate import EngineRequest, Generate
from sidecar.protocol.outputs import Sink
from sidecar.protocol.replies import Reply


class Channel(Protocol):
    """The way to an engine: in this process, over HTTP, or over several replicas."""

    def call(self, call: Call[Result]) -> Result: ...

    async def async_call(self, call: Call[Result]) -> Result:
        """Only for calls that generate or score."""

    def stream(self, call: Generate) -> Iterator[Reply]:
        """The engine has taken the requests when this returns."""

    async def async_stream(self, call: Generate) -> AsyncIterator[Reply]: ...

    def checking(self) -> AbstractContextManager[None]:
        """The scope in which a call is built. Ranks that call together hear of a refusal in it."""

    def tokenizer(self) -> Any: ...

    def close(self) -> None: ...


class CoreLink(Protocol):
    """The way for requests to a core: in this process, behind ZMQ, or on rank 0."""

    def submit(self, requests: list[EngineRequest], sink: Sink) -> Future[Any]:
        """Done once the core has taken them. In this process, its result is the core's thread."""

    def cancel(self, sink: Sink) -> None: ...


class LocalBackend(CoreLink, Protocol):
    """A backend as the frontend in its own process sees it."""

    def call(self, call: Call[Result]) -> Result: ...

    def checking(self) -> AbstractContextManager[None]: ...
