"""Hands each chunk of one upload to each server that it goes to."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager

_CHUNKS_AHEAD = 8


class Tee:
    """A pipe with several readers. It goes at the pace of the slowest one that has not left."""

    def __init__(self) -> None:
        self.names: list[str] = []  # of the tensors that have been put in
        self._queues: list[asyncio.Queue[bytes | None]] = []
        self._has_begun = asyncio.Event()

    @contextmanager
    def reading(self) -> Iterator[AsyncIterator[bytes]]:
        """All readers must enter in one turn of the loop."""
        queue: asyncio.Queue[bytes | None] = asyncio.Queue(_CHUNKS_AHEAD)

        async def chunks() -> AsyncIterator[bytes]:
            while (chunk := await queue.get()) is not None:
                yield chunk

        self._queues.append(queue)
        self._has_begun.set()
        try:
            yield chunks()
        finally:
            self._queues.remove(queue)
            while not queue.empty():  # which wakes `put`
                queue.get_nowait()

    def give_up(self) -> None:
        self._has_begun.set()

    async def put(self, chunk: bytes | None) -> bool:
        """None ends the upload. Return whether anyone still reads."""
        await self._has_begun.wait()
        for queue in list(self._queues):
            if queue in self._queues:
                await queue.put(chunk)
        return bool(self._queues)
