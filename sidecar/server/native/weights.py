"""Routes that update and read the weights."""

from typing import Annotated, Any, ClassVar, Literal

import msgspec
from fastapi import APIRouter, Request, Response

from sidecar.errors import RequestError
from sidecar.server.bodies import like
from sidecar.server.native.tensors import Version, WithTensors, received, takes_tensors
from sidecar.server.routing import TheService, post, respond
from sidecar.server.service import Service

router = APIRouter()

_GROUP = "weight_update_group"


class _UpdateBody(msgspec.Struct, kw_only=True):
    IDLE: ClassVar = {"abort_all_requests": False}

    load_format: str | None = None
    flush_cache: bool = True  # old KV is never hit, whatever it says
    weight_version: Version = None


class TensorsBody(WithTensors):
    IDLE: ClassVar = _UpdateBody.IDLE

    flush_cache: bool = True
    partial: bool = False
    merged_adapter: bool = False  # so that no loaded adapter is applied on top of it


@router.post("/update_weights_from_tensor", openapi_extra=takes_tensors(TensorsBody))
async def update_weights_from_tensor(service: TheService, request: Request) -> Response:
    """Takes JSON, or safetensors files with `weight_version` and `partial` in the URL."""

    async def update() -> Any:
        async with received(service, request, TensorsBody) as (payload, body):
            options = (body.load_format, body.partial, body.weight_version, body.merged_adapter)
            return _status(await service.worker.invoke("update", payload, *options))

    return await respond(update(), is_status=True)


@router.post("/verify_weights", openapi_extra=takes_tensors(TensorsBody))
async def verify_weights(service: TheService, request: Request) -> list[str]:
    """The names of the tensors that differ from the engine's. Nothing is written."""
    async with received(service, request, TensorsBody) as (payload, body):
        if body.load_format:
            raise RequestError("verify_weights takes no load_format")
        return await service.worker.invoke("differing", payload)


@router.post("/update_draft_weights", openapi_extra=takes_tensors(WithTensors))
async def update_draft_weights(service: TheService, request: Request) -> Response:
    """Tensors of the EAGLE head."""

    async def update() -> Any:
        async with received(service, request, WithTensors) as (payload, body):
            if body.load_format or body.weight_version is not None:
                raise RequestError("a draft head has no load_format and no weight_version")
            return _status(await service.worker.invoke("update_draft", payload))

    return await respond(update(), is_status=True)


class DiskBody(_UpdateBody):
    model_path: Annotated[Any, like(str)] = None


@post(router, "/update_weights_from_disk", "/update_weights", is_status=True)
async def update_weights_from_disk(service: Service, body: DiskBody) -> Any:
    message, num_waiting = await service.worker.invoke(
        "update_from_disk", body.model_path, body.load_format, body.weight_version
    )
    return _status(message) | {"num_paused_requests": num_waiting}


class JoinBody(msgspec.Struct):
    master_address: str
    master_port: int
    rank_offset: int
    world_size: int
    group_name: str = _GROUP
    backend: Annotated[Any, like(Literal["nccl", "gloo"])] = "nccl"
    timeout: float = 600


@post(router, "/init_weights_update_group", is_status=True)
async def init_weights_update_group(service: Service, body: JoinBody) -> Any:
    return _status(await service.worker.invoke("join_group", body))


class DistributedBody(_UpdateBody):
    names: list[str]
    dtypes: list[str]
    shapes: list[list[int]]
    group_name: str = _GROUP
    partial: bool = False


@post(router, "/update_weights_from_distributed", is_status=True)
async def update_weights_from_distributed(service: Service, body: DistributedBody) -> Any:
    announcement = (body.names, body.dtypes, body.shapes)
    options = (body.group_name, body.load_format, body.partial, body.weight_version)
    return _status(await service.worker.invoke("update_from_peer", announcement, *options))


class LeaveBody(msgspec.Struct):
    group_name: str = _GROUP


@post(router, "/destroy_weights_update_group", is_status=True)
async def destroy_weights_update_group(service: Service, body: LeaveBody) -> Any:
    return _status(await service.worker.invoke("leave_group", body.group_name))


class BeginBody(msgspec.Struct):
    selector: str = "all"


@post(router, "/begin_weight_update", is_status=True)
async def begin_weight_update(service: Service, body: BeginBody) -> Any:
    return _status(await service.worker.invoke("begin_update", body.selector))


class EndBody(msgspec.Struct):
    partial: bool = False


@post(router, "/end_weight_update", is_status=True)
async def end_weight_update(service: Service, body: EndBody) -> Any:
    return _status(await service.worker.invoke("end_update", body.partial))


class RowsBody(msgspec.Struct):
    name: str
    truncate_size: int = 100


@post(router, "/get_weights_by_name")
async def get_weights_by_name(service: Service, body: RowsBody) -> Any:
    """A tensor's first rows, or null if the engine has no such tensor."""
    return await service.worker.invoke("first_rows", body.name, body.truncate_size)


def _status(message: str) -> dict[str, Any]:
    return {"success": True, "message": message}
