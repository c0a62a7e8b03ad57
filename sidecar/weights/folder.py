"""Finds and reads the files of a local folder, or of a repository on the Hugging Face Hub."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from sidecar.errors import ConfigError

# By name, since the Hub's client has changed its HTTP library.
_NO_CONNECTION = ("OfflineModeIsEnabled", "ConnectError", "ConnectTimeout")


class Folder:
    """A model's or an adapter's files. On the Hub, only a 404, cached or not, means it is absent.

    If the first missing file is missing for want of a connection, only the cache is used from then
    on. So an outage in mid-download never passes for a model that lacks some files.
    """

    def __init__(self, path: str | os.PathLike[str], revision: str | None = None) -> None:
        self.path, self.revision = os.fspath(path), revision
        self.local = Path(path).expanduser()
        self._is_offline: bool | None = None  # None until a file has been missed

    def find(self, name: str) -> Path | None:
        if os.path.isabs(name) or ".." in Path(name).parts:
            raise ConfigError(f"{self.path!r} names the file {name!r:.80}, which is outside it")
        if os.path.exists(self.local):
            return _if_there(self.local / name)
        from huggingface_hub import hf_hub_download

        try:
            offline = bool(self._is_offline)
            return Path(
                hf_hub_download(self.path, name, revision=self.revision, local_files_only=offline)
            )
        except Exception as problem:
            if self._is_absent(name, problem):
                return None
            raise ConfigError(
                f"{self.path!r} is not a folder, and the Hugging Face Hub gave no {name} for it: "
                f"{problem.__cause__ or problem}"
            ) from problem

    def lacks(self, what: str) -> ConfigError:
        if self._is_offline:
            return ConfigError(
                f"{self.path!r} is not a folder, the Hugging Face Hub is out of reach, and its "
                f"cache has no {what}"
            )
        return ConfigError(f"{self.path!r} has no {what}")

    def read_json(self, name: str, kind: type = dict) -> Any:
        file = self.find(name)
        if file is None:
            return None
        try:
            content = json.loads(file.read_bytes(), parse_int=_number)
        except ValueError as problem:
            raise ConfigError(f"{file} is not valid JSON: {problem}") from problem
        if not isinstance(content, kind):
            raise ConfigError(f"{file} must hold a JSON {'object' if kind is dict else 'array'}")
        return content

    def _is_absent(self, name: str, problem: Exception) -> bool:
        from huggingface_hub import _CACHED_NO_EXIST, try_to_load_from_cache
        from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

        if not isinstance(problem, EntryNotFoundError):
            return False
        cause = problem.__cause__ if isinstance(problem, LocalEntryNotFoundError) else problem
        if self._is_offline is None:
            self._is_offline = type(cause).__name__ in _NO_CONNECTION
        return (
            self._is_offline
            or getattr(getattr(cause, "response", None), "status_code", None) == 404
            or try_to_load_from_cache(self.path, name, revision=self.revision) is _CACHED_NO_EXIST
        )


def read_tensors(file: Path) -> Iterator[tuple[str, torch.Tensor]]:
    try:
        if file.suffix == ".safetensors":
            with safe_open(file, "pt") as shard:
                yield from ((name, shard.get_tensor(name)) for name in shard.offset_keys())
        else:
            content = torch.load(file, "cpu", weights_only=True, mmap=True)
            if not isinstance(content, dict):
                raise ConfigError(f"{file} holds a {type(content).__name__}, not named tensors")
            yield from content.items()
    except (SafetensorError, RuntimeError, OSError, EOFError, UnpicklingError) as problem:
        raise ConfigError(f"cannot read {file}: {problem}") from problem


def _if_there(file: Path) -> Path | None:
    """Windows and macOS would find it in any letter case, so here it must not pass for absent."""
    if file.is_file():
        return file
    for other in file.parent.glob("*"):
        if other.name.lower() == file.name.lower() and other.is_file():
            raise ConfigError(f"{other} differs from {file.name} in letter case; rename it")
    return None


def _number(digits: str) -> int | float:
    """A tokenizer with no limit states 10**30, and messages to other ranks hold only 64 bits."""
    return int(digits) if len(digits) < 19 else float(digits)
