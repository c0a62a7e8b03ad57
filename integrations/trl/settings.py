"""A trainer's generation settings as the engine's. Each one is honoured or refused."""

import dataclasses
import math
from typing import Any

from sidecar.errors import ConfigError, RequestError, suggest
from sidecar.notices import warn
from sidecar.protocol.sampling_params import TOP_P_SETS, parse_sampling_params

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
_ONLY_TRUNCATING = ("top_k", "top_p", "min_p", "min_new_tokens")
_MAX_MASK_TOKENS = 1024  # TRL pads every token's set to the largest, in int64 on the GPU

_ENGINE_ARGUMENTS = {
    "vllm_gpu_memory_utilization": "mem_fraction_static",
    "vllm_max_model_length": "context_length",
    "vllm_tensor_parallel_size": "tp_size",
}
_HONOURED_ELSEWHERE = ("vllm_importance_sampling_", "vllm_enable_sleep_mode")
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
    stops = [given.pop(key, []) for key in ("eos_token_id", "stop_token_ids")]
    stops = [[ids] if isinstance(ids, int) else list(ids) for ids in stops]
    if given.pop("ignore_eos", False):
        stops[0] = []
    banned = dict.fromkeys(given.pop("suppress_tokens", ()), -math.inf)

    params: dict[str, Any] = {"ignore_eos": True, "stop_token_ids": stops[0] + stops[1]}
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
    placeholder = getattr(trainer.processing_class, "image_token_id", None)
    bias = {k: v for k, v in params["logit_bias"].items() if k != placeholder}
    has_mask = 0 < params["top_k"] <= _MAX_MASK_TOKENS and not trainer.rollout_func
    if has_mask:  # it leaves out what is banned
        bias = {token: value for token, value in bias.items() if value != -math.inf}
    given = params | {"logit_bias": bias}
    names = [name for name, off in _RESHAPING.items() if given.get(name, off) != off]
    if names := [name for name in names if not (has_mask and name in _ONLY_TRUNCATING)]:
        warn(
            f"with {', '.join(names)}, samples do not follow their logprobs. As in TRL's own "
            "generation, the importance ratio does not correct for that. With use_sidecar and a "
            f"top_k of at most {_MAX_MASK_TOKENS}, it corrects for truncation and banned tokens"
        )
    return {"custom_params": {TOP_P_SETS: True}} if has_mask else {}
