"""Routes that load and unload LoRA adapters."""

import asyncio
from collections.abc import Awaitable
from typing import Annotated, Any, ClassVar

import msgspec
from fastapi import APIRouter, Request, Response

from sidecar.errors import RequestError, SidecarError
from sidecar.server.bodies import like
from sidecar.server.native.tensors import Version, WithTensors, received, takes_tensors
from sidecar.server.responses import error_reply, json_response
from sidecar.server.routing import TheService, post
from sidecar.server.service import Service

router = APIRouter()

_Text = Annotated[Any, like(str)]


class DiskBody(msgspec.Struct):
    IDLE: ClassVar = {"lora_id": None}

    lora_name: _Text = None
    lora_path: _Text = None
    pinned: bool = False  # no adapter is ever evicted
    weight_version: Version = None


@post(router, "/load_lora_adapter")
async def load_lora_adapter(service: Service, body: DiskBody) -> Response:
    """`lora_path` is read by the server."""
    return await _result(
        _load(service, "adapter_from_disk", body.lora_name, body.lora_path, body.weight_version)
    )


class TensorsBody(WithTensors):
    IDLE: ClassVar[dict[str, Any]] = {
        "lora_id": None,
        "added_tokens_config": {},
        "expected_checksums": None,
    }

    lora_name: _Text = None
    config_dict: Annotated[Any, like(dict[str, Any])] = None
    pinned: bool = False


@router.post("/load_lora_adapter_from_tensors", openapi_extra=takes_tensors(TensorsBody))
async def load_lora_adapter_from_tensors(service: TheService, request: Request) -> Response:
    """Takes JSON, or safetensors files with the other fields in the URL."""

    async def load() -> Any:
        async with received(service, request, TensorsBody) as (payload, body):
            if body.load_format:
                raise RequestError("an adapter takes no load_format")
            rest = (payload, body.config_dict, body.weight_version)
            return await _load(service, "adapter_from_payload", body.lora_name, *rest)

    return await _result(load())


class UnloadBody(msgspec.Struct):
    IDLE: ClassVar = {"lora_id": None}

    lora_name: _Text = None
    weight_version: Version = None


@post(router, "/unload_lora_adapter")
async def unload_lora_adapter(service: Service, body: UnloadBody) -> Response:
    return await _result(
        service.worker.invoke("unload_adapter", body.lora_name, body.weight_version)
    )


async def _load(service: Service, method: str, name: Any, *arguments: Any) -> Any:
    try:
        loaded = await service.worker.invoke(method, name, *arguments)
    except asyncio.CancelledError:
        service.models.reserve(name)  # a caller who has left may still have loaded it
        raise
    service.models.reserve(name)
    return loaded


async def _result(loading: Awaitable[Any]) -> Response:
    """As SGLang's, which refuses with 400 whatever the cause."""
    try:
        loaded = await loading
    except SidecarError as problem:
        status, body = error_reply(problem)
        body |= {"error_message": body["message"], "loaded_adapters": None}
        return json_response(body, status if status >= 500 else 400)
    return json_response({"success": True, "error_message": None, "loaded_adapters": loaded})
