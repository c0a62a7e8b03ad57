"""Loads the model under test with transformers, to stand in for the trainer."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers

from sidecar.errors import ConfigError
from sidecar.kv_cache.layout import Full, Latent
from sidecar.models.families.table import DECODER_FAMILIES
from sidecar.models.overrides import with_overrides
from sidecar.models.wrappers import WITH_OR_WITHOUT_WRAPPER


class ModelSource:
    """A model's config, tokenizer and weights, from a folder, a Hub name or a config file."""

    def __init__(self, path: str, engine_args: dict[str, Any]) -> None:
        local = Path(path).expanduser()
        path = str(local) if local.exists() else path
        self._folder = str(local.parent) if local.is_file() else path
        self._revision = engine_args.get("revision")
        self.tokenizer_path = engine_args.get("tokenizer_path") or self._folder
        try:
            fields, _ = transformers.PreTrainedConfig.get_config_dict(path, revision=self._revision)
            overrides = engine_args.get("json_model_override_args") or {}
            overrides = json.loads(overrides) if isinstance(overrides, str) else overrides
            fields = with_overrides(fields, overrides)
            if {kind := fields.get("model_type"), f"{kind}_text"} in WITH_OR_WITHOUT_WRAPPER:
                fields = fields["text_config"]
            if (kind := fields.get("model_type")) not in DECODER_FAMILIES:
                raise ValueError(f"model_type is {kind!r}, which does not run on our own layers")
            self.config: Any = transformers.AutoConfig.for_model(**fields)
        except Exception as problem:  # transformers and the Hub raise many kinds
            raise ConfigError(f"--model-path {path!r} gives no config to use: {problem}") from None

    @property
    def eos_ids(self) -> set[int]:
        listed = self.config.eos_token_id
        return set(listed if isinstance(listed, list) else [listed]) - {None}

    @property
    def has_only_full_attention(self) -> bool:
        layers = DECODER_FAMILIES[self.config.model_type](self.config).layers
        return all(isinstance(each, Full | Latent) for x in layers for each in x.cache_specs)

    def tokenizer(self) -> Any:
        try:
            return transformers.AutoTokenizer.from_pretrained(
                self.tokenizer_path, revision=self._revision
            )
        except Exception as problem:
            raise ConfigError(f"{self.tokenizer_path!r} has no tokenizer: {problem}") from None

    def real(self, device: torch.device, dtype: torch.dtype) -> Any:
        try:
            model: Any = transformers.AutoModelForCausalLM.from_pretrained(
                self._folder, config=self.config, revision=self._revision, dtype=dtype
            )
        except (OSError, RuntimeError, ValueError) as problem:
            raise ConfigError(f"--real-weights: {problem}") from None
        return model.to(device).eval().requires_grad_(False)

    def random(self, device: torch.device, dtype: torch.dtype, seed: int) -> Any:
        torch.manual_seed(seed)
        with device:
            model = transformers.AutoModelForCausalLM.from_config(self.config, dtype=dtype)
        for parameter in model.eval().requires_grad_(False).parameters():
            if parameter.ndim == 1:  # at one or zero, a skipped norm or bias would go unseen
                parameter += 0.1 * torch.randn_like(parameter)
        return model
