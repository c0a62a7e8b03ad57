"""Applies one of slime's weight deltas to a checkpoint's files, in place.

A delta is a folder of safetensors. Each entry is the zstd of a change to one tensor's bytes, and
the file's metadata has the checksum of the result.
"""

import json
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import numpy as np
from safetensors import safe_open

from sidecar.errors import WeightUpdateError, require_extra
from sidecar.weights.folder import Folder

INDEX = "model.safetensors.index.json"
_NUM_THREADS = 8  # zstd, numpy and the hashes all let go of the GIL
_Number = Annotated[str, msgspec.Meta(pattern=r"^[0-9]{1,18}$")]


class _Terms(msgspec.Struct):
    """The metadata of a delta's index."""

    version: _Number
    base_version: _Number
    delta_encoding: Literal["xor", "overwrite"]
    compression_format: Literal["zstd"]
    checksum_format: Literal["xxh3-128", "blake3", "adler32"]


class _Index(msgspec.Struct):
    """A delta's index. It names the file of each tensor that has changed."""

    metadata: _Terms
    weight_map: dict[str, str]


def is_delta(folder: Path) -> bool:
    metadata = (Folder(folder).read_json(INDEX) or {}).get("metadata")
    return isinstance(metadata, dict) and "delta_encoding" in metadata


class Delta:
    """The changes from `version - 1` to `version`. Making one checks that they are all there."""

    def __init__(self, folder: Path, version: int) -> None:
        require_extra("slime", "blake3", "xxhash", "zstandard")
        source = Folder(folder)
        try:
            index = msgspec.convert(source.read_json(INDEX), _Index)
        except msgspec.ValidationError as problem:
            raise WeightUpdateError(f"{folder / INDEX} is no delta's index: {problem}") from None
        self._folder, self._terms = folder, index.metadata
        stated = int(self._terms.base_version), int(self._terms.version)
        if stated != (version - 1, version):
            raise WeightUpdateError(f"{folder} leads from version {stated[0]} to {stated[1]}")
        self._files = {}
        for name, file in index.weight_map.items():
            if (found := source.find(file)) is None:
                raise source.lacks(file)
            self._files[name] = found

    def apply(self, checkpoint: Path) -> None:
        places: dict[str, np.ndarray] = {}
        for file in checkpoint.glob("*.safetensors"):
            places |= _tensor_bytes(file)
        if strangers := self._files.keys() - places.keys():
            raise WeightUpdateError(
                f"{self._folder} changes {min(strangers)}, which the base lacks"
            )
        with ThreadPoolExecutor(_NUM_THREADS) as threads:
            list(threads.map(lambda name: self._change(name, places[name]), self._files))

    def _change(self, name: str, target: np.ndarray) -> None:
        import zstandard

        with safe_open(self._files[name], "np") as file:
            packed, checksum = file.get_tensor(name), (file.metadata() or {}).get(name)
        try:
            # No change is longer than a count, and a place and a value for each byte.
            reader = zstandard.ZstdDecompressor().stream_reader(packed.tobytes())
            is_xor = self._terms.delta_encoding == "xor"
            change = np.frombuffer(
                reader.read(target.size if is_xor else 4 + 5 * target.size), "u1"
            )
            if is_xor:
                target ^= change
            else:
                end = 4 + 4 * int(change[:4].view("<u4")[0])
                target[change[4:end].view("<u4")] = change[end:]
        except (zstandard.ZstdError, ValueError, IndexError) as problem:
            raise WeightUpdateError(f"{self._folder} has a bad {name}: {problem}") from None
        if _hash_function(self._terms.checksum_format)(target.data) != checksum:
            raise WeightUpdateError(
                f"{name} fails its checksum after {self._folder}; the trainer's base may not be "
                "the server's model_path"
            )


def _tensor_bytes(file: Path) -> dict[str, np.ndarray]:
    """Writable views of a file, which the safetensors library does not give."""
    with safe_open(file, "np"):  # it checks the header
        data = np.memmap(file, np.uint8, "r+")
    start = 8 + int.from_bytes(data[:8].tobytes(), "little")
    header = json.loads(data[8:start].tobytes())
    header.pop("__metadata__", None)
    return {name: data[start:][slice(*each["data_offsets"])] for name, each in header.items()}


def _hash_function(name: str) -> Callable[[memoryview], str]:
    import blake3
    import xxhash

    if name == "adler32":
        return lambda data: f"{zlib.adler32(data):08x}"
    if name == "blake3":
        return lambda data: blake3.blake3(data).hexdigest()
    return xxhash.xxh3_128_hexdigest
