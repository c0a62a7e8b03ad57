"""Routes that generate, score and steer. Most hand their body to the service as it is."""

from pathlib import Path
from typing import Any

from fastapi import APIRouter, Response
from msgspec.structs import replace

from sidecar.errors import RequestError
from sidecar.frontend.scoring import require_task
from sidecar.protocol import control
from sidecar.protocol.generate import Generate
from sidecar.protocol.scoring import Encode, Logprobs, Reward, Score, Values
from sidecar.server.responses import EventStream, json_response
from sidecar.server.routing import add_route
from sidecar.server.service import Service


class _ScoreOfModel(Score):
    """The body of `/v1/score`, which may also name the model."""

    model: str | None = None


async def _generate(service: Service, body: Generate) -> Any:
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


async def _flush_cache(service: Service, body: control.FlushCache) -> Response:
    return Response(await service.call(body), media_type="text/plain")


async def _start_profile(service: Service, body: control.StartProfile) -> None:
    """`output_dir` lies within the server's `profile_dir`."""
    root = Path(service.options.profile_dir).expanduser().resolve()
    try:
        folder = (root / body.output_dir).resolve()
        folder.relative_to(root)
    except (OSError, ValueError, RuntimeError):
        raise RequestError(f"output_dir must lie within the server's profile_dir, {root}") from None
    await service.call(replace(body, output_dir=str(folder)))


router = APIRouter()
add_route(router, Generate, _generate)
add_route(router, Encode)
add_route(router, Encode, _classify, ["/classify", "/judge"])
add_route(router, Reward)
add_route(router, Logprobs)
add_route(router, Values)
add_route(router, _ScoreOfModel, _score, [Score.path()])
add_route(router, control.OpenSession)
add_route(router, control.CloseSession)
add_route(router, control.PauseGeneration)
add_route(router, control.ContinueGeneration)
add_route(router, control.AbortRequest, _abort)
add_route(router, control.FlushCache, _flush_cache, also_get=True)
add_route(router, control.ReleaseMemoryOccupation)
add_route(router, control.ResumeMemoryOccupation)
add_route(router, control.StartProfile, _start_profile, also_get=True)
add_route(router, control.StopProfile, also_get=True)
