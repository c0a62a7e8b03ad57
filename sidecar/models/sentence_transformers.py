"""Reads what sentence-transformers saves beside a model. A setting takes effect or is refused."""

import re
from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from sidecar.errors import ConfigError
from sidecar.models.json_types import check_types

ReadJson = Callable[..., Any]  # a file of the checkpoint, or None if it has no such file

_Kind = TypeVar("_Kind")
_Length = Annotated[float, msgspec.Meta(ge=1)]
_Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
# The keys of older configs, in the order in which their results are joined.
_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_BODY_FILES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
# For each of our tasks: the lists of modules that we run, and how the first must be used.
_STACKS = {
    "embed": (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]),
    "classify": (["Transformer"],),
}
_USES = {
    "embed": ("feature-extraction", "last_hidden_state", "token_embeddings"),
    "classify": ("sequence-classification", "logits", "scores"),
}


class _ModuleEntry(msgspec.Struct):
    """One module in modules.json: its class, and the folder with its config."""

    type: str
    path: str


class _ModelConfig(msgspec.Struct):
    """config_sentence_transformers.json, which holds for all of the modules."""

    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: Annotated[int, msgspec.Meta(ge=1)] | None = None


class _ModalityConfig(msgspec.Struct, forbid_unknown_fields=True):
    """How the Transformer module calls the model for one kind of input."""

    method: Literal["forward"]
    method_output_name: Any
    format: Literal["flat", "structured"] | None = None


class _TransformerConfig(msgspec.Struct):
    """The config of the Transformer module, which tokenizes and runs the model."""

    max_seq_length: _Length | None = None
    do_lower_case: bool | None = False
    transformer_task: str | None = None
    modality_config: dict[str, _ModalityConfig] = {}
    module_output_name: str | None = None
    unpad_inputs: bool | None = None  # changes only the speed


class _PoolingConfig(msgspec.Struct, forbid_unknown_fields=True):
    """The config of the Pooling module, without the flags of older versions."""

    pooling_mode: _Mode | Annotated[list[_Mode], msgspec.Meta(min_length=1)] | None = None
    include_prompt: bool = True  # there is never a prompt
    embedding_dimension: int | None = None
    word_embedding_dimension: int | None = None


class _NormalizeConfig(msgspec.Struct, forbid_unknown_fields=True):
    """The config of the Normalize module, which may only work on the embedding in place."""

    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding"] | None = None


class _TokenizerConfig(msgspec.Struct):
    """The length limit in tokenizer_config.json, for a Transformer module that states none."""

    model_max_length: _Length | None = None
    max_len: _Length | None = None  # its old name


def sentence_settings(kind: str, read_json: ReadJson) -> dict[str, Any]:
    """The fields of a `Task` that the checkpoint declares. It has none without modules.json."""
    if (listed := read_json("modules.json", list)) is None:
        return {}
    modules = check_types(listed, list[_ModuleEntry], "modules.json")
    _check_stack(kind, modules)
    general = _read(read_json, "config_sentence_transformers.json", _ModelConfig)
    if general.prompts.get(name := general.default_prompt_name or ""):
        raise ConfigError(
            f"the checkpoint puts the prompt {name!r} before each text, which the engine does not; "
            "remove default_prompt_name, and add the prompt yourself"
        )
    settings = _body_settings(kind, read_json)
    if kind == "embed":
        if len(modules) > 2 and modules[2].path:
            _read(read_json, f"{modules[2].path}/config.json", _NormalizeConfig)
        settings["pooling"] = _pooling_modes(read_json, f"{modules[1].path}/config.json")
        settings |= {"normalizes": len(modules) > 2, "max_width": general.truncate_dim}
    return settings


def _check_stack(kind: str, modules: list[_ModuleEntry]) -> None:
    """A class from elsewhere is the checkpoint's own code, whatever its name."""
    kinds = [re.sub(r"^sentence_transformers\.(.*\.)?", "", each.type) for each in modules]
    if kinds not in _STACKS[kind]:
        raise ConfigError(
            f"modules.json lists {', '.join(kinds)}; the engine runs {', '.join(_STACKS[kind][-1])}"
        )
    if modules[0].path not in ("", "."):
        raise ConfigError(f"modules.json has its Transformer in {modules[0].path!r}, not beside it")


def _body_settings(kind: str, read_json: ReadJson) -> dict[str, Any]:
    files = (f"sentence_{family}_config.json" for family in _BODY_FILES)
    file = next(filter(read_json, files), "sentence_bert_config.json")
    fields = read_json(file) or {}
    body = check_types(fields, _TransformerConfig, file)
    task, output, feature = _USES[kind]
    refused = {key: each for key, each in fields.items() if key not in body.__struct_fields__}
    refused["transformer_task"] = body.transformer_task != task and body.transformer_task
    refused["module_output_name"] = body.module_output_name != feature and body.module_output_name
    message = body.modality_config.get("message")
    outputs = [each.method_output_name for each in body.modality_config.values()]
    if any(each != output for each in outputs) or (message and not message.format):
        refused["modality_config"] = fields["modality_config"]
    for key, value in refused.items():
        if value:
            raise ConfigError(f"{file} has {key}={value!r:.200}, which the engine does not follow")
    if not (longest := body.max_seq_length):
        limit = _read(read_json, "tokenizer_config.json", _TokenizerConfig)
        longest = limit.model_max_length or limit.max_len
    return {
        "lowercases": bool(body.do_lower_case),
        "max_length": int(min(longest, 2**31)) if longest else None,
        "message_format": message and message.format,
    }


def _pooling_modes(read_json: ReadJson, file: str) -> tuple[str, ...]:
    if (fields := read_json(file)) is None:
        raise ConfigError(f"the checkpoint lacks {file}")
    rest = {key: value for key, value in fields.items() if key not in _POOLING_FLAGS}
    flagged = [
        mode
        for flag, mode in _POOLING_FLAGS.items()
        if check_types(fields.get(flag, False), bool, f"{flag} in {file}")
    ]
    modes = check_types(rest, _PoolingConfig, file).pooling_mode or flagged or "mean"
    return (modes,) if isinstance(modes, str) else tuple(modes)


def _read(read_json: ReadJson, file: str, kind: type[_Kind]) -> _Kind:
    return check_types(read_json(file) or {}, kind, file)
