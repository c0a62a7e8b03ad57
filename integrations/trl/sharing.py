"""Ranks that use one server: the first of them drives it, and the others only generate."""

from typing import Any

from sidecar.client.client import Client
from sidecar.interface import EngineInterface
from sidecar.weights.trainer.module import ModuleTensors, resume_weights


class SharedEngine:
    """Syncs and releases an engine once, however many ranks use it. All ranks call each method."""

    def __init__(self, engine: EngineInterface, accelerator: Any) -> None:
        self._engine, self._accelerator = engine, accelerator
        self._is_driver, self._is_any_shared = True, False
        if isinstance(engine, Client):
            from accelerate.utils import gather_object

            ours = engine.get_server_info()["server_id"]
            servers = gather_object([ours])
            self._is_driver = servers.index(ours) == accelerator.process_index
            self._is_any_shared = len(set(servers)) < len(servers)

    def wait_for_all(self) -> None:
        if self._is_any_shared:
            self._accelerator.wait_for_everyone()

    def release(self, tags: list[str] | None = None) -> None:
        if self._is_driver:
            self._engine.release_memory_occupation(tags)

    def resume(self) -> None:
        if self._is_driver:
            self._engine.resume_memory_occupation()

    def take_weights(self, model: Any, version: str) -> None:
        if not self._is_driver:
            return ModuleTensors(model).finish_passes()
        resume_weights(self._engine, model)
        self._engine.update_weights_from_model(model, weight_version=version)

    def differences(self, model: Any) -> list[str]:
        if self._is_driver:
            return self._engine.verify_weights(model)
        ModuleTensors(model).finish_passes(count=1)
        return []
