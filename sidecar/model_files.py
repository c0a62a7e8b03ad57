"""What an engine reads from its model's folder, apart from the weights."""

import os
from typing import Any

from sidecar.config import EngineConfig
from sidecar.models.family import read_spec
from sidecar.models.spec import ModelSpec
from sidecar.text.tokenizer import Tokenizer
from sidecar.weights.checkpoint import Checkpoint


class ModelFiles:
    def __init__(self, config: EngineConfig) -> None:
        self.checkpoint = Checkpoint(config.model_path, config.revision, config.load_format)
        model_config = self.checkpoint.config() | config.model_overrides
        self.spec_sources: dict[str, Any] = {"config.json": model_config}  # by file name
        self.spec = read_spec(
            model_config, self._read_source, config.is_embedding, config.model_impl
        )
        self.vision = self.spec.vision if isinstance(self.spec, ModelSpec) else None
        self.tokenizer = _load_tokenizer(config)
        listed: set[Any] = {self.tokenizer and self.tokenizer.eos_id}
        for fields in (model_config, model_config.get("text_config") or {}):
            listed |= self.checkpoint.eos_ids(fields)
        size = self.spec.vocab_size
        self.eos_ids = frozenset(i for i in listed if isinstance(i, int) and 0 <= i < size)

    def _read_source(self, name: str, kind: type = dict) -> Any:
        self.spec_sources[name] = self.checkpoint.read_json(name, kind)
        return self.spec_sources[name]


def _load_tokenizer(config: EngineConfig) -> Tokenizer | None:
    if config.skip_tokenizer_init:
        return None
    path = config.tokenizer_path or config.model_path
    revision = config.revision if path == config.model_path else None
    return Tokenizer(os.path.expanduser(path), revision, config.trust_remote_code)
