"""What a checkpoint is for: generating, classifying, or embedding with a certain pooling."""

from dataclasses import dataclass
from typing import Any, Literal

from sidecar.errors import ConfigError
from sidecar.models.sentence_transformers import ReadJson, sentence_settings

LAST_TOKEN = ("lasttoken",)
_GENERATORS = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel", "GenerationDecoder")


@dataclass(frozen=True)
class Task:
    """A model's job, and for one that scores, how a text goes in and a vector comes out."""

    kind: Literal["generate", "classify", "embed"]
    labels: tuple[str, ...] = ()
    pooling: tuple[str, ...] = LAST_TOKEN
    normalizes: bool = False
    lowercases: bool = False
    max_length: int | None = None  # that the model was trained for
    max_width: int | None = None  # an embedding is cut to this, after it is normalized
    message_format: Literal["flat", "structured"] | None = None  # if a text is a user's message


def read_task(config: Any, read_json: ReadJson, is_embedding: bool, is_encoder: bool) -> Task:
    architecture = (config.architectures or ["ForCausalLM"])[0]
    if architecture.endswith("ForSequenceClassification"):
        labels = (config.id2label.get(index, str(index)) for index in range(config.num_labels))
        return Task("classify", tuple(labels), **sentence_settings("classify", read_json))
    if not architecture.endswith((*_GENERATORS, "ForMaskedLM", "ForPreTraining", "Model")):
        raise ConfigError(f"{architecture} is not supported: the engine has no such head")
    if declared := sentence_settings("embed", read_json):
        return Task("embed", **declared)
    if is_encoder and getattr(config, "is_decoder", False) and not is_embedding:
        if architecture.endswith(_GENERATORS):
            return Task("generate")
        raise ConfigError(
            f"{architecture} with is_decoder=true cannot generate; pass is_embedding=True"
        )
    if is_encoder:
        return Task("embed", pooling=("mean",))
    if is_embedding or (architecture.endswith("Model") and not architecture.endswith(_GENERATORS)):
        return Task("embed", normalizes=True)
    return Task("generate")
