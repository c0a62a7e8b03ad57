"""Describes a trainer's module as an engine's files and arguments, whatever is on disk."""

import shutil
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch

from sidecar.config import is_one_engine
from sidecar.errors import ConfigError
from sidecar.models.drafts.mtp import has_mtp_family
from sidecar.notices import warn
from sidecar.weights.checkpoint.draft_checkpoint import DraftCheckpoint
from sidecar.weights.checkpoint.model_files import PROCESSOR_FILES
from sidecar.weights.folder import Folder
from sidecar.weights.rounding import SIXTEEN_BITS
from sidecar.weights.trainer.casts import cast_dtype
from sidecar.weights.trainer.same_model import config_of, device_of, path_to_model


def describe(
    root: torch.nn.Module, tokenizer: Any, folder: str, given: Mapping[str, Any]
) -> dict[str, Any]:
    """Write the module's config and tokenizer into `folder`, and return an engine's arguments."""
    given = {name: value for name, value in given.items() if value is not None}
    if "revision" in given or given.get("load_format", "auto") not in ("auto", "dummy"):
        raise ConfigError('a module has no revision, and its load_format is "auto" or "dummy"')
    model: Any = path_to_model(root)[-1]
    found: dict[str, Any] = {}
    _save_configs(model, folder)
    for name in ("tokenizer_path", "skip_tokenizer_init"):
        if given.get(name) and tokenizer is not None:
            raise ConfigError(f"tokenizer does not go with {name}")
    if not (given.get("tokenizer_path") or given.get("skip_tokenizer_init")):
        tokenizer = _original_tokenizer(model, given) if tokenizer is None else tokenizer
        if not hasattr(tokenizer, "save_pretrained"):
            raise ConfigError(f"tokenizer must be one of transformers', not {tokenizer!r:.60}")
        # Beside a config, transformers may load it as that family's, which splits text otherwise.
        found["tokenizer_path"] = f"{folder}/tokenizer"
        tokenizer.save_pretrained(found["tokenizer_path"])
    if hasattr(tokenizer, "image_processor"):
        tokenizer.save_pretrained(folder)
    elif hasattr(model.config, "vision_config"):
        _copy_processor_files(model, folder)

    dtype = cast_dtype(root) or model.dtype
    if dtype in SIXTEEN_BITS or not given.get("trainer_dtype"):  # which otherwise says what fits
        found["dtype"] = dtype
    device = device_of(next(model.parameters()))
    if device.type == "cuda" and "base_gpu_id" not in given and is_one_engine(given):
        found["device"] = str(device)
    return found | _published_mtp_layer(model, given) | given | {"load_format": "dummy"}


def _save_configs(model: Any, folder: str) -> None:
    # FSDP2 gives the model a class of its own.
    kinds = (each for each in type(model).__mro__ if each.__module__.startswith("transformers."))
    name = next(kinds).__name__
    has_own_code = name.endswith("PreTrainedModel")
    name = type(model).__name__ if has_own_code else name
    if not (model.can_generate() or name.endswith("Classification")):
        raise ConfigError(
            f"a {name} neither generates nor classifies, and does not say how it pools; start the "
            "engine from its folder, and call update_weights_from_model"
        )
    config = config_of(model)
    vars(config).pop("quantization_config", None)  # the engine gets dequantized weights
    if not has_own_code:  # whatever code its checkpoint came with
        vars(config).pop("auto_map", None)
    config.architectures = [name]
    config.save_pretrained(folder)
    if generation := getattr(model, "generation_config", None):
        type(generation)(eos_token_id=generation.eos_token_id).save_pretrained(folder)


def _original_tokenizer(model: Any, given: Mapping[str, Any]) -> Any:
    from transformers import AutoTokenizer

    try:
        if not model.name_or_path:
            raise ValueError("it was not loaded from anywhere")
        return AutoTokenizer.from_pretrained(
            model.name_or_path,
            revision=_revision(model),
            trust_remote_code=bool(given.get("trust_remote_code")),
        )
    except Exception as problem:
        raise ConfigError(
            f"cannot load the model's tokenizer: {problem}. Pass tokenizer, or "
            "skip_tokenizer_init=True to work with token ids"
        ) from problem


def _copy_processor_files(model: Any, folder: str) -> None:
    """Text needs none of them, and a call with an image says what is missing."""
    with suppress(ConfigError):
        origin = Folder(model.name_or_path, _revision(model))
        for name in PROCESSOR_FILES if model.name_or_path else ():
            if file := origin.find(name):
                shutil.copyfile(file, f"{folder}/{name}")


def _published_mtp_layer(model: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """transformers has dropped it from the module, so it comes from the module's checkpoint."""
    is_wanted = (
        given.get("speculative_algorithm") in ("EAGLE", "NEXTN")
        and not given.get("speculative_draft_model_path")
        and given.get("speculative_draft_load_format") != "dummy"
    )
    if not (is_wanted and model.name_or_path and has_mtp_family(model.config)):
        return {}
    path, revision = model.name_or_path, _revision(model)
    try:
        has_layer = DraftCheckpoint(path, revision).mtp_prefix
    except ConfigError as problem:
        warn(f"cannot look for an MTP layer in the model's checkpoint: {problem}")
        return {}
    found = {"speculative_draft_model_path": path, "speculative_draft_model_revision": revision}
    return found if has_layer else {}


def _revision(model: Any) -> str | None:
    return getattr(model.config, "_commit_hash", None)
