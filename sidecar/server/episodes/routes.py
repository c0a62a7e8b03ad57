"""The FastAPI routes that manage episodes, and those under an episode's base URL.

The latter need no `api_key`, so each must depend on its episode being open.
"""

from typing import Annotated

from fastapi import APIRouter, Depends, Request, Response

from sidecar.protocol.episodes import CloseEpisode, GetEpisode, OpenEpisode
from sidecar.server.anthropic import routes as anthropic
from sidecar.server.anthropic.body import CountBody, MessagesBody
from sidecar.server.anthropic.messages import create_message
from sidecar.server.episodes.episode import Episode
from sidecar.server.episodes.registry import Episodes
from sidecar.server.openai import routes as openai
from sidecar.server.openai.api import TheApi
from sidecar.server.openai.chat_body import ChatBody
from sidecar.server.openai.response_body import ResponseBody
from sidecar.server.openai.responses import create_response
from sidecar.server.responses import json_response
from sidecar.server.routing import read_body, takes

router = APIRouter()
_BASE = "/episodes/{episode_id}/v1"


async def _episodes(request: Request) -> Episodes:
    return request.app.state.episodes


async def _episode(request: Request, episode_id: str) -> Episode:
    return request.app.state.episodes.get(episode_id)


TheEpisodes = Annotated[Episodes, Depends(_episodes)]
TheEpisode = Annotated[Episode, Depends(_episode)]


@router.post(OpenEpisode.path(), openapi_extra=takes(OpenEpisode))
async def open_episode(episodes: TheEpisodes, request: Request) -> Response:
    episode_id = await episodes.open(await read_body(request, OpenEpisode))
    return json_response(OpenEpisode.to_body(episode_id))


@router.post(GetEpisode.path(), openapi_extra=takes(GetEpisode))
async def get_episode(episodes: TheEpisodes, request: Request) -> Response:
    call = await read_body(request, GetEpisode)
    return json_response(await episodes.get(call.episode_id).record())


@router.post(CloseEpisode.path(), openapi_extra=takes(CloseEpisode))
async def close_episode(episodes: TheEpisodes, request: Request) -> Response:
    episodes.close((await read_body(request, CloseEpisode)).episode_id)
    return json_response(None)


@router.post(f"{_BASE}/chat/completions", openapi_extra=takes(ChatBody))
async def episode_chat(episode: TheEpisode, request: Request) -> Response:
    result = await episode.chat(await read_body(request, ChatBody))
    return result if isinstance(result, Response) else json_response(result)


@router.post(f"{_BASE}/responses", openapi_extra=takes(ResponseBody))
async def episode_response(episode: TheEpisode, api: TheApi, request: Request) -> Response:
    body = await read_body(request, ResponseBody)
    return await create_response(episode.chat, api.responses, body)


@router.post(f"{_BASE}/messages", openapi_extra=takes(MessagesBody))
async def episode_message(episode: TheEpisode, request: Request) -> Response:
    return await create_message(episode.chat, await read_body(request, MessagesBody))


@router.get(f"{_BASE}/models")
async def episode_models(episode: TheEpisode, api: TheApi) -> Response:
    models = [each for name, each in (await api.models()).items() if name == episode.model_name]
    return json_response({"object": "list", "data": models})


# These sample nothing, and a response's id is a secret too, so an episode has them as they are.
for method, path, endpoint, spec in (
    ("GET", "/responses/{response_id}", openai.retrieve_response, None),
    ("DELETE", "/responses/{response_id}", openai.delete_response, None),
    ("POST", "/messages/count_tokens", anthropic.count_message_tokens, takes(CountBody)),
):
    router.add_api_route(
        _BASE + path, endpoint, methods=[method], dependencies=[Depends(_episode)],
        openapi_extra=spec,
    )  # fmt: skip
