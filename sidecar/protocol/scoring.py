"""The calls that read sequences and sample nothing."""

from typing import Annotated, Any, ClassVar, NamedTuple

from sidecar.protocol.call import Call, like

Texts = Annotated[Any, like(str | list[str])]
Ids = Annotated[Any, like(list[int | list[int]])]
Images = Annotated[Any, like(str | list[str | list[str] | None])]
Videos = Annotated[Any, like(list[str | list[str | list[str]] | None])]
_Messages = dict[str, str] | list[dict[str, str]]
# SGLang's fields that we lack, and that it leaves unset.
_UNSET_IN_ENCODE = """
    audio_data decision_layout dimensions embed_override_token_id embed_overrides
    embedding_add_special_tokens embedding_max_tokens embedding_truncate external_trace_header
    image_data input_embeds lora_id lora_path modalities multi_item_delimiter_indices
    positional_embed_overrides priority received_time routing_key sampling_params
    token_indices_to_pool video_data
"""


class ScoreResult(NamedTuple):
    """What `score` returns."""

    scores: list[list[float]]  # for each item, a number for each label
    prompt_tokens: int


class Encode(Call[Any]):
    """For each sequence's embedding, or a classifier's logits."""

    ALIASES: ClassVar = {"text": "prompt", "conv": "prompt"}
    IDLE: ClassVar = dict.fromkeys(_UNSET_IN_ENCODE.split()) | {
        "is_cross_encoder_request": False, "background": False, "return_prompt_token_ids": False,
        "return_pooled_hidden_states": False, "log_metrics": True, "encoding_format": "float",
    }  # fmt: skip

    prompt: Annotated[Any, like(str | list[str | _Messages])] = None
    input_ids: Ids = None
    verbatim: bool = False


class Reward(Call[Any]):
    """For a classifier's logit of each sequence."""

    texts: Texts = None
    conversations: Annotated[Any, like(list[_Messages])] = None
    input_ids: Ids = None
    label: Annotated[Any, like(int | str)] = None
    verbatim: bool = False


class Score(Call[ScoreResult], tag="v1/score"):
    """For the probability of each label as the token after the query and an item."""

    IDLE: ClassVar = {
        "embed_override_token_id": None, "query_embed_overrides": None, "temperature": 1,
        "item_embed_overrides": None, "return_token_logprobs": False,
        "return_pooled_hidden_states": False, "score_extraction_token": None,
    }  # fmt: skip

    query: Annotated[Any, like(str | list[int])]
    items: Annotated[Any, like(str | list[str | list[int]])]
    label_token_ids: Annotated[Any, like(list[int])] = None
    apply_softmax: bool = False
    item_first: bool = False
    verbatim: bool = False

    @classmethod
    def to_body(cls, result: ScoreResult) -> Any:
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), result.prompt_tokens)
        return {"object": "scoring", "scores": result.scores, "usage": usage}

    @classmethod
    def from_body(cls, body: Any) -> ScoreResult:
        return ScoreResult(body["scores"], body["usage"]["prompt_tokens"])


class Logprobs(Call[Any]):
    """For the logprob of each token of given sequences, from `start` on."""

    input_ids: Ids
    start: Annotated[Any, like(int | list[int])] = 1
    temperature: Annotated[Any, like(float | list[float])] = 1.0
    lora_path: Annotated[Any, like(str | list[str | None])] = None
    image_data: Images = None
    video_data: Videos = None
    verbatim: bool = False


class Values(Call[Any]):
    """For a critic's output before each token of given sequences, from `start` on."""

    input_ids: Ids
    start: Annotated[Any, like(int | list[int])] = 1
    verbatim: bool = False


ScoringCall = Encode | Reward | Score | Logprobs | Values
