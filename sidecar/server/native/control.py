"""Routes that pause, abort, flush, hand memory over, and profile."""

from pathlib import Path

from fastapi import APIRouter, Response
from msgspec.structs import replace

from sidecar.errors import RequestError
from sidecar.protocol import control
from sidecar.server.routing import add_route, post
from sidecar.server.service import Service

router = APIRouter()

add_route(router, control.PauseGeneration)
add_route(router, control.ContinueGeneration)
add_route(router, control.ReleaseMemoryOccupation)
add_route(router, control.ResumeMemoryOccupation)
add_route(router, control.StopProfile, also_get=True)


@post(router)
async def abort_request(service: Service, body: control.AbortRequest) -> Response:
    """The header `Sidecar-Aborted` has the number of samples that it ended."""
    return Response(headers={"Sidecar-Aborted": str(await service.call(body))})


@post(router, also_get=True)
async def flush_cache(service: Service, body: control.FlushCache) -> Response:
    return Response(await service.call(body), media_type="text/plain")


@post(router, also_get=True)
async def start_profile(service: Service, body: control.StartProfile) -> None:
    """`output_dir` lies within the server's `profile_dir`."""
    root = Path(service.options.profile_dir).expanduser().resolve()
    try:
        folder = (root / body.output_dir).resolve()
        folder.relative_to(root)
    except (OSError, ValueError, RuntimeError):
        raise RequestError(f"output_dir must lie within the server's profile_dir, {root}") from None
    await service.call(replace(body, output_dir=str(folder)))
