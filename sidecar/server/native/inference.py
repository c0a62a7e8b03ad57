"""Routes that generate and score, and sessions."""

from typing import Annotated, Any, ClassVar

import msgspec
from fastapi import APIRouter

from sidecar.errors import RequestError
from sidecar.frontend.input_processor import GenerateArguments
from sidecar.frontend.scoring import require_task
from sidecar.frontend.sessions import SessionParams
from sidecar.protocol.sampling_params import SamplingParams
from sidecar.server.bodies import like
from sidecar.server.responses import EventStream
from sidecar.server.routing import post
from sidecar.server.service import Service

router = APIRouter()

_Texts = Annotated[Any, like(str | list[str])]
_Ids = Annotated[Any, like(list[int | list[int]])]
_Integers = Annotated[Any, like(int | list[int])]
_Images = Annotated[Any, like(str | list[str | list[str] | None])]
_Videos = Annotated[Any, like(list[str | list[str | list[str]] | None])]
_Conversations = Annotated[Any, like(list[dict[str, str] | list[dict[str, str]]])]


class GenerateBody(msgspec.Struct):
    IDLE: ClassVar = {
        "audio_data": None, "modalities": None, "priority": None, "return_hidden_states": False,
        "return_text_in_logprobs": False, "return_entropy": False, "return_bytes": False,
        "background": False, "no_logs": False, "log_metrics": True,
    }  # fmt: skip

    text: _Texts = None
    prompt: _Texts = None  # the engine's name for `text`
    input_ids: _Ids = None
    input_embeds: Annotated[Any, like(list[list[float | list[float]]])] = None
    sampling_params: Annotated[Any, like(SamplingParams | list[SamplingParams])] = None
    return_logprob: bool | list[bool] = False
    logprob_start_len: _Integers = None
    top_logprobs_num: _Integers = None
    token_ids_logprob: _Ids = None
    stream: bool = False
    rid: _Texts = None
    custom_logit_processor: str | list[str | None] | None = None
    session_params: Annotated[Any, like(SessionParams | list[SessionParams])] = None
    lora_path: str | list[str | None] | None = None
    image_data: _Images = None
    video_data: _Videos = None
    return_routed_experts: bool | list[bool] = False
    routed_experts_start_len: _Integers = None
    verbatim: bool = False


@post(router, "/generate")
async def generate(service: Service, body: GenerateBody) -> Any:
    fields = msgspec.structs.asdict(body)
    text = fields.pop("text")
    if body.prompt is None:
        fields |= {"prompt": text, "prompt_name": "text"}
    elif text is not None:
        raise RequestError("pass either text or prompt")
    given = GenerateArguments(**fields)
    if not body.stream:
        return await service.generate(given)
    replies = await service.stream(given)
    return EventStream(replies, replies)


class EncodeBody(msgspec.Struct):
    text: _Texts = None
    input_ids: _Ids = None
    verbatim: bool = False


@post(router, "/encode")
async def encode(service: Service, body: EncodeBody) -> Any:
    return await service.score(
        lambda scoring: scoring.encode(text=body.text, input_ids=body.input_ids), body.verbatim
    )


class ClassifyBody(EncodeBody):
    conv: _Conversations = None


@post(router, "/classify", "/judge")
async def classify(service: Service, body: ClassifyBody) -> Any:
    """Each reply's `embedding` holds the classifier's logits."""
    require_task(service.files.spec.task, "classify", "classify")
    forms = {"text": body.text, "input_ids": body.input_ids, "conv": body.conv}
    return await service.score(lambda scoring: scoring.encode(**forms), body.verbatim)


class RewardBody(msgspec.Struct):
    texts: _Texts = None
    conversations: _Conversations = None
    input_ids: _Ids = None
    label: Annotated[Any, like(int | str)] = None
    verbatim: bool = False


@post(router, "/reward")
async def reward(service: Service, body: RewardBody) -> Any:
    *arguments, verbatim = msgspec.structs.astuple(body)
    return await service.score(lambda scoring: scoring.reward(*arguments), verbatim)


class ScoreBody(msgspec.Struct):
    query: Annotated[Any, like(str | list[int])]
    items: Annotated[Any, like(str | list[str | list[int]])]
    label_token_ids: Annotated[Any, like(list[int])] = None
    apply_softmax: bool = False
    item_first: bool = False
    verbatim: bool = False
    model: str | None = None


@post(router, "/v1/score")
async def score(service: Service, body: ScoreBody) -> Any:
    async with service.models.finding(body.model):
        service.models.require_base(body.model)
    scores, count = await service.score(
        lambda scoring: scoring.score(
            body.query, body.items, body.label_token_ids, body.apply_softmax, body.item_first
        ),
        body.verbatim,
    )
    usage = {"prompt_tokens": count, "total_tokens": count}
    return {"object": "scoring", "scores": scores, "model": service.model_name, "usage": usage}


class LogprobsBody(msgspec.Struct):
    input_ids: _Ids
    start: _Integers = 1
    temperature: Annotated[Any, like(float | list[float])] = 1.0
    lora_path: str | list[str | None] | None = None
    image_data: _Images = None
    video_data: _Videos = None
    verbatim: bool = False


@post(router, "/logprobs")
async def logprobs(service: Service, body: LogprobsBody) -> Any:
    *arguments, verbatim = msgspec.structs.astuple(body)
    return await service.score(lambda scoring: scoring.logprobs(*arguments), verbatim)


class OpenSessionBody(msgspec.Struct):
    capacity_of_str_len: int | None = None
    session_id: str | None = None


@post(router, "/open_session")
async def open_session(service: Service, body: OpenSessionBody) -> Any:
    """The session's id, or null if it is taken."""
    return service.frontend.sessions.open(body.session_id)


class CloseSessionBody(msgspec.Struct):
    session_id: str


@post(router, "/close_session")
async def close_session(service: Service, body: CloseSessionBody) -> None:
    service.frontend.sessions.close(body.session_id)
