"""What an engine reads from its model's folder, apart from the weights."""

import os
from typing import Any

from sidecar.config import EngineConfig
from sidecar.errors import ConfigError
from sidecar.models.hf_config import read_spec
from sidecar.models.spec import ModelSpec
from sidecar.models.unpaged import UnpagedSpec
from sidecar.text.encodings import wrong_encoding
from sidecar.text.tokenizer import Tokenizer
from sidecar.weights.checkpoint.reader import Checkpoint
from sidecar.weights.folder import Folder

# transformers does without these if the Hub fails, so we fetch them into its cache first.
_TOKENIZER_FILES = (
    "tokenizer_config.json", "tokenizer.json", "special_tokens_map.json", "added_tokens.json",
    "chat_template.jinja",
)  # fmt: skip
PROCESSOR_FILES = (
    "preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json",
    "chat_template.json",
)  # fmt: skip
_ALSO_READ = ("config.json", "vocab.json", "vocab.txt", "merges.txt")
# These arguments go into the config, so that other ranks and clients read the same spec.
_SHAPING_THE_MODEL = ("enable_multimodal", "enable_fp32_lm_head")


class ModelFiles:
    """A checkpoint's spec, tokenizer and EOS ids, with the engine's arguments applied."""

    def __init__(self, config: EngineConfig) -> None:
        self.checkpoint = Checkpoint(
            config.model_path, config.revision, config.load_format, config.model_overrides,
            config.model_impl,
        )  # fmt: skip
        asked = {name: True for name in _SHAPING_THE_MODEL if getattr(config, name)}
        model_config = _with_floats_spelled(self.checkpoint.config) | asked
        self.spec_sources: dict[str, Any] = {"config.json": model_config}  # by file name
        reading = self._read_source, config.is_embedding, config.model_impl
        self.spec = read_spec(model_config, *reading)
        is_dummy = config.load_format == "dummy"
        if shown := self.checkpoint.shown_by_tensors(self.spec.layout, is_dummy):
            model_config |= shown
            self.spec = read_spec(model_config, *reading)
        self.vision = self.spec.vision if isinstance(self.spec, ModelSpec | UnpagedSpec) else None
        if self.vision:
            _fetch_for_transformers(self.checkpoint.folder, PROCESSOR_FILES)
        elif config.enable_multimodal:
            family = self.spec.hf_config.model_type
            raise ConfigError(f"enable_multimodal: the engine takes no images for {family}")
        self.tokenizer = None if config.skip_tokenizer_init else self._load_tokenizer(config)
        if self.tokenizer and self.spec.task.lowercases:
            self.tokenizer.lowercase_texts()
        size, generates = self.spec.vocab_size, self.spec.task.kind == "generate"
        self.eos_ids = self.checkpoint.eos_ids(size) if generates else frozenset[int]()
        if self.tokenizer and (own := self.tokenizer.eos_id) is not None and own < size:
            self.eos_ids |= {own}

    def _read_source(self, name: str, kind: type = dict) -> Any:
        self.spec_sources[name] = self.checkpoint.read_json(name, kind)
        return self.spec_sources[name]

    def _load_tokenizer(self, config: EngineConfig) -> Tokenizer:
        """An adapter that was saved without a tokenizer has its base model's."""
        folders = [self.checkpoint.folder, self.checkpoint.base]
        if config.tokenizer_path and config.tokenizer_path != config.model_path:
            folders = [Folder(config.tokenizer_path)]
        for folder in dict.fromkeys(folders):
            if _fetch_for_transformers(folder, _TOKENIZER_FILES):
                break
        if (folder.read_json("config.json") or {}).get("auto_map", {}) is None:
            raise ConfigError(
                f"{folder.path!r}: transformers loads no tokenizer beside a config.json with "
                '"auto_map": null; remove that field'
            )
        path = os.path.expanduser(folder.path)
        return Tokenizer(path, folder.revision, config.trust_remote_code)


def _with_floats_spelled(config: dict[str, Any]) -> dict[str, Any]:
    """As transformers saves `Infinity`, which the JSON that goes to a client cannot hold."""
    from transformers import PreTrainedConfig

    return PreTrainedConfig._encode_special_floats(config)


def _fetch_for_transformers(folder: Folder, names: tuple[str, ...]) -> bool:
    """Return whether any is there. transformers fails on a BOM, or takes it for text."""
    found = [file for name in names if (file := folder.find(name))]
    local = Folder(found[0].parent if found else folder.local)  # so that nothing more is fetched
    beside = [x for name in _ALSO_READ if local.local.is_dir() and (x := local.find(name))]
    beside += folder.local.glob("additional_chat_templates/*.jinja")
    for file in found + beside:
        with file.open("rb") as stream:
            if problem := wrong_encoding(stream.read(4), takes_bom=False):
                raise ConfigError(f"{file} {problem}")
    return bool(found)
