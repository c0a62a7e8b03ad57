"""The ways in which LoRA adapters reach the engine, and leave it."""

import os
from typing import Any

from sidecar.config import EngineConfig
from sidecar.core.core_thread import CoreThread
from sidecar.errors import ConfigError, WeightUpdateError
from sidecar.protocol.weights import AdapterCall, LoadLoraAdapter, LoadLoraAdapterFromTensors
from sidecar.weights.folder import Folder
from sidecar.weights.lora.reader import (
    adapter_config,
    adapter_files,
    check_adapter_config,
    read_adapter,
)
from sidecar.weights.named_tensors import drain_on_error, unchanged_on_error

MAX_NAME_LENGTH = 1024
_DEFAULT_RANK = 16


class AdapterLoader:
    """Serves the calls that load and unload adapters."""

    def __init__(self, core: CoreThread) -> None:
        self._core = core

    def call(self, call: AdapterCall) -> dict[str, str]:
        name = call.lora_name
        version = None if call.weight_version is None else str(call.weight_version)
        match call:
            case LoadLoraAdapter(path):
                self._from_disk(name, path, version)
            case LoadLoraAdapterFromTensors(tensors, config):
                self._from_tensors(name, tensors, config, version)
            case _:
                with self._core.borrow() as core:
                    core.weight_manager.drop_adapter(name, version)
        return self._core.call(lambda core: core.weight_manager.loaded_adapters())

    def _from_disk(self, name: Any, path: Any, version: str | None) -> None:
        with unchanged_on_error():
            check_adapter_name(name)
            if not (isinstance(path, str | os.PathLike) and path):
                raise WeightUpdateError(
                    f"lora_path must be a folder or a name on the Hub, not {path!r:.60}"
                )
            config, tensors = adapter_files(Folder(path))
        self._from_tensors(name, tensors, config, version, os.fspath(path))

    def _from_tensors(
        self, name: Any, tensors: Any, config: Any, version: str | None, source: str = "tensors"
    ) -> None:
        with unchanged_on_error(), drain_on_error(tensors):
            check_adapter_name(name)
            bank, names = self._core.call(
                lambda core: (core.weight_manager.adapters(), core.weights.names)
            )
            fused = bank.fuse(read_adapter(check_adapter_config(config), tensors, names))
        # A new adapter is in nobody's way. Should another thread load its name first, look again.
        for waits in (False, True):
            with self._core.borrow(waits_for_requests=waits) as core:
                if waits or (name not in bank.sources and version is None):
                    with unchanged_on_error():
                        core.weight_manager.put_adapter(name, source, fused, version)
                    break

    def load_at_start(self, config: EngineConfig) -> None:
        for name, path in config.adapter_paths.items():
            try:
                self._from_disk(name, path, None)
            except WeightUpdateError as problem:
                raise ConfigError(f"cannot load the adapter {name!r}: {problem}") from None


def is_adapter_name(name: Any) -> bool:
    return isinstance(name, str) and 0 < len(name) <= MAX_NAME_LENGTH and name.isprintable()


def check_adapter_name(name: Any) -> None:
    if not is_adapter_name(name):
        raise WeightUpdateError(f"lora_name must be 1 to {MAX_NAME_LENGTH} printable characters")


def max_lora_rank(config: EngineConfig) -> int:
    if config.max_lora_rank:
        return config.max_lora_rank
    folders = map(Folder, config.adapter_paths.values())
    ranks: list[Any] = [adapter_config(folder).get("r") for folder in folders]
    return max([_DEFAULT_RANK, *(each for each in ranks if each in range(257))])
