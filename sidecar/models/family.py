"""Reads a checkpoint's config, and refuses by name what would not be computed as it says."""

from typing import Any

from sidecar.errors import ConfigError
from sidecar.models.encoder import ENCODER_FAMILIES, EncoderSpec
from sidecar.models.spec import DECODER_FAMILIES, ModelSpec, decoder_spec
from sidecar.models.task import ReadJson, read_task

Spec = ModelSpec | EncoderSpec

_AUTO_CLASSES = {
    "generate": "AutoModelForCausalLM",
    "classify": "AutoModelForSequenceClassification",
    "embed": "AutoModel",
}
# They change what a model computes, and no tensor's shape shows them.
_COMPUTATION_FIELDS = (
    "rope_parameters", "rms_norm_eps", "layer_norm_eps", "hidden_act", "activation",
    "num_attention_heads", "sliding_window", "layer_types",
)  # fmt: skip


def read_spec(config_json: dict[str, Any], read_json: ReadJson, is_embedding: bool) -> Spec:
    config = parse_config(config_json)
    is_encoder = config.model_type in ENCODER_FAMILIES
    task = read_task(config, read_json, is_embedding, is_encoder)
    if _AUTO_CLASSES[task.kind] in config_json.get("auto_map", {}):
        raise ConfigError("the checkpoint brings its own model code (auto_map), which is not run")
    return EncoderSpec(config, task) if is_encoder else decoder_spec(config, task)


def parse_config(config_json: dict[str, Any]) -> Any:
    from transformers import CONFIG_MAPPING

    family, known = config_json.get("model_type"), [*DECODER_FAMILIES, *ENCODER_FAMILIES]
    if not isinstance(family, str) or family not in known:
        raise ConfigError(f"model type {family!r} is not supported; use {', '.join(known)}")
    if config_json.get("quantization_config"):
        raise ConfigError("quantized checkpoints (quantization_config) are not supported")
    if family == "mistral" and "layer_types" in config_json:
        family = "ministral"  # as transformers reads it
    try:
        return CONFIG_MAPPING[family].from_dict(config_json | {"model_type": family})
    except Exception as problem:
        raise ConfigError(f"config.json is not valid: {problem}") from problem


def check_same_computation(spec: Spec, other_config: Any) -> None:
    defaults = {**dict.fromkeys(_COMPUTATION_FIELDS), "is_causal": True}
    if spec.task.kind == "classify":
        defaults["id2label"] = None
    for field, default in defaults.items():
        values = [getattr(config, field, default) for config in (other_config, spec.hf_config)]
        if values[0] != values[1]:
            raise ConfigError(
                f"the model's config has {field}={values[0]!r:.200}, and the engine's has "
                f"{values[1]!r:.200}"
            )
