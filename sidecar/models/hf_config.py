"""Reads config.json into a model's spec, and refuses what the engine would compute otherwise."""

import copy
import re
from typing import Any

import msgspec

from sidecar.errors import ConfigError, NotPageable, suggest
from sidecar.models.encoder import ENCODER_FAMILIES, EncoderSpec
from sidecar.models.json_types import check_types
from sidecar.models.meta_model import refusal
from sidecar.models.rope import check_rope_types
from sidecar.models.sentence_transformers import ReadJson
from sidecar.models.spec import ModelSpec, decoder_spec, is_native
from sidecar.models.task import Task, read_task
from sidecar.models.transformers_layout import transformers_layout
from sidecar.models.transformers_spec import TransformersSpec, transformers_spec
from sidecar.models.unpaged import cross_attends, unpaged_spec
from sidecar.models.wrappers import WITH_OR_WITHOUT_WRAPPER

Spec = ModelSpec | TransformersSpec | EncoderSpec

_AUTO_CLASSES = {
    "generate": "AutoModelForCausalLM",
    "classify": "AutoModelForSequenceClassification",
    "embed": "AutoModel",
}
# transformers lacks these. Their published code is Llama's, or we have written what differs.
_READ_AS_LLAMA = ("xverse",)
# Their checkpoints still name the code that has since become transformers'.
_CODE_NOW_IN_TRANSFORMERS = ("deepseek_v2", "deepseek_v3", "nemotron_h", "phi3")
# They change what a model computes, and no tensor's shape shows them.
_COMPUTATION_FIELD = re.compile(
    r"rope_parameters|num_attention_heads|n_head|sliding_window|layer_types|is_causal|moe_top_k"
    r"|num_experts_per_tok|norm_topk_prob|use_parallel_residual|scale_attn_.*|vision_feature_.*"
    r"|(.*_)?(eps|epsilon|act|activation(_function)?|softcapping|multiplier|scalar|scaling)"
    r"|logit_scale|.*scaling_factor|n_group|topk_(group|method)|moe_k|rope_interleave|clip_qkv"
    r"|no_rope_layers|do_layer_norm_before|num_heads|window_size|fullatt_block_indexes"
    r"|linear_num_key_heads|tokens_per_second|vision_aspect_ratio|image_grid_pinpoints"
    r"|.*_multipliers|swiglu_.*|time_step_limit|attention_chunk_size|top_k_experts|floor_scale"
    r"|position_embedding_type|mamba_norm_before_gate|use_qk_norm|use_expert_bias"
    r"|deepstack_visual_indexes|mlp_layer_types|is_decoder|causal|scale_embedding|index_topk"
    r"|indexer_(budget|compress_ratio|types)|linear_allow_neg_eigval|decoder_attention_heads"
    r"|rescale_every|attention_type|use_bidirectional_attention|mm_tokens_per_image"
    r"|pooling_kernel_size|intermediate_layers_indices"
)


class _UndeclaredFields(msgspec.Struct):
    """What the engine may read from a config whose class does not declare it."""

    auto_map: dict[str, Any] | None = None
    is_causal: bool = True
    pad_token_id: int | None = None
    head_dim: int | None = None
    num_key_value_heads: int | None = None
    sliding_window: int | None = None
    qkv_bias: bool | None = None
    num_experts: int | None = None
    num_shared_experts: int | None = None
    moe_top_k: int | None = None
    num_local_experts: int | None = None
    qk_head_dim: int | None = None
    pooler_hidden_size: int | None = None


def read_spec(
    config_json: dict[str, Any], read_json: ReadJson, is_embedding: bool, model_impl: str = "auto"
) -> Spec:
    config = parse_config(config_json)
    is_encoder, is_ours = config.model_type in ENCODER_FAMILIES, config.model_type in _READ_AS_LLAMA
    task = read_task(config, read_json, is_embedding, is_encoder)
    is_known = is_ours or config.model_type in _CODE_NOW_IN_TRANSFORMERS
    if _AUTO_CLASSES[task.kind] in (config_json.get("auto_map") or {}) and not is_known:
        raise ConfigError("the checkpoint brings its own model code (auto_map), which is not run")
    if is_encoder and task.kind != "generate":
        return EncoderSpec(config, task)
    if is_native(config) and model_impl == "auto":
        return decoder_spec(config, task)
    if is_ours:
        raise ConfigError(f"transformers has no {config.model_type} model; leave model_impl out")
    return _on_transformers_layers(config, task, model_impl)


def _on_transformers_layers(config: Any, task: Task, model_impl: str) -> TransformersSpec:
    if config.is_encoder_decoder:
        raise refusal(config, "it has an encoder beside its decoder")
    layout = transformers_layout(config, task)
    if model_impl == "unpaged":
        return unpaged_spec(config, task, layout, None)
    if cross_attends(config) and may_run_unpaged(task, model_impl):
        return unpaged_spec(config, task, layout, "mllama reads its images by cross-attention")
    try:
        return transformers_spec(config, task, layout)
    except NotPageable as problem:
        if not may_run_unpaged(task, model_impl):
            raise
        return unpaged_spec(config, task, layout, problem.reason)


def may_run_unpaged(task: Task, model_impl: str) -> bool:
    return model_impl == "auto" and task.kind == "generate"


def parse_config(config_json: dict[str, Any]) -> Any:
    from transformers import CONFIG_MAPPING

    family, known = config_json.get("model_type"), [*CONFIG_MAPPING.keys(), *_READ_AS_LLAMA]
    if not isinstance(family, str) or family not in known:
        raise ConfigError(f"transformers has no model type {family!r}{suggest(family, known)}")
    if family == "mistral" and "layer_types" in config_json:
        family = "ministral"  # as transformers reads it
    try:
        kind = CONFIG_MAPPING["llama" if family in _READ_AS_LLAMA else family]
        copied = kind._decode_special_floats(copy.deepcopy(config_json))  # it gets changed
        config: Any = kind.from_dict(copied | {"model_type": kind.model_type})
    except Exception as problem:
        raise ConfigError(f"config.json is not valid: {problem}") from problem
    if family in _READ_AS_LLAMA:
        config.model_type = family
    text = config.get_text_config()
    # transformers checks the types of the fields that a config's class declares.
    others = {key: value for key, value in vars(text).items() if not hasattr(type(text), key)}
    others["auto_map"] = config_json.get("auto_map")
    check_types(others, _UndeclaredFields, "config.json")
    check_rope_types(text)
    _check_rope_is_as_stated(config_json, config)
    if isinstance(text_json := config_json.get("text_config"), dict):
        _check_rope_is_as_stated(text_json, config)
    return config


def _check_rope_is_as_stated(config_json: dict[str, Any], config: Any) -> None:
    """Given both spellings, transformers drops one, and may fall back on a default base."""
    if not isinstance(new := config_json.get("rope_parameters"), dict):
        return
    read = getattr(config.get_text_config(), "rope_parameters", None) or {}
    lost = [key for key in new if key != "rope_type" and key not in read]
    bases = [each["rope_theta"] for each in (config_json, new, read) if each.get("rope_theta")]
    if bases[1:] != bases[:-1] or (lost and config_json.get("rope_scaling")):
        raise ConfigError(
            "the config has rope_parameters, and rope_scaling or rope_theta would replace them or "
            "be ignored; give the whole rope, with its rope_theta, as rope_parameters"
        )


def pooling_pad(spec: Spec, config: Any) -> int | None:
    """transformers reads a decoder's classifier at the last token that is not this one."""
    is_read_at_end = spec.task.kind == "classify" and not isinstance(spec, EncoderSpec)
    return getattr(config.get_text_config(), "pad_token_id", None) if is_read_at_end else None


def check_same_computation(spec: Spec, other_config: Any) -> None:
    ours = spec.hf_config
    if other_config.model_type in _READ_AS_LLAMA:
        other_config = parse_config(vars(other_config) | {"model_type": other_config.model_type})
    if {ours.model_type, other_config.model_type} in WITH_OR_WITHOUT_WRAPPER:
        ours, other_config = ours.get_text_config(), other_config.get_text_config()
    _compare(ours, other_config, {"id2label"} if spec.task.kind == "classify" else set())
    pads = [pooling_pad(spec, each) for each in (other_config, ours)]
    if pads[0] != pads[1]:
        raise ConfigError(
            f"the model's config has pad_token_id={pads[0]}, and the engine's has {pads[1]}, so "
            "they would read a score at different tokens; set it in json_model_override_args"
        )
    for name in ours.sub_configs.keys() & other_config.sub_configs.keys():
        if all(pair := [getattr(each, name) for each in (ours, other_config)]):
            _compare(pair[0], pair[1], set())


def _compare(ours: Any, theirs: Any, more_fields: set[str]) -> None:
    # A trainer's config may have picked up fields of its own, which its class does not declare.
    declared = (field for field in vars(theirs) if hasattr(type(theirs), field))
    named = {*filter(_COMPUTATION_FIELD.fullmatch, (*vars(ours), *declared, "is_causal"))}
    for field in sorted(named | more_fields | {"sliding_window", "layer_types"}):
        values = [getattr(config, field, field == "is_causal" or None) for config in (theirs, ours)]
        if _as_in_json(values[0]) != _as_in_json(values[1]):
            raise ConfigError(
                f"the model's config has {field}={values[0]!r:.200}, and the engine's has "
                f"{values[1]!r:.200}"
            )


def _as_in_json(value: Any) -> Any:
    return [*map(_as_in_json, value)] if isinstance(value, list | tuple) else value
