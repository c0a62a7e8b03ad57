"""A call of `generate`, and the requests that the frontend makes of it for the scheduler."""

from array import array
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, NamedTuple, TypeAlias, TypedDict, TypeVar

import msgspec
import numpy as np

from sidecar.protocol.call import Call, fields_of, like
from sidecar.protocol.idle import ANY
from sidecar.protocol.images import PromptImages
from sidecar.protocol.sampling_params import SamplingParams
from sidecar.protocol.scoring import Ids, Images, ScoringCall, Texts, Videos

_T = TypeVar("_T")
PerPrompt: TypeAlias = Sequence[_T | None] | _T | None  # a value for each prompt, or one for all
# The frontend checks these on every channel, so that a refusal is the same on each.
_Integers = Annotated[PerPrompt[int], like(int | list[int | None])]
_Names = Annotated[PerPrompt[str], like(str | list[str | None])]


class SessionParams(msgspec.Struct, kw_only=True):
    """Where a prompt joins its session."""

    IDLE: ClassVar = {"share_history": False}

    id: str
    rid: str | None = None  # the turn to go on from
    offset: Annotated[int, msgspec.Meta(ge=-(2**31), le=2**31)] = 0
    replace: bool = False
    drop_previous_output: bool = False


class GenerateOptions(TypedDict, total=False):
    """The keyword arguments of `generate`, on every channel. `docs/engine.md` explains each."""

    return_logprob: PerPrompt[bool]
    logprob_start_len: _Integers
    top_logprobs_num: _Integers
    token_ids_logprob: Ids
    return_entropy: PerPrompt[bool]
    return_text_in_logprobs: PerPrompt[bool]
    return_hidden_states: PerPrompt[bool]
    rid: _Names
    input_embeds: Annotated[Any, like(list[list[float | list[float]]])]
    custom_logit_processor: Annotated[Any, like(str | list[str | None])]
    session_params: Annotated[
        PerPrompt[Mapping[str, Any]], like(SessionParams | list[SessionParams])
    ]
    lora_path: _Names
    image_data: Images
    video_data: Videos
    return_routed_experts: PerPrompt[bool]
    routed_experts_start_len: _Integers
    verbatim: bool


_WithOptions: Any = fields_of(GenerateOptions, Call)

# SGLang's fields that we lack, by their default.
_UNSET = """
    audio_data bidir_prefix_len bootstrap_host bootstrap_pair_key bootstrap_port bootstrap_room
    cache_salt conversation_id custom_labels data_parallel_rank decision_layout decode_tp_size
    disagg_prefill_dp_rank encoder_handoff encoder_urls external_trace_header extra_key
    image_max_dynamic_patch images_config kv_hints lora_id max_dynamic_patch max_thinking_tokens
    min_dynamic_patch mm_content_hashes mm_hashes mm_processor_kwargs mm_routing_labels modalities
    multi_item_delimiter_indices num_items_assigned positional_embed_overrides priority
    received_time routed_dp_rank routing_key sampling_logprobs_mode session_id
    token_ids_logprob_rows token_indices_to_pool video_config video_max_dynamic_patch watermark
"""
_OFF = """
    background need_wait_for_mm_inputs require_reasoning return_bytes
    return_flat_raw_output_top_logprobs return_flat_raw_sampling_mask
    return_flat_raw_sampling_mask_b64 return_flat_raw_top_logprobs return_flat_raw_top_logprobs_b64
    return_indexer_topk return_prompt_token_ids return_sampling_mask use_audio_in_video
"""


class Generate(_WithOptions):
    """The arguments as the caller gave them, with None for each option that was left out."""

    ALIASES: ClassVar = {"text": "prompt"}
    IDLE: ClassVar = (
        dict.fromkeys(_UNSET.split())
        | dict.fromkeys(_OFF.split(), False)
        | {"log_metrics": True, "no_logs": ANY}
    )

    prompt: Texts = None
    sampling_params: Annotated[Any, like(SamplingParams | list[SamplingParams])] = None
    input_ids: Ids = None
    stream: bool = False


SequenceCall = Generate | ScoringCall  # the calls that become requests


class LogprobOptions(NamedTuple):
    """Which logprobs a request wants beside those of its sampled tokens."""

    prompt_start: int | None = None  # score the prompt's tokens after this position
    top_k: int = 0
    token_ids: tuple[int, ...] = ()
    prompt_temperature: float = 1.0
    has_entropy: bool = False
    has_texts: bool = False
    has_states: bool = False  # hidden ones

    @property
    def wants_alternatives(self) -> bool:
        return bool(self.top_k or self.token_ids or self.has_entropy or self.has_states)


class EngineRequest(msgspec.Struct, frozen=True):
    """One sample to generate, or one sequence to score, already checked."""

    rid: str
    prompt: array  # of int32; never changed, since samples share it
    params: SamplingParams
    noise_key: int
    logprobs: LogprobOptions | None = None
    stream: bool = False
    parent_rids: tuple[str, ...] = ()  # of its call and its prompt, which `rid` was made from
    segments: array | None = None  # an encoder's token types
    embeds: np.ndarray | None = None  # [token, hidden]; then `prompt` only counts them
    processor: Any = None  # a logit processor, or the name of one
    adapter: str | None = None
    images: PromptImages | None = None
    routes_start: int | None = None  # report the experts of the tokens from this position on
    returns_hidden_states: bool = False

    @property
    def computed_logprobs(self) -> LogprobOptions:
        """A prompt's hidden states come the way of its logprobs, so all of it is then scored."""
        options = self.logprobs or LogprobOptions()
        if self.returns_hidden_states:
            return options._replace(prompt_start=0, has_states=True)
        return options

    @property
    def prompt_ids(self) -> array:
        return self.prompt if self.embeds is None else array("i")
