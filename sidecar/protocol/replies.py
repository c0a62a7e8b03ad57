"""The types of what the public methods return. At run time, a reply is SGLang's plain dict."""

from typing import Any, Literal, NamedTuple, NotRequired, TypedDict, overload

TokenLogprob = tuple[float, int, str | None]  # with the token's text, if that was asked for


class FinishReason(TypedDict):
    """Why a sample ended: what it matched, the length that it reached, or an abort's cause."""

    type: Literal["stop", "length", "abort"]
    matched: NotRequired[int | str | None]
    length: NotRequired[int]
    message: NotRequired[str]


class VersionSpan(TypedDict):
    """The output tokens from `start` up to `end` were sampled from this weight version."""

    version: str
    start: int
    end: int


class PrecisionInfo(TypedDict, total=False):
    """What an engine quantizes, for the training pass to do the same. Empty if nothing."""

    weights: str  # the value of `quantization` or `torchao_config`, or "checkpoint"
    kv_cache_dtype: str
    kv_scales: list[list[float]]  # of keys and of values, for each layer's cache
    scaled_at: float  # when those were set, in Unix time, which also orders those of two engines
    tp_size: int  # if above 1


class SampledWith(TypedDict, total=False):
    """What decided a sample's logprobs, beside its tokens and the weights."""

    temperature: float
    lora_path: str  # if it named an adapter
    trainer_dtype: str  # if the engine has one, and loads adapters, which it rounds by that
    fp32_head: bool  # if the engine has one
    precision: PrecisionInfo  # if the engine quantizes


class SettingsSpan(TypedDict):
    """A trajectory's tokens from `start` up to `end` were sampled with these settings."""

    start: int
    end: int
    settings: SampledWith


class MetaInfo(TypedDict, total=False):
    """All of a reply but its tokens and text. `docs/engine.md` says when each key is there."""

    id: str
    finish_reason: FinishReason | Any  # None, in a stream, until the last reply
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    cached_tokens_details: None
    reasoning_tokens: int
    num_retractions: int
    weight_version: str
    weight_versions: list[VersionSpan]
    sampled_with: SampledWith
    e2e_latency: float
    output_token_logprobs: list[TokenLogprob]
    output_top_logprobs: list[list[TokenLogprob]]
    output_token_ids_logprobs: list[list[TokenLogprob]]
    input_token_logprobs: list[tuple[float | None, int, str | None]]
    input_top_logprobs: list[list[TokenLogprob] | None]
    input_token_ids_logprobs: list[list[TokenLogprob] | None]
    output_token_entropies: list[float]
    input_token_entropies: list[float | None]
    hidden_states: list[Any]
    forced_positions: list[int]
    top_p_token_ids: str
    top_p_token_offsets: str
    routed_experts: str
    spec_verify_ct: int
    spec_num_proposed_drafts: int
    spec_num_correct_drafts: int
    spec_accept_rate: float
    spec_accept_length: float


class Reply(TypedDict):
    """One sample."""

    text: NotRequired[str]  # unless there is no tokenizer
    prompt_ids: list[int]
    output_ids: list[int]
    meta_info: MetaInfo
    index: NotRequired[int]  # in the stream of a batch


class Replies(list[Reply]):
    """For type checkers alone: a `Reply` or a list of them, which only a call's values decide."""

    @overload  # type: ignore[override]
    def __getitem__(self, key: int) -> Reply: ...
    @overload
    def __getitem__(self, key: slice) -> list[Reply]: ...
    @overload
    def __getitem__(self, key: Literal["text"]) -> str: ...
    @overload
    def __getitem__(self, key: Literal["prompt_ids", "output_ids"]) -> list[int]: ...
    @overload
    def __getitem__(self, key: Literal["meta_info"]) -> MetaInfo: ...
    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(key)


class FlushResult(NamedTuple):
    """What `flush_cache` returns. It is true if the cache was flushed."""

    success: bool
    message: str

    def __bool__(self) -> bool:
        return self.success


class LoRAUpdateResult(NamedTuple):
    """What loading or unloading an adapter returns. A failure raises, so `success` is true."""

    success: bool
    error_message: str | None
    loaded_adapters: dict[str, str]  # each name, and its path or "tensors"


def output_logprobs(reply: Reply) -> list[float]:
    return [row[0] for row in reply["meta_info"]["output_token_logprobs"]]
