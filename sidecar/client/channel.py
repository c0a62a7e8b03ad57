"""The channel of an engine in a server, or in several."""

from base64 import b64decode
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from sidecar.client.codec import with_images_as_text
from sidecar.client.loop import LoopThread
from sidecar.client.transport import Transport
from sidecar.client.weights import WeightSender
from sidecar.frontend.pause_tracker import PauseTracker
from sidecar.protocol.call import Call, Result
from sidecar.protocol.generate import Generate, SequenceCall
from sidecar.protocol.replicas import GetTokenizerFiles
from sidecar.protocol.replies import Reply
from sidecar.protocol.weights import ModelCall, TensorCall
from sidecar.text.tokenizer import load_from_files


class HttpChannel:
    """Carries calls over a transport. Blocking ones run on an event loop in a thread of ours.

    A router's state lives on that loop, so its calls from other loops cross to that one too.
    """

    def __init__(self, transport: Transport, weights_transport: str, is_router: bool) -> None:
        self._transport, self._is_router = transport, is_router
        self.loop = LoopThread(survives_forks=not is_router)
        self._weights = WeightSender(transport, self.loop, weights_transport)
        self._pauses = PauseTracker()
        self._tokenizer: Any = None

    def call(self, call: Call[Result]) -> Result:
        if isinstance(call, TensorCall | ModelCall):
            return self._weights.call(call)
        if isinstance(call, SequenceCall):
            self._pauses.before_waiting()
        with self._pauses.tracking(call, self.call):
            return self.loop.run(self._transport.call(with_images_as_text(call)))

    async def async_call(self, call: Call[Result]) -> Result:
        work = self._transport.call(with_images_as_text(call))
        return await (self.loop.async_run(work) if self._is_router else work)

    def stream(self, call: Generate) -> Iterator[Reply]:
        events = self.loop.iterate(self._transport.events(with_images_as_text(call)))
        next(events)
        return events

    async def async_stream(self, call: Generate) -> AsyncIterator[Reply]:
        events = self._transport.events(with_images_as_text(call))
        if self._is_router:
            events = self.loop.async_iterate(events)
        await anext(events)
        return events

    def checking(self) -> AbstractContextManager[None]:
        return nullcontext()

    def tokenizer(self) -> Any:
        if self._tokenizer is None:
            files = self.call(GetTokenizerFiles())
            self._tokenizer = load_from_files({name: b64decode(files[name]) for name in files})
        return self._tokenizer

    def close(self) -> None:
        """A router's unfinished calls fail, and a client's go on."""
        self._transport.close()
        if self._is_router:
            self.loop.close()
