"""Which LoRA adapter the `model` of a request stands for."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from starlette.exceptions import HTTPException

from sidecar.config import EngineConfig
from sidecar.core.adapter_loader import is_adapter_name
from sidecar.errors import RequestError, name_some
from sidecar.protocol.control import GetState
from sidecar.server.worker.link import WorkerLink


class _NoSuchModel(HTTPException):
    """A 404 that names the request's `model` as the field at fault."""

    field = "model"


class ModelNames:
    """Reads a request's `model`. Whether an adapter is loaded, only the core knows."""

    def __init__(self, config: EngineConfig, served_name: str, worker: WorkerLink) -> None:
        self._serves_lora, self._worker = config.serves_lora, worker
        self._of_base = (served_name, config.model_path, "default")
        self._of_adapters = set(config.adapter_paths)

    def reserve(self, name: Any) -> None:
        """For good, so that an unloaded adapter's name never comes to mean the base model."""
        if self._serves_lora and is_adapter_name(name):
            self._of_adapters.add(name)

    def adapter(self, model: str | None, lora_path: Any = None) -> Any:
        """The engine's `lora_path`."""
        named = self._named_in(model)
        if named is None:
            return lora_path
        if lora_path not in (None, named):
            raise RequestError(
                f"model names the adapter {named!r:.80}, and lora_path another", "model"
            )
        return named

    def is_adapter(self, model: str | None) -> bool:
        """Whether it names one that is or was loaded."""
        return self._named_in(model) in self._of_adapters

    def require_base(self, model: str | None) -> None:
        if (named := self.adapter(model)) is not None:
            raise RequestError(
                f"model names {named!r:.80}, and this route takes no adapter", "model"
            )

    @asynccontextmanager
    async def finding(self, model: str | None) -> AsyncIterator[None]:
        """A refusal in the scope becomes a 404 if `model` names nothing that is served."""
        try:
            yield
        except RequestError:
            if (named := self._named_in(model)) is None:
                raise
            loaded = (await self._worker.call(GetState()))["lora_adapters"]
            if named in loaded:
                raise
            served = name_some([self._of_base[0], *loaded])
            hint = "" if self._serves_lora else ", and no adapters without enable_lora"
            problem = f"there is no model or adapter {model!r:.80}; the server has {served}{hint}"
            raise _NoSuchModel(404, problem) from None

    def _named_in(self, model: str | None) -> str | None:
        if model in self._of_adapters:
            return model
        if not model or model in self._of_base:
            return None
        for base in self._of_base:
            if model.startswith(f"{base}:"):
                return model.removeprefix(f"{base}:").strip() or model
        if ":" in model:
            return model.partition(":")[2].strip() or model
        return model if self._serves_lora else None
