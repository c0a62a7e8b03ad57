"""`/pull_weights`: keeps a checkpoint on this machine in step with what a trainer publishes.

Version N is the folder `weight_v00000N`, with a whole checkpoint or a delta to the version before.
Version 0 is the engine's own checkpoint.
"""

import fcntl
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

import msgspec
from safetensors import SafetensorError

from sidecar.errors import WeightUpdateError
from sidecar.weights.checkpoint.deltas import Delta, is_delta
from sidecar.weights.checkpoint.reader import Checkpoint

_STATE = ".sidecar-pull"  # it marks the folder as ours to overwrite, and is the lock
_CONFIG, _HIDDEN_CONFIG = "config.json", ".config.json"
_COPIED = (".json", ".safetensors")


class _State(msgspec.Struct):
    """What a local folder holds."""

    format_version: Literal[1]
    weight_version: int
    origin: list[tuple[str, int, int]]  # each published file's path, size and time

    def is_of(self, version: int, folder: Path) -> bool:
        """Whether it is this run's version, whose files the trainer may since have deleted.

        A delta's checksums would miss another run's values in the tensors that it leaves alone.
        """
        if self.weight_version != version or {Path(x[0]).parent for x in self.origin} != {folder}:
            return False
        with suppress(FileNotFoundError):
            return {*_origin(folder)} <= {*self.origin}
        return True


def pull(local: Path, source: Path, version: int, base: Checkpoint) -> None:
    """Servers on one machine may share `local`. While it is not whole, it has no config.json."""

    def folder_of(number: int) -> Path:
        if not number and base.has_adapter:
            raise WeightUpdateError("version 0 is model_path, which must not hold an adapter")
        return source / f"weight_v{number:06d}" if number else base.weight_files()[0].parent

    def published(number: int) -> Path:
        if not (folder := folder_of(number)).is_dir():
            raise WeightUpdateError(f"source_dir has no {folder.name}", "target_version")
        return folder

    try:
        origin = _origin(published(version))
        with _locked(local) as held:
            if held and (held.weight_version, held.origin) == (version, origin):
                return
            first, is_held = version, False
            while first and not is_held and is_delta(published(first)):
                first -= 1
                is_held = held is not None and held.is_of(first, folder_of(first))
            deltas = [Delta(published(each), each) for each in range(first + 1, version + 1)]
            files = [] if is_held else _checkpoint_files(published(first), local)

            (local / _STATE).write_bytes(b"")
            if files:
                _copy(files, local)
            else:
                (local / _CONFIG).rename(local / _HIDDEN_CONFIG)
            for each in deltas:
                each.apply(local)
            (local / _HIDDEN_CONFIG).rename(local / _CONFIG)
            (local / _STATE).write_bytes(msgspec.json.encode(_State(1, version, origin)))
    except (OSError, SafetensorError) as problem:
        is_read = not isinstance(problem, OSError) or str(source) in str(problem.filename)
        field = "source_dir" if is_read else "local_checkpoint_dir"
        raise WeightUpdateError(
            f"cannot pull version {version}: {field}: {problem}", field
        ) from None


@contextmanager
def _locked(local: Path) -> Iterator[_State | None]:
    """None if the folder is new, or its last pull broke off."""
    local.mkdir(parents=True, exist_ok=True)
    if any(local.iterdir()) and not (local / _STATE).exists():
        raise WeightUpdateError(
            f"local_checkpoint_dir {str(local)!r} holds other files, which a pull would replace; "
            "name a new or empty folder",
            "local_checkpoint_dir",
        )
    with open(local / _STATE, "ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            state = msgspec.json.decode((local / _STATE).read_bytes(), type=_State)
        except msgspec.DecodeError:
            state = None
        yield state if (local / _CONFIG).exists() else None


def _files(folder: Path) -> list[Path]:
    return sorted(each for each in folder.iterdir() if each.suffix in _COPIED and each.is_file())


def _origin(folder: Path) -> list[tuple[str, int, int]]:
    """A later run may publish other weights under the same number."""
    return [(str(each), each.stat().st_size, each.stat().st_mtime_ns) for each in _files(folder)]


def _checkpoint_files(folder: Path, local: Path) -> list[Path]:
    if folder.samefile(local):
        raise WeightUpdateError(
            f"local_checkpoint_dir is {folder}, which it would be copied from",
            "local_checkpoint_dir",
        )
    files = _files(folder)
    if folder / _CONFIG not in files or all(each.suffix != ".safetensors" for each in files):
        raise WeightUpdateError(f"{folder} must have a {_CONFIG} and safetensors")
    return files


def _copy(files: list[Path], local: Path) -> None:
    (local / _CONFIG).unlink(missing_ok=True)
    for each in _files(local):
        each.unlink()
    for each in files:
        shutil.copyfile(each, local / (_HIDDEN_CONFIG if each.name == _CONFIG else each.name))
