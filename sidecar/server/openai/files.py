"""The files that batches read and write. They outlast the server."""

import hashlib
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import msgspec
from starlette.exceptions import HTTPException

from sidecar.server.openai.records import Records, find, new_id, writing
from sidecar.server.options import ServerOptions

MAX_FILES = 10_000
MAX_TOTAL_BYTES = 8 * 2**30
_DEFAULT_STORAGE = "~/.local/state/sidecar"


def storage_folder(options: ServerOptions) -> Path:
    """Where files are kept. By default each API key has a folder, so no other key reads them."""
    key = options.api_key
    name = hashlib.blake2b(key.encode(), digest_size=8).hexdigest() if key else "no-key"
    name += "-open" * (options.trusted_network and not key)  # nor what only this machine could read
    return Path(os.path.expanduser(options.file_storage_path or f"{_DEFAULT_STORAGE}/files-{name}"))


class File(msgspec.Struct):
    """OpenAI's file object, as clients get it and as it is stored."""

    id: str
    filename: str  # only ever shown
    purpose: str
    created_at: int
    bytes: int = 0
    object: str = "file"
    status: str = "processed"


class FileStore:
    """Keeps files on disk. One counts towards the limits from `begin`, and shows on `publish`."""

    def __init__(
        self, folder: Path, max_files: int = MAX_FILES, max_bytes: int = MAX_TOTAL_BYTES
    ) -> None:
        self.folder, self._max_files, self._max_bytes = folder, max_files, max_bytes
        self._records = Records(folder, "file-", File)
        self.published: dict[str, File] = self._records.load()
        self._num_files = len(self.published)
        self._num_bytes = sum(each.bytes for each in self.published.values())

    def begin(self, filename: str, purpose: str, file_id: str | None = None) -> File:
        if self._num_files >= self._max_files:
            raise HTTPException(413, f"the server keeps {self._max_files} files; delete some")
        self._num_files += 1
        return File(file_id or new_id("file-"), filename, purpose, int(time.time()))

    def append(self, file: File, data: bytes) -> None:
        if self._num_bytes + len(data) > self._max_bytes:
            problem = f"the server keeps {self._max_bytes} bytes of files; delete some"
            raise HTTPException(413, problem)
        path = self.folder / file.id
        with writing(self.folder):
            try:
                with path.open("ab") as stream:
                    stream.write(data)
            except OSError:
                if path.exists():
                    os.truncate(path, file.bytes)  # no half of a line stays
                raise
        file.bytes += len(data)
        self._num_bytes += len(data)

    def publish(self, file: File) -> None:
        """Show a file to clients. If saving fails, they still see it until the server stops."""
        self.published[file.id] = file
        self._records.save(file)

    def recover(self, filename: str, purpose: str, file_id: str) -> tuple[File, int]:
        """Cut a killed server's file to its whole lines. Return it, and their number."""
        if file_id in self.published:
            self._num_bytes -= self.published.pop(file_id).bytes
        else:
            self._num_files += 1
        file, num_lines = File(file_id, filename, purpose, int(time.time())), 0
        with writing(self.folder), (self.folder / file_id).open("a+b") as stream:
            stream.seek(0)
            for line in stream:
                if line.endswith(b"\n"):
                    file.bytes, num_lines = file.bytes + len(line), num_lines + 1
            stream.truncate(file.bytes)
        self._num_bytes += file.bytes
        return file, num_lines

    def get(self, file_id: str) -> File:
        return find(self.published, "file", file_id)

    def open(self, file_id: str) -> BinaryIO:
        """Open a file's content, which stays readable if the file is deleted."""
        file = self.get(file_id)
        try:
            return (self.folder / file.id).open("rb")
        except FileNotFoundError:
            self.remove(file)
            raise HTTPException(404, f"the file {file_id} is gone from the server's disk") from None

    def remove(self, file: File) -> None:
        self.published.pop(file.id, None)
        with suppress(NotADirectoryError):
            self._records.delete(file.id)
            (self.folder / file.id).unlink(missing_ok=True)
        self._num_files -= 1
        self._num_bytes -= file.bytes
