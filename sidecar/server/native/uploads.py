"""Writes a body of safetensors files, end to end, to disk as it arrives."""

import asyncio
from collections.abc import AsyncIterator
from pathlib import Path

import msgspec

from sidecar.errors import WeightUpdateError
from sidecar.weights.transfer.cuda_ipc import Count

MAX_FILES = 2**14
MAX_HEADER_BYTES = 32 * 2**20
_BLOCK_BYTES = 8 * 2**20


class _Entry(msgspec.Struct):
    """What is read of a tensor's entry in a safetensors header."""

    data_offsets: tuple[Count, Count] = (0, 0)  # `__metadata__` has none


class _Body:
    """A request's chunks, read by counts of bytes."""

    def __init__(self, chunks: AsyncIterator[bytes]) -> None:
        self._chunks, self._buffer = chunks, bytearray()

    async def has(self, count: int) -> bool:
        while len(self._buffer) < count and (chunk := await anext(self._chunks, None)) is not None:
            self._buffer += chunk
        return len(self._buffer) >= count

    async def take(self, count: int) -> bytearray:
        if not await self.has(count):
            raise WeightUpdateError("the body ends within a safetensors file")
        taken = self._buffer[:count]
        del self._buffer[:count]
        return taken


async def save_files(chunks: AsyncIterator[bytes], folder: Path) -> list[str]:
    """Only a file's length is read here. The library checks the rest when it opens the file."""
    body = _Body(chunks)
    paths: list[str] = []
    while await body.has(1):
        if len(paths) == MAX_FILES:
            raise WeightUpdateError(f"the body has over {MAX_FILES} safetensors files")
        head, num_bytes = await _read_head(body, len(paths) + 1)
        paths.append(str(folder / f"{len(paths)}.safetensors"))
        try:
            with open(paths[-1], "wb") as file:
                file.write(head)
                for start in range(0, num_bytes, _BLOCK_BYTES):
                    block = await body.take(min(_BLOCK_BYTES, num_bytes - start))
                    await asyncio.to_thread(file.write, block)
        except OSError as problem:
            raise WeightUpdateError(
                f"the server's TMPDIR cannot hold the tensors: {problem}"
            ) from None
    return paths


async def _read_head(body: _Body, number: int) -> tuple[bytearray, int]:
    """A file's bytes up to its tensors, and how many follow."""
    prefix = await body.take(8)
    if (length := int.from_bytes(prefix, "little")) > MAX_HEADER_BYTES:
        raise WeightUpdateError(f"file {number} of the body is not in the safetensors format")
    header = await body.take(length)
    try:
        entries = msgspec.json.decode(header, type=dict[str, _Entry | None])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as problem:
        raise WeightUpdateError(f"safetensors file {number} has a bad header: {problem}") from None
    ends = [entry.data_offsets[1] for entry in entries.values() if entry]
    return prefix + header, max(ends, default=0)
