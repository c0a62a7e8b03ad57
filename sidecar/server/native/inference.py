"""Routes that generate and score, and sessions."""

from typing import Any

from fastapi import APIRouter, Response

from sidecar.frontend.scoring import require_task
from sidecar.protocol.control import CloseSession, OpenSession
from sidecar.protocol.generate import Generate
from sidecar.protocol.scoring import Encode, Logprobs, Reward, Score
from sidecar.server.responses import EventStream, json_response
from sidecar.server.routing import add_route, post
from sidecar.server.service import Service

router = APIRouter()

for kind in (Encode, Reward, Logprobs, OpenSession, CloseSession):
    add_route(router, kind)


@post(router)
async def generate(service: Service, body: Generate) -> Any:
    if not body.stream:
        return await service.call(body)
    replies = await service.stream(body)
    return EventStream(replies, replies)


@post(router, "/classify", "/judge")
async def classify(service: Service, body: Encode) -> Any:
    """Each reply's `embedding` holds the classifier's logits."""
    require_task(service.files.spec.task, "classify", "classify")
    return await service.call(body)


class _ScoreOfModel(Score):
    model: str | None = None


@post(router, Score.path())
async def score(service: Service, body: _ScoreOfModel) -> Response:
    async with service.models.finding(body.model):
        service.models.require_base(body.model)
    return json_response(Score.to_body(await service.call(body)) | {"model": service.model_name})
