"""The tensors of a request: safetensors files as its body, or CUDA IPC handles in its JSON."""

import asyncio
import tempfile
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response

from sidecar.errors import RequestError, WeightUpdateError
from sidecar.protocol.call import schema_of
from sidecar.server.access import carries_tensors
from sidecar.server.bodies import parse_body, parse_json
from sidecar.server.native.uploads import save_files
from sidecar.server.routing import TheService, respond, takes
from sidecar.server.service import Service
from sidecar.weights.named_tensors import unchanged_on_error
from sidecar.weights.transfer.bucket import FLATTENED
from sidecar.weights.transfer.payload import Handles, Payload
from sidecar.weights.transfer.serialized import read_serialized


class _Handles(msgspec.Struct):
    """The fields of a JSON body that stand for its call's `named_tensors`."""

    serialized_named_tensors: list[str] | None = None
    cuda_ipc_tensors: Handles | None = None


def add_tensor_route(
    router: APIRouter, kind: Any, handler: Callable[[Service, Any, Payload], Awaitable[Any]]
) -> None:
    """A route for a `TensorCall`."""

    async def handle(service: Service, request: Request) -> Any:
        if not carries_tensors(request.url.path, request.headers):
            call, payload = await asyncio.to_thread(_from_json, await request.body(), kind)
            return await handler(service, call, payload)
        query = request.query_params
        call = _parse_call({name: _from_url(name, query[name], kind()) for name in query}, kind)
        with tempfile.TemporaryDirectory(dir=service.scratch) as folder:
            with unchanged_on_error():
                files = await save_files(request.stream(), Path(folder))
            return await handler(service, call, Payload(files=files))

    async def endpoint(service: TheService, request: Request) -> Response:
        """Takes JSON, or safetensors files with the other fields in the URL."""
        return await respond(kind, handle(service, request))

    binary = {"schema": {"type": "string", "format": "binary"}}
    body = takes(kind, **{"application/octet-stream": binary})
    fields = body["requestBody"]["content"]["application/json"]["schema"]["properties"]
    fields |= schema_of(_Handles)["properties"]
    router.post(kind.path(), name=kind.path().strip("/"), openapi_extra=body)(endpoint)


def _from_json(data: bytes, kind: Any) -> tuple[Any, Payload]:
    fields = parse_json(data or b"{}")
    names = _Handles.__struct_fields__ if isinstance(fields, dict) else ()
    handles = parse_body({name: fields.pop(name, None) for name in names}, _Handles)
    call = _parse_call(fields, kind)
    with unchanged_on_error():
        return call, _payload(handles, is_bucket=fields.get("load_format") == FLATTENED)


def _parse_call(fields: Any, kind: Any) -> Any:
    if (call := parse_body(fields, kind)).named_tensors is not None:
        raise RequestError("tensors come as safetensors or as CUDA IPC handles", "named_tensors")
    return call


def _from_url(name: str, text: str, defaults: Any) -> Any:
    if isinstance(getattr(defaults, name, None), bool):
        return {"true": True, "false": False}.get(text.lower(), text)
    return parse_json(text.encode(), name) if name == "config_dict" else text


def _payload(body: _Handles, is_bucket: bool) -> Payload:
    match body.serialized_named_tensors, body.cuda_ipc_tensors:
        case None, list() as handles:
            return Payload(handles=handles)
        case [text, *_], None:  # one for each rank, and all have the whole tensors
            return read_serialized(text, is_bucket)
    raise WeightUpdateError(
        "pass either cuda_ipc_tensors, or serialized_named_tensors with an entry for each rank"
    )
