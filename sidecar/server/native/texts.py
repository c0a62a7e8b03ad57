"""Routes that turn text into tokens and back, and that rank documents."""

import asyncio
from typing import Annotated, Any, ClassVar

import msgspec
from fastapi import APIRouter, Request, Response

from sidecar.errors import RequestError, blaming
from sidecar.frontend.prompts import is_nested
from sidecar.frontend.scoring import require_task
from sidecar.protocol.call import Call
from sidecar.protocol.idle import ANY
from sidecar.protocol.scoring import Encode, Ids
from sidecar.server.bodies import parse_body
from sidecar.server.openai.api import TheApi
from sidecar.server.openai.chat_body import ChatBody
from sidecar.server.responses import json_response
from sidecar.server.routing import TheService, add_route, read_body, takes
from sidecar.server.service import Service
from sidecar.text.length_check import MAX_WHOLE_CHARACTERS

MAX_CHARACTERS_IN_ALL = MAX_TOKENS_IN_ALL = 2**24
_OF_A_CHAT = (
    "messages", "tools", "tool_choice", "reasoning_effort", "chat_template_kwargs",
    "continue_final_message",
)  # fmt: skip


class _OfModel(Call[Any], kw_only=True):
    """A body that may name the model."""

    model: str | None = None


class Tokenize(_OfModel):
    """For the token ids of a text, of each of several, or of the prompt of a chat request."""

    IDLE: ClassVar = {"add_generation_prompt": True}

    prompt: str | list[str] | None = None
    add_special_tokens: bool = True  # to a `prompt`; a chat template has its own
    messages: list[Any] | None = None
    tools: list[Any] | None = None
    tool_choice: Any = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool | None = None


class Detokenize(_OfModel):
    """For the text of token ids, or of each list of them."""

    tokens: Ids
    skip_special_tokens: bool = True


class Rerank(_OfModel, tag="v1/rerank"):
    """For a cross-encoder's score of each document as an answer to the query, best first."""

    ALIASES: ClassVar = {"top_k": "top_n"}
    IDLE: ClassVar = {"instruct": None, "user": ANY}

    query: str
    documents: Annotated[list[str], msgspec.Meta(min_length=1)]
    top_n: Annotated[int, msgspec.Meta(ge=1)] | None = None
    return_documents: bool = True


async def _tokenize(service: TheService, api: TheApi, request: Request) -> Response:
    body = await read_body(request, Tokenize)
    chat = {name: each for name in _OF_A_CHAT if (each := getattr(body, name)) is not None}

    def encode() -> list[list[int]]:
        if body.prompt is None and body.messages is not None:
            return [api.chats.prompt_ids(parse_body(chat, ChatBody)).tolist()]
        if body.prompt is None or body.messages is not None:
            raise RequestError("pass either prompt or messages", "prompt")
        if asking := [name for name, each in chat.items() if each]:
            raise RequestError(f"{asking[0]} needs messages", asking[0])
        texts = body.prompt if isinstance(body.prompt, list) else [body.prompt]
        return _encode(service, texts, body.add_special_tokens)

    rows, is_batch = await asyncio.to_thread(encode), isinstance(body.prompt, list)
    reply = {
        "tokens": rows if is_batch else rows[0],
        "count": [*map(len, rows)] if is_batch else len(rows[0]),
        "max_model_len": service.frontend.reader.context_length,
    }
    return json_response(reply)


def _encode(service: Service, texts: list[str], adds_special_tokens: bool) -> list[list[int]]:
    """One text at a time, so that other calls get the tokenizer too."""
    tokenizer = service.frontend.require_tokenizer()
    _check_size(service, "prompt", texts, MAX_CHARACTERS_IN_ALL, "characters")
    if max(map(len, texts), default=0) > MAX_WHOLE_CHARACTERS:
        raise RequestError(f"prompt has a text of over {MAX_WHOLE_CHARACTERS} characters", "prompt")
    return [tokenizer.encode([each], None, adds_special_tokens)[0].ids for each in texts]


async def _detokenize(service: Service, body: Detokenize) -> dict[str, Any]:
    tokenizer, reader = service.frontend.require_tokenizer(), service.frontend.reader
    is_batch = is_nested(body.tokens)

    def decode() -> list[str]:
        with blaming("tokens"):
            given = body.tokens if is_batch else [body.tokens]
            rows = [reader.token_ids("tokens", each) for each in given]
        _check_size(service, "tokens", rows, MAX_TOKENS_IN_ALL, "ids")
        return [tokenizer.decode(each.tolist(), body.skip_special_tokens, True) for each in rows]

    texts = await asyncio.to_thread(decode)
    return {"text": texts if is_batch else texts[0]}


def _check_size(service: Service, name: str, rows: list[Any], most: int, unit: str) -> None:
    if len(rows) > (limit := service.options.max_batch_size):
        raise RequestError(f"{name} has {len(rows)} entries, over max_batch_size ({limit})", name)
    if (size := sum(map(len, rows))) > most:
        raise RequestError(f"{name} has {size} {unit}; the limit is {most}", name)


async def _rerank(service: Service, body: Rerank) -> list[dict[str, Any]]:
    require_task(task := service.files.spec.task, "rerank", "classify")
    if len(task.labels) != 1:
        raise RequestError(f"rerank needs a head with one label, and this has {task.labels}")
    async with service.models.finding(body.model):
        service.models.require_base(body.model)
    documents = body.documents
    try:
        service.frontend.reader.check_call_size(len(documents), len(documents) * len(body.query))
        replies = await service.call(Encode([[body.query, each] for each in documents]))
    except RequestError as problem:
        problem.field = "documents"
        raise
    results: list[dict[str, Any]] = [
        {"score": reply["embedding"][0], "index": index, "meta_info": reply["meta_info"]}
        | ({"document": documents[index]} if body.return_documents else {})
        for index, reply in enumerate(replies)
    ]
    return sorted(results, key=lambda each: -each["score"])[: body.top_n]


router = APIRouter()
for path in ("/tokenize", "/v1/tokenize"):
    router.post(path, name=path.strip("/"), openapi_extra=takes(Tokenize))(_tokenize)
add_route(router, Detokenize, _detokenize, ["/detokenize", "/v1/detokenize"])
add_route(router, Rerank, _rerank, also_put=True)
