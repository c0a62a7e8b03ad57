"""The files that batches read and write. They last as long as the server."""

import os
import time
from pathlib import Path
from typing import BinaryIO

import msgspec
from starlette.exceptions import HTTPException

from sidecar.errors import Unavailable
from sidecar.server.openai.listing import find, new_id

MAX_FILES = 10_000
MAX_TOTAL_BYTES = 8 * 2**30


class File(msgspec.Struct):
    id: str
    filename: str  # only ever shown
    purpose: str
    created_at: int
    bytes: int = 0
    object: str = "file"
    status: str = "processed"


class FileStore:
    """A file counts towards the limits from `begin`, and clients see it from `publish`."""

    def __init__(
        self, folder: Path, max_files: int = MAX_FILES, max_bytes: int = MAX_TOTAL_BYTES
    ) -> None:
        self.published: dict[str, File] = {}
        self._folder, self._max_files, self._max_bytes = folder, max_files, max_bytes
        self._num_files = self._num_bytes = 0
        folder.mkdir()

    def begin(self, filename: str, purpose: str) -> File:
        if self._num_files >= self._max_files:
            raise HTTPException(413, f"the server keeps {self._max_files} files; delete some")
        self._num_files += 1
        return File(new_id("file-"), filename, purpose, int(time.time()))

    def append(self, file: File, data: bytes) -> None:
        if self._num_bytes + len(data) > self._max_bytes:
            problem = f"the server keeps {self._max_bytes} bytes of files; delete some"
            raise HTTPException(413, problem)
        path = self._folder / file.id
        try:
            with path.open("ab") as stream:
                stream.write(data)
        except OSError as problem:
            if path.exists():
                os.truncate(path, file.bytes)  # no half of a line stays
            raise Unavailable(f"the server cannot write a file: {problem}") from None
        file.bytes += len(data)
        self._num_bytes += len(data)

    def publish(self, file: File) -> None:
        self.published[file.id] = file

    def get(self, file_id: str) -> File:
        return find(self.published, "file", file_id)

    def open(self, file_id: str) -> BinaryIO:
        """The result stays readable if the file is deleted."""
        return (self._folder / self.get(file_id).id).open("rb")

    def remove(self, file: File) -> None:
        self.published.pop(file.id, None)
        (self._folder / file.id).unlink(missing_ok=True)
        self._num_files -= 1
        self._num_bytes -= file.bytes
