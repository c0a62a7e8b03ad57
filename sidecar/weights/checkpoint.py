"""Reads a checkpoint from a folder, a GGUF file or the Hugging Face Hub."""

import copy
import json
import os
from collections.abc import Iterator
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import msgspec
import torch
from safetensors import SafetensorError, safe_open

from sidecar.errors import ConfigError
from sidecar.notices import warn
from sidecar.weights.gguf_file import GgufFile


class Checkpoint:
    def __init__(
        self,
        path: str | os.PathLike[str],
        revision: str | None = None,
        load_format: str | None = None,
    ) -> None:
        if not (isinstance(path, str | os.PathLike) and path):
            raise ConfigError(f"model_path must be a folder or a name on the Hub, not {path!r:.60}")
        self.path = os.fspath(path)
        self._revision = revision
        self._folder = Path(path).expanduser()
        is_file = os.path.isfile(self._folder)
        is_named_so = self.path.endswith(".gguf") and not os.path.isdir(self._folder)
        if not is_file and (is_named_so or load_format == "gguf"):
            raise ConfigError(f"there is no GGUF file at {self.path!r}; pass a local file's path")
        self._gguf = GgufFile(self._folder) if is_file else None

    def config(self) -> dict[str, Any]:
        if self._gguf:
            return copy.deepcopy(self._gguf.config)
        config = self.read_json("config.json")
        if config is None:
            raise ConfigError(f"{self.path!r} has no config.json")
        return config

    def eos_ids(self, config: dict[str, Any]) -> set[int]:
        ids: list[object] = []
        for source in (config, self.read_json("generation_config.json") or {}):
            listed = source.get("eos_token_id")
            ids += listed if isinstance(listed, list) else [listed]
        if nested := [each for each in ids if isinstance(each, list | dict)]:
            raise ConfigError(
                f"eos_token_id must be an id or a list of ids; it has {nested[0]!r:.60}"
            )
        if others := [each for each in ids if each is not None and type(each) is not int]:
            warn(f"eos_token_id has {others[0]!r:.60}, which is no id: samples do not stop at it")
        return {token for token in ids if type(token) is int}

    def tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        for file in self.weight_files():
            yield from read_tensors(file, self._gguf)

    def read_json(self, name: str, kind: type = dict) -> Any:
        file = self.find(name)
        if file is None:
            return None
        try:
            content = json.loads(file.read_text(encoding="utf-8-sig"))
        except ValueError as problem:
            raise ConfigError(f"{file} is not valid JSON: {problem}") from problem
        if not isinstance(content, kind):
            raise ConfigError(f"{file} must hold a JSON {'object' if kind is dict else 'array'}")
        return content

    def find(self, name: str) -> Path | None:
        if self._gguf:
            return None
        if self._folder.is_dir():
            return self._folder / name if (self._folder / name).is_file() else None
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

        try:
            return Path(hf_hub_download(self.path, name, revision=self._revision))
        except Exception as problem:
            # Offline, a file that is not cached counts as absent, unless nothing is cached.
            is_unreachable = isinstance(problem, LocalEntryNotFoundError) and name == "config.json"
            if isinstance(problem, EntryNotFoundError) and not is_unreachable:
                return None
            raise ConfigError(
                f"{self.path!r} is not a folder, and the Hugging Face Hub gave no {name} for it: "
                f"{problem}"
            ) from problem

    def weight_files(self) -> list[Path]:
        if self._gguf:
            self._gguf.check_whole()
            return [self._gguf.file]
        for name in ("model.safetensors", "pytorch_model.bin"):
            if file := self.find(name):
                return [file]
            if index := self.read_json(f"{name}.index.json"):
                try:
                    places = msgspec.convert(index.get("weight_map"), dict[str, str])
                except msgspec.ValidationError:
                    raise ConfigError(
                        f"{name}.index.json in {self.path!r} has no weight_map of file names"
                    ) from None
                shards = {each: self.find(each) for each in sorted({*places.values()})}
                if missing := [each for each, file in shards.items() if file is None]:
                    raise ConfigError(f"{self.path!r} lacks the shard {missing[0]}")
                return [file for file in shards.values() if file]
        raise ConfigError(
            f"{self.path!r} has no model.safetensors or pytorch_model.bin; "
            'pass load_format="dummy" to start without weights'
        )


def read_tensors(file: Path, gguf: GgufFile | None = None) -> Iterator[tuple[str, torch.Tensor]]:
    try:
        if gguf:
            yield from gguf.tensors()
        elif file.suffix == ".safetensors":
            with safe_open(file, "pt") as shard:
                yield from ((name, shard.get_tensor(name)) for name in shard.offset_keys())
        else:
            content = torch.load(file, "cpu", weights_only=True, mmap=True)
            if not isinstance(content, dict):
                raise ConfigError(f"{file} holds a {type(content).__name__}, not named tensors")
            yield from content.items()
    except (SafetensorError, RuntimeError, OSError, EOFError, UnpicklingError) as problem:
        raise ConfigError(f"cannot read {file}: {problem}") from problem
