"""Routes for `sidecar.Router` alone."""

from fastapi import APIRouter, Response

from sidecar.errors import Unavailable
from sidecar.protocol.replicas import WEIGHTS, GetReplicaStatus, Relabel, ReplicaStatus, Restamp
from sidecar.server.responses import json_response
from sidecar.server.routing import TheService, add_route
from sidecar.server.service import Service

router = APIRouter(include_in_schema=False)

_SOURCE = ("model_path", "revision", "load_format", "dtype", "quantization", "torchao_config")


@router.get(GetReplicaStatus.path())
async def status(service: TheService) -> Response:
    """It never waits for the worker."""
    if problem := service.worker.death or (service.has_stopped and "the server is stopping"):
        raise Unavailable(problem)
    config = service.config
    status = ReplicaStatus(
        service.id, {name: getattr(config, name) for name in _SOURCE}, service.stamps.held,
        service.stamps.arriving, service.worker.num_unfinished, config.tp_size,
        config.incremental_streaming_output,
    )  # fmt: skip
    return json_response(status)


async def _restamp(service: Service, body: Restamp) -> None:
    if service.stamps.held[WEIGHTS] == body.old:
        service.stamps.held[WEIGHTS] = body.new


async def _relabel(service: Service, body: Relabel) -> None:
    if service.stamps.held[WEIGHTS] == body.stamp:
        await service.call(body)


add_route(router, Restamp, _restamp)
add_route(router, Relabel, _relabel)
