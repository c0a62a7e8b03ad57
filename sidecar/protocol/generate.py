"""A call of `generate`, and the requests that the frontend makes of it for the scheduler."""

from array import array
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, NamedTuple, TypeAlias, TypedDict, TypeVar

import msgspec
import numpy as np

from sidecar.protocol.call import Call, fields_of, like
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


class Generate(_WithOptions):
    """The arguments as the caller gave them, with None for each option that was left out."""

    ALIASES: ClassVar = {"text": "prompt"}
    IDLE: ClassVar = {
        "audio_data": None, "modalities": None, "priority": None, "return_bytes": False,
        "background": False, "no_logs": False, "log_metrics": True,
    }  # fmt: skip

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
