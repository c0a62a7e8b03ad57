"""A request's sampling parameters. `docs/sampling.md` explains each one."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

import msgspec

from sidecar.errors import RequestError, blaming, suggest
from sidecar.protocol.json_schema import schema_text
from sidecar.protocol.parsing import parse_options

MAX_SAMPLES = 65_536
MAX_STOP_STRINGS = 256
MAX_STOP_LENGTH = 4096
MAX_LOGIT_BIAS = 1e12
MAX_EBNF_LENGTH = 2**15
GRAMMAR_KINDS = ("json_schema", "regex", "ebnf")
TOP_P_SETS = "return_top_p_token_ids"  # the one key of `custom_params` that the engine reads
_GREEDY_BELOW = 1e-6
_ENDLESS = 2**31  # more tokens than any context holds

_Count = Annotated[int, msgspec.Meta(ge=0)]
_Penalty = Annotated[float, msgspec.Meta(ge=-2, le=2)]
_StopString = Annotated[str, msgspec.Meta(min_length=1, max_length=MAX_STOP_LENGTH)]


class SamplingParams(msgspec.Struct, kw_only=True):
    """The `sampling_params` of one prompt, checked."""

    IDLE: ClassVar = {
        "structural_tag": None, "stop_regex": None, "watermark": None, "beam_width": 1,
    }  # fmt: skip

    max_new_tokens: _Count | None = 128
    min_new_tokens: _Count = 0
    thinking_budget: Annotated[int, msgspec.Meta(ge=1, le=_ENDLESS)] | None = None
    n: Annotated[int, msgspec.Meta(ge=1, le=MAX_SAMPLES)] = 1
    temperature: Annotated[float, msgspec.Meta(ge=0, le=1e6)] = 1.0
    top_k: Annotated[int, msgspec.Meta(ge=-1)] = -1
    top_p: Annotated[float, msgspec.Meta(gt=0, le=1)] = 1.0
    min_p: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.0
    repetition_penalty: Annotated[float, msgspec.Meta(ge=1e-3, le=1e3)] = 1.0
    frequency_penalty: _Penalty = 0.0
    presence_penalty: _Penalty = 0.0
    logit_bias: dict[int, float] = {}
    sampling_seed: int | None = None
    stop: Annotated[tuple[_StopString, ...], msgspec.Meta(max_length=MAX_STOP_STRINGS)] = ()
    stop_token_ids: frozenset[int] = frozenset()
    ignore_eos: bool = False
    no_stop_trim: bool = False
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    stream_interval: Annotated[int, msgspec.Meta(ge=1)] = 1
    json_schema: Annotated[str, msgspec.Meta(max_length=2**17)] | None = None
    regex: Annotated[str, msgspec.Meta(max_length=2**14)] | None = None
    ebnf: Annotated[str, msgspec.Meta(max_length=MAX_EBNF_LENGTH)] | None = None
    custom_params: dict[str, Any] = {}

    @property
    def grammar(self) -> tuple[str, str] | None:
        """Its kind and its text."""
        given = ((kind, getattr(self, kind)) for kind in GRAMMAR_KINDS)
        return next((each for each in given if each[1] is not None), None)

    @property
    def has_penalties(self) -> bool:
        return (self.repetition_penalty, self.frequency_penalty, self.presence_penalty) != (1, 0, 0)

    @property
    def returns_top_p_sets(self) -> bool:
        is_truncated = (self.top_k, self.top_p, self.min_p) != (-1, 1, 0) or not self.temperature
        return is_truncated and bool(self.custom_params.get(TOP_P_SETS))


def parse_sampling_params(
    given: Mapping[str, Any] | None, vocab_size: int, eos_ids: frozenset[int]
) -> SamplingParams:
    """Check a caller's dict. In the result, `stop_token_ids` has the EOS ids that apply."""
    if not isinstance(given, Mapping | None):
        raise RequestError(f"sampling_params must be a dict, not {type(given).__name__}")
    values = dict(given or {})
    if isinstance(values.get("stop"), str):
        values["stop"] = [values["stop"]]
    if values.get("json_schema") is not None:
        with blaming("json_schema"):
            values["json_schema"] = schema_text(values["json_schema"])
    params = parse_options(values, SamplingParams, "sampling parameter", RequestError)
    params.custom_params = dict(values.get("custom_params") or {})  # its tensors stay tensors
    if values.get("max_new_tokens", 0) is None:
        params.max_new_tokens = None

    if params.top_k == 0:
        raise RequestError("top_k must be at least 1, or -1 to keep all tokens", "top_k")
    if params.max_new_tokens is not None and params.min_new_tokens > params.max_new_tokens:
        raise RequestError(
            f"min_new_tokens ({params.min_new_tokens}) exceeds "
            f"max_new_tokens ({params.max_new_tokens})",
            "min_new_tokens",
        )
    if len(kinds := [kind for kind in GRAMMAR_KINDS if getattr(params, kind) is not None]) > 1:
        raise RequestError(f"pass only one of {' and '.join(kinds)}", kinds[0])
    if params.thinking_budget and (kinds or params.returns_top_p_sets):
        other = kinds[0] if kinds else TOP_P_SETS
        raise RequestError(f"thinking_budget does not go with {other}", "thinking_budget")
    for name, ids in (("stop_token_ids", params.stop_token_ids), ("logit_bias", params.logit_bias)):
        if ids:
            check_token_range(name, min(ids), max(ids), vocab_size)
    for token, bias in params.logit_bias.items():
        if not (abs(bias) <= MAX_LOGIT_BIAS or bias == -math.inf):
            raise RequestError(
                f"logit_bias[{token}] is {bias}; keep it within {MAX_LOGIT_BIAS:g} of 0, or -inf",
                "logit_bias",
            )

    if params.temperature < _GREEDY_BELOW:
        params.temperature = 0.0
    if params.top_k >= vocab_size:
        params.top_k = -1
    params.max_new_tokens = params.max_new_tokens and min(params.max_new_tokens, _ENDLESS)
    params.min_new_tokens = min(params.min_new_tokens, _ENDLESS)
    params.stream_interval = min(params.stream_interval, _ENDLESS)
    if params.grammar or not params.ignore_eos:  # a grammar ends with an EOS
        params.stop_token_ids |= eos_ids
    banned = {token for token, bias in params.logit_bias.items() if bias == -math.inf}
    if len(banned | params.stop_token_ids if params.min_new_tokens else banned) == vocab_size:
        raise RequestError("logit_bias and min_new_tokens leave no token to sample", "logit_bias")
    return params


def check_custom_params(params: SamplingParams, has_processor: bool) -> None:
    if has_processor and params.returns_top_p_sets:
        raise RequestError(f"{TOP_P_SETS} does not go with a custom_logit_processor")
    if not has_processor and (unread := [key for key in params.custom_params if key != TOP_P_SETS]):
        raise RequestError(
            f"custom_params has {unread[0]!r:.60}, and there is no custom_logit_processor to read "
            f"it{suggest(unread[0], [TOP_P_SETS])}"
        )


def check_token_range(name: str, lowest: int, highest: int, vocab_size: int) -> None:
    """An id outside the vocabulary would trip a device assert, which kills the trainer too."""
    if lowest < 0 or highest >= vocab_size:
        raise RequestError(
            f"{name} has token id {lowest if lowest < 0 else highest}, "
            f"outside the model's vocabulary of {vocab_size}",
            name,
        )
