"""Routes for `sidecar.Router` alone."""

import msgspec
from fastapi import APIRouter, Request, Response

from sidecar.errors import Unavailable
from sidecar.server.responses import json_response
from sidecar.server.routing import TheService, read_body

router = APIRouter(include_in_schema=False)

_SOURCE = ("model_path", "revision", "load_format", "dtype", "quantization", "torchao_config")


@router.get("/replica/status")
async def status(service: TheService) -> Response:
    """It never waits for the worker."""
    if problem := service.worker.death or (service.has_stopped and "the server is stopping"):
        raise Unavailable(problem)
    config = service.config
    return json_response(
        {
            "server_id": service.id,
            "source": {name: getattr(config, name) for name in _SOURCE},
            "stamps": service.stamps,
            "arriving_stamps": service.arriving_stamps,
            "num_unfinished": service.worker.num_unfinished,
            "tp_size": config.tp_size,
            "is_incremental": config.incremental_streaming_output,
        }
    )


class RestampBody(msgspec.Struct):
    old: int
    new: int


@router.post("/replica/restamp")
async def restamp(service: TheService, request: Request) -> Response:
    """Replace the weights' stamp, unless they have changed meanwhile."""
    body = await read_body(request, RestampBody)
    if service.stamps[""] == body.old:
        service.stamps[""] = body.new
    return json_response(None)


class RelabelBody(msgspec.Struct):
    stamp: int
    version: str


@router.post("/replica/relabel")
async def relabel(service: TheService, request: Request) -> Response:
    """Give the weights another version, if they have this stamp."""
    body = await read_body(request, RelabelBody)
    if service.stamps[""] == body.stamp:
        await service.worker.invoke("relabel", body.version)
    return json_response(None)
