"""Which LoRA adapter the `model` of a request stands for."""

from typing import Any

from sidecar.adapter_loader import is_adapter_name
from sidecar.config import EngineConfig
from sidecar.notices import warn
from sidecar.server.openai.refusals import refusal


class ModelNames:
    """Whether an adapter is loaded, only the core knows, and it refuses one that is not."""

    def __init__(self, config: EngineConfig, served_name: str) -> None:
        self._serves_lora = config.serves_lora
        self._of_base = (served_name, config.model_path, "default")
        self._of_adapters = set(config.adapter_paths)

    def reserve(self, name: Any) -> None:
        """For good, so that an unloaded adapter's name never comes to mean the base model."""
        if self._serves_lora and is_adapter_name(name):
            self._of_adapters.add(name)

    def adapter(self, model: str | None, lora_path: Any = None) -> Any:
        """The engine's `lora_path`."""
        named = self._named_in(model, is_told=lora_path is not None) if model else None
        if named is None:
            return lora_path
        if lora_path not in (None, named):
            raise refusal("model", f"it names the adapter {named!r:.80}, and lora_path another")
        return named

    def require_base(self, model: str | None) -> None:
        if (named := self.adapter(model)) is not None:
            raise refusal("model", f"it names the adapter {named!r:.80}, and this route takes none")

    def _named_in(self, model: str, is_told: bool) -> str | None:
        if model in self._of_adapters:
            return model
        if model in self._of_base:
            return None
        for base in self._of_base:
            if model.startswith(f"{base}:"):
                return model.removeprefix(f"{base}:").strip() or None
        _, colon, rest = model.partition(":")
        if self._serves_lora:
            return (rest.strip() or None) if colon else (None if is_told else model)
        if rest:  # as likely a tag, like that of "llama3:8b"
            warn(f"model {model!r:.80} gets the base model, as the server has no enable_lora")
        return None
