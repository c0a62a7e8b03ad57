"""The FastAPI routes of Anthropic's API."""

from fastapi import APIRouter, Request, Response

from sidecar.server.anthropic.body import CountBody, MessagesBody
from sidecar.server.anthropic.messages import count_tokens, create_message
from sidecar.server.openai.api import TheApi
from sidecar.server.routing import read_body, takes

router = APIRouter(prefix="/v1")


@router.post("/messages", openapi_extra=takes(MessagesBody))
async def messages(api: TheApi, request: Request) -> Response:
    return await create_message(api.chat, await read_body(request, MessagesBody))


@router.post("/messages/count_tokens", openapi_extra=takes(CountBody))
async def count_message_tokens(api: TheApi, request: Request) -> Response:
    return await count_tokens(api.chats, await read_body(request, CountBody))
