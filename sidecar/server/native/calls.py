"""Routes that generate, score and steer. Most hand their body to the service as it is."""

import asyncio
import time
from pathlib import Path
from typing import Annotated, Any, ClassVar

import msgspec
from fastapi import APIRouter, Response
from msgspec.structs import replace

from sidecar.errors import NotFlushed, RequestError
from sidecar.frontend.scoring import require_task
from sidecar.protocol import control
from sidecar.protocol.generate import Generate
from sidecar.protocol.scoring import Encode, Logprobs, Reward, Score, Values
from sidecar.server.responses import EventStream, json_response
from sidecar.server.routing import add_route
from sidecar.server.service import Service

_FLUSH_RETRY_S = 0.05


class _ScoreOfModel(Score):
    """The body of `/v1/score`, which may also name the model."""

    model: str | None = None


class _GenerateOfModel(Generate):
    """The body of `/generate`, which may also name the model or an adapter, as a router's does."""

    model: str | None = None


class _PatientFlush(control.FlushCache):
    """The body of `/flush_cache`, which may wait some seconds for requests to finish."""

    ALIASES: ClassVar = {"timeout_s": "timeout"}
    IDLE: ClassVar = {"pp_probe": False}

    timeout: Annotated[float, msgspec.Meta(ge=0, le=86_400)] = 0


async def _generate(service: Service, body: _GenerateOfModel) -> Any:
    async with service.models.finding(body.model):
        body.lora_path = service.models.adapter(body.model, body.lora_path)
        if not body.stream:
            return await service.call(body)
        replies = await service.stream(body)
    return EventStream(replies, replies)


async def _classify(service: Service, body: Encode) -> Any:
    """Each reply's `embedding` holds the classifier's logits."""
    require_task(service.files.spec.task, "classify", "classify")
    return await service.call(body)


async def _score(service: Service, body: _ScoreOfModel) -> Response:
    async with service.models.finding(body.model):
        service.models.require_base(body.model)
    return json_response(Score.to_body(await service.call(body)) | {"model": service.model_name})


async def _abort(service: Service, body: control.AbortRequest) -> Response:
    """The header `Sidecar-Aborted` has the number of samples that it ended."""
    return Response(headers={"Sidecar-Aborted": str(await service.call(body))})


async def _flush_cache(service: Service, body: _PatientFlush) -> Response:
    deadline = time.monotonic() + body.timeout
    while True:
        try:
            return Response(await service.call(control.FlushCache()), media_type="text/plain")
        except NotFlushed:
            if time.monotonic() >= deadline:
                raise
        await asyncio.sleep(_FLUSH_RETRY_S)


async def _start_profile(service: Service, body: control.StartProfile) -> None:
    """`output_dir` lies within the server's `profile_dir`."""
    folder = _within(service.options.profile_dir, "profile_dir", body.output_dir, "output_dir")
    await service.call(replace(body, output_dir=folder))


async def _save_draft_head(service: Service, body: control.SaveDraftHead) -> str:
    """`folder` lies within the server's `draft_head_dir`."""
    folder = _within(service.options.draft_head_dir, "draft_head_dir", body.folder, "folder")
    return await service.call(replace(body, folder=folder))


def _within(allowed: str, option: str, given: str, field: str) -> str:
    root = Path(allowed).expanduser().resolve()
    try:
        folder = (root / given).resolve()
        folder.relative_to(root)
    except (OSError, ValueError, RuntimeError):
        raise RequestError(
            f"{field} must lie within the server's {option}, {root}", field
        ) from None
    return str(folder)


router = APIRouter()
add_route(router, _GenerateOfModel, _generate, [Generate.path()], also_put=True)
add_route(router, Encode, also_put=True)
add_route(router, Encode, _classify, ["/classify", "/judge"], also_put=True)
add_route(router, Reward)
add_route(router, Logprobs)
add_route(router, Values)
add_route(router, _ScoreOfModel, _score, [Score.path()])
add_route(router, control.OpenSession)
add_route(router, control.CloseSession)
add_route(router, control.PauseGeneration)
add_route(router, control.ContinueGeneration)
add_route(router, control.AbortRequest, _abort)
add_route(router, _PatientFlush, _flush_cache, [control.FlushCache.path()], also_get=True)
add_route(router, control.ReleaseMemoryOccupation)
add_route(router, control.ResumeMemoryOccupation)
add_route(router, control.StartProfile, _start_profile, also_get=True)
add_route(router, control.StopProfile, also_get=True)
add_route(router, control.TrainDraftHead)
add_route(router, control.SaveDraftHead, _save_draft_head)
