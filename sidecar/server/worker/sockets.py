"""A pair of ZMQ sockets in a folder that only this user can open."""

import threading
from collections.abc import Iterator
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

import msgspec
import zmq

from sidecar.errors import ConfigError


class Channel:
    """Any thread may send, and never waits. One thread receives.

    What is sent while a frame is on its way goes in one frame, such as the reports of one step.
    """

    def __init__(self, folder: str, *, is_worker: bool) -> None:
        self._context = zmq.Context()
        self._outbox: SimpleQueue[msgspec.Raw | None] = SimpleQueue()
        self._push, self._pull = (self._context.socket(kind) for kind in (zmq.PUSH, zmq.PULL))
        names = ("up", "down") if is_worker else ("down", "up")
        for socket, name in zip((self._push, self._pull), names, strict=True):
            socket.hwm, socket.linger = 0, 0
            try:
                (socket.connect if is_worker else socket.bind)(f"ipc://{folder}/{name}")
            except zmq.ZMQError as problem:
                self._context.destroy()
                raise ConfigError(
                    f"cannot open a socket; set TMPDIR to a short path: {problem}"
                ) from None
        threading.Thread(target=self._keep_sending, name="sidecar-send", daemon=True).start()

    def send(self, message: msgspec.Struct) -> None:
        self._outbox.put(msgspec.Raw(msgspec.msgpack.encode(message)))

    def messages(self, kinds: Any) -> Iterator[Any]:
        """It ends when the channel is closed."""
        decoder = msgspec.msgpack.Decoder(list[kinds])
        with self._pull, suppress(zmq.ContextTerminated):
            while True:
                yield from decoder.decode(self._pull.recv())

    def close(self) -> None:
        self._outbox.put(None)
        self._context.term()

    def _keep_sending(self) -> None:
        with self._push, suppress(zmq.ContextTerminated):
            while True:
                batch = [self._outbox.get()]
                batch += [self._outbox.get() for _ in range(self._outbox.qsize())]
                if None in batch:
                    return
                self._push.send(msgspec.msgpack.encode(batch))
