"""A trainer's generation settings as the engine's. Each one is honoured or refused."""

import dataclasses
import json
import math
import re
from typing import Any

from sidecar.errors import ConfigError, RequestError, suggest
from sidecar.models.spec import ignores_logit_softcap
from sidecar.notices import warn
from sidecar.protocol.sampling_params import GRAMMAR_KINDS, TOP_P_SETS, parse_sampling_params

# The keys of `generation_kwargs`, in transformers' spelling and in vLLM's.
_SAMPLING_KEYS = {
    "max_new_tokens": "max_new_tokens", "max_tokens": "max_new_tokens",
    "min_new_tokens": "min_new_tokens", "min_tokens": "min_new_tokens",
    "stop_strings": "stop", "stop": "stop",
    "temperature": "temperature", "top_p": "top_p", "top_k": "top_k", "min_p": "min_p",
    "repetition_penalty": "repetition_penalty", "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty", "logit_bias": "logit_bias",
}  # fmt: skip
_ONLY_VALUES = {
    "do_sample": True,
    "num_beams": 1,
    "num_return_sequences": 1,
    "n": 1,
    "typical_p": 1,
}
_WITHOUT_EFFECT_ON_SAMPLES = (
    "pad_token_id",
    "bos_token_id",
    "use_cache",
    "detokenize",
    "skip_special_tokens",
    "include_stop_str_in_output",
)
# What makes samples follow another distribution than their logprobs, and its value when off.
_RESHAPING: dict[str, Any] = {
    "top_k": -1, "top_p": 1, "min_p": 0, "logit_bias": {}, "min_new_tokens": 0,
    "repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0,
}  # fmt: skip
_TRUNCATIONS = ("top_k", "top_p", "min_p")  # with any of these, the engine can report the kept sets
_ONLY_TRUNCATING = (*_TRUNCATIONS, "min_new_tokens")
_GRAMMARS = {"regex": "regex", "json": "json_schema", "grammar": "ebnf"}  # vLLM's names, and ours

_ENGINE_ARGUMENTS = {
    "vllm_gpu_memory_utilization": "mem_fraction_static",
    "vllm_max_model_length": "context_length",
    "vllm_tensor_parallel_size": "tp_size",
}
_HONOURED_ELSEWHERE = (
    "vllm_importance_sampling_", "vllm_enable_sleep_mode", "vllm_structured_outputs_regex",
)  # fmt: skip
_OTHER_BACKENDS = ("vllm_", "use_vllm", "use_transformers_", "cache_implementation")


def engine_arguments(args: Any) -> dict[str, Any]:
    """What the trainer's config says about the engine, beyond TRL's defaults."""
    arguments = {}
    for field in dataclasses.fields(args):
        name, value = field.name, getattr(args, field.name)
        if not name.startswith(_OTHER_BACKENDS) or value == field.default:
            continue
        if name in _ENGINE_ARGUMENTS:
            arguments[_ENGINE_ARGUMENTS[name]] = value
        elif not name.startswith(_HONOURED_ELSEWHERE):
            raise ConfigError(f"{name}={value!r} does not go with sidecar; leave it at its default")
    return arguments


def sampling_params(trainer: Any) -> dict[str, Any]:
    given = {key: value for key, value in trainer.generation_kwargs.items() if value is not None}
    if "eos_token_id" not in trainer.generation_kwargs:  # GKD, GOLD and IW-OPD keep it apart
        processor, own = trainer.processing_class, trainer.generation_config.eos_token_id
        eos = getattr(processor, "tokenizer", processor).eos_token_id if own is None else own
        given["eos_token_id"] = [] if eos is None else eos
    stops = [given.pop(key, []) for key in ("eos_token_id", "stop_token_ids")]
    stops = [[ids] if isinstance(ids, int) else list(ids) for ids in stops]
    if given.pop("ignore_eos", False):
        stops[0] = []
    banned = dict.fromkeys(given.pop("suppress_tokens", ()), -math.inf)

    params: dict[str, Any] = {"ignore_eos": True, "stop_token_ids": stops[0] + stops[1]}
    params |= _grammar(trainer.args, given.pop("structured_outputs", None))
    for key, value in given.items():
        if key in _SAMPLING_KEYS:
            params[_SAMPLING_KEYS[key]] = value
        elif key not in _WITHOUT_EFFECT_ON_SAMPLES and _ONLY_VALUES.get(key) != value:
            raise ConfigError(
                f"generation_kwargs has {key}={value!r:.60}, which sidecar does not support"
                f"{suggest(key, _SAMPLING_KEYS)}"
            )
    if params["temperature"] != trainer.args.temperature:
        raise ConfigError(
            "generation_kwargs changes the temperature, so samples would not follow the logprobs "
            "that the trainer computes; set the config's own temperature"
        )
    params["top_k"] = params.get("top_k") or -1
    params["logit_bias"] = params.get("logit_bias", {}) | banned
    try:
        parse_sampling_params(params, 2**31, frozenset())
    except RequestError as problem:
        raise ConfigError(f"the trainer's generation settings are not valid: {problem}") from None
    return params


def _grammar(args: Any, given: Any) -> dict[str, Any]:
    """vLLM's `structured_outputs` as a sampling parameter."""
    if (regex := getattr(args, "vllm_structured_outputs_regex", None)) is not None:
        if given is not None:
            raise ConfigError("pass either vllm_structured_outputs_regex or structured_outputs")
        return {"regex": regex}
    if given is None:
        return {}
    wanted = [(k, v) for k, v in given.items() if v is not None] if isinstance(given, dict) else []
    match wanted:
        case [(key, value)] if key in _GRAMMARS:
            return {_GRAMMARS[key]: value}
        case [("choice", [_, *_] as texts)] if all(isinstance(each, str) for each in texts):
            return {"regex": "|".join(map(re.escape, texts))}
        case [("json_object", True)]:
            return {"json_schema": json.dumps({"type": "object"})}
    raise ConfigError(
        f"structured_outputs={given!r:.80} is not a dict with one of "
        f"{', '.join(_GRAMMARS)}, choice and json_object"
    )


def check_logit_softcap(config: Any) -> None:
    if ignores_logit_softcap(config):
        raise ConfigError(
            f"transformers' {config.model_type} model and the engine leave out its text_config's "
            "final_logit_softcapping, and TRL's logprobs apply it; set it to None before you make "
            "the trainer"
        )


def importance_sampling_params(trainer: Any, params: dict[str, Any]) -> dict[str, Any]:
    """What TRL's importance correction adds to `params`. TRL checks this only for vLLM."""
    args = trainer.args
    if not getattr(args, "vllm_importance_sampling_correction", False):
        return {}
    if args.loss_type == "vespo" and not args.vllm_importance_sampling_mode.startswith("token"):
        raise ConfigError(
            "loss_type='vespo' needs vllm_importance_sampling_mode 'token_truncate' or 'token_mask'"
        )
    # TRL bans the image placeholder by itself, to which a trained model gives next to nothing.
    sources = trainer.processing_class, getattr(trainer.processing_class, "tokenizer", None)
    placeholders = [getattr(each, "image_token_id", None) for each in sources]
    bias = {k: v for k, v in params["logit_bias"].items() if k not in placeholders}
    is_truncated = any(params.get(k, _RESHAPING[k]) != _RESHAPING[k] for k in _TRUNCATIONS)
    has_mask = is_truncated and not trainer.rollout_func
    if not has_mask and params.keys() & {*GRAMMAR_KINDS}:
        raise ConfigError(
            "with structured output, the importance ratio needs each draw's set of tokens, which "
            "use_sidecar gives with top_k, top_p or min_p; set one, or "
            "vllm_importance_sampling_correction=False"
        )
    if has_mask:  # it leaves out what is banned
        bias = {token: value for token, value in bias.items() if value != -math.inf}
    given = params | {"logit_bias": bias}
    names = [name for name, off in _RESHAPING.items() if given.get(name, off) != off]
    if names := [name for name in names if not (has_mask and name in _ONLY_TRUNCATING)]:
        warn(
            f"with {', '.join(names)}, samples do not follow their logprobs. As in TRL's own "
            "generation, the importance ratio does not correct for that. With use_sidecar and "
            "top_k, top_p or min_p, it corrects for truncation and banned tokens"
        )
    return {"custom_params": {TOP_P_SETS: True}} if has_mask else {}
