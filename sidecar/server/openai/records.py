"""The ids of files and batches, and their descriptions on disk, for a restarted server."""

import os
import secrets
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from starlette.exceptions import HTTPException

from sidecar.errors import Unavailable
from sidecar.notices import warn

VERSION = 1

_Item = TypeVar("_Item")


class _Stored(msgspec.Struct):
    """A record's file, with the version of its format."""

    version: int
    record: Any


class Records:
    """Stores structs of one kind, each as `ID.json`. Several servers may share the folder."""

    def __init__(self, folder: Path, prefix: str, kind: type) -> None:
        self._folder, self._prefix, self._kind = folder, prefix, kind

    def load(self, only: str | None = None) -> dict[str, Any]:
        """Read the records by id, oldest first. An unreadable one is skipped with a warning."""
        found = {}
        for path in sorted(self._folder.glob(f"{only or self._prefix}*.json")):
            try:
                stored = msgspec.json.decode(path.read_bytes(), type=_Stored)
                if stored.version != VERSION:
                    raise ValueError(f"its format has version {stored.version}, not {VERSION}")
                record: Any = msgspec.convert(stored.record, self._kind)
                if record.id != path.stem:
                    raise ValueError(f"it describes {record.id!r:.80}")
                found[record.id] = record
            except (OSError, ValueError) as problem:
                warn(f"{path} is not served: {problem}")
        return found

    def save(self, record: Any) -> None:
        """Write a record atomically."""
        draft = self._folder / f"{record.id}.{os.getpid()}.tmp"
        with writing(self._folder):
            draft.write_bytes(msgspec.json.encode(_Stored(VERSION, record)))
            draft.replace(self._folder / f"{record.id}.json")

    def delete(self, record_id: str) -> None:
        (self._folder / f"{record_id}.json").unlink(missing_ok=True)


def new_id(prefix: str) -> str:
    """Ids sort by age."""
    return f"{prefix}{time.time_ns():016x}{secrets.token_hex(4)}"


def find(items: Mapping[str, _Item], noun: str, wanted: str) -> _Item:
    if wanted not in items:
        raise HTTPException(404, f"there is no {noun} with the id {wanted!r:.80}")
    return items[wanted]


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Make the folder, which most servers never need, and turn disk errors into a 503."""
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        yield
    except OSError as problem:
        raise Unavailable(f"the server cannot write in its file_storage_path: {problem}") from None
