"""The calls that read sequences and sample nothing."""

from typing import Annotated, Any, ClassVar, NamedTuple

from sidecar.protocol.call import Call, like

Texts = Annotated[Any, like(str | list[str])]
Ids = Annotated[Any, like(list[int | list[int]])]
Images = Annotated[Any, like(str | list[str | list[str] | None])]
Videos = Annotated[Any, like(list[str | list[str | list[str]] | None])]
_Messages = dict[str, str] | list[dict[str, str]]


class ScoreResult(NamedTuple):
    """What `score` returns."""

    scores: list[list[float]]  # for each item, a number for each label
    prompt_tokens: int


class Encode(Call[Any]):
    """For each sequence's embedding, or a classifier's logits."""

    ALIASES: ClassVar = {"text": "prompt", "conv": "prompt"}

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
