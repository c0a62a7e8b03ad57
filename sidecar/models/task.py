"""What a checkpoint is for: generating, classifying, or embedding with a certain pooling."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

from sidecar.errors import ConfigError

# The keys of sentence-transformers' older configs, in the order in which it joins their results.
_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
LAST_TOKEN = ("lasttoken",)
_GENERATORS = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")

ReadJson = Callable[..., Any]  # a file of the checkpoint, or None if it has no such file


@dataclass(frozen=True)
class Task:
    kind: Literal["generate", "classify", "embed"]
    labels: tuple[str, ...] = ()
    pooling: tuple[str, ...] = LAST_TOKEN
    normalizes: bool = False
    lowercases: bool = False
    max_length: int | None = None  # that the model was trained for


def read_task(config: Any, read_json: ReadJson, is_embedding: bool, is_encoder: bool) -> Task:
    architecture = (config.architectures or ["ForCausalLM"])[0]
    if architecture.endswith("ForSequenceClassification"):
        labels = (config.id2label.get(index, str(index)) for index in range(config.num_labels))
        return Task("classify", tuple(labels))
    if not architecture.endswith((*_GENERATORS, "ForMaskedLM", "ForPreTraining", "Model")):
        raise ConfigError(f"{architecture} is not supported: the engine has no such head")
    if (modules := read_json("modules.json", list)) is not None:
        try:
            return _declared_embedding(modules, read_json)
        except (KeyError, TypeError, AttributeError) as problem:
            raise ConfigError(
                f"modules.json or a file it names is not valid: {problem!r}"
            ) from None
    if is_encoder:
        return Task("embed", pooling=("mean",))
    if is_embedding or (architecture.endswith("Model") and not architecture.endswith(_GENERATORS)):
        return Task("embed", normalizes=True)
    return Task("generate")


def _declared_embedding(modules: list[Any], read_json: ReadJson) -> Task:
    kinds = [module["type"].rpartition(".")[2] for module in modules]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise ConfigError(
            f"modules.json lists {', '.join(kinds)}; the engine runs Transformer, Pooling and "
            "Normalize"
        )
    general = read_json("config_sentence_transformers.json") or {}
    if (name := general.get("default_prompt_name")) and general["prompts"][name]:
        raise ConfigError(
            f"the checkpoint puts the prompt {name!r} before each text, which the engine does not; "
            "remove default_prompt_name, and add the prompt yourself"
        )
    pooling_file = f"{modules[1]['path']}/config.json"
    if (pooling := read_json(pooling_file)) is None:
        raise ConfigError(f"the checkpoint lacks {pooling_file}")
    flagged = [mode for flag, mode in _POOLING_FLAGS.items() if pooling.get(flag)]
    modes = pooling.get("pooling_mode") or flagged or "mean"
    task = Task("embed", pooling=(modes,) if isinstance(modes, str) else tuple(modes))
    if unknown := {*task.pooling} - {*_POOLING_FLAGS.values()}:
        raise ConfigError(f"pooling mode {unknown.pop()!r} is not supported")
    text = read_json("sentence_bert_config.json") or {}
    longest = text.get("max_seq_length")
    if longest and not (isinstance(longest, int | float) and longest > 0):
        raise ConfigError(f"max_seq_length must be a positive number; it is {longest!r:.60}")
    return replace(
        task,
        normalizes=kinds[-1] == "Normalize",
        lowercases=bool(text.get("do_lower_case")),
        max_length=int(longest) if longest else None,
    )
