"""Routes that update and read the weights, and that load and unload LoRA adapters.

Tensors come as safetensors files in the body, or as CUDA IPC handles in its JSON.
"""

import asyncio
import os
import re
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any, get_args

import msgspec
from fastapi import APIRouter, Request, Response

from sidecar.errors import RequestError, WeightUpdateError
from sidecar.protocol import weights
from sidecar.protocol.call import schema_of
from sidecar.server.access import carries_tensors
from sidecar.server.bodies import parse_body, parse_json
from sidecar.server.native.uploads import save_files
from sidecar.server.routing import TheService, add_route, read_body, respond, takes
from sidecar.server.service import Service
from sidecar.weights.checkpoint.local_copy import pull
from sidecar.weights.named_tensors import unchanged_on_error
from sidecar.weights.transfer.bucket import FLATTENED
from sidecar.weights.transfer.payload import Handles, Payload
from sidecar.weights.transfer.serialized import read_serialized

router = APIRouter()


class _Handles(msgspec.Struct):
    """The fields of a JSON body that stand for its call's `named_tensors`."""

    serialized_named_tensors: list[str] | None = None
    cuda_ipc_tensors: Handles | None = None


def _add_route(kind: Any, path: str) -> None:
    async def endpoint(service: TheService, request: Request) -> Response:
        return await respond(kind, _handle(service, request, kind))

    body = takes(kind)
    if issubclass(kind, weights.TensorCall):
        forms = body["requestBody"]["content"]
        forms["application/json"]["schema"]["properties"] |= schema_of(_Handles)["properties"]
        forms["application/octet-stream"] = {"schema": {"type": "string", "format": "binary"}}
    router.post(path, name=path.strip("/"), openapi_extra=body)(endpoint)


async def _handle(service: Service, request: Request, kind: Any) -> Any:
    header = request.headers.get("sidecar-stamp", "")
    stamp = int(header) if re.fullmatch(r"-?\d{1,18}", header) else None
    if is_upload := carries_tensors(request.url.path, request.headers):
        query = request.query_params
        fields = {name: _from_url(name, query[name], kind()) for name in query}
        call, tensors = _parse_call(fields, kind), None
    elif issubclass(kind, weights.TensorCall):
        call, tensors = await asyncio.to_thread(_from_json, await request.body(), kind)
    else:
        call, tensors = await read_body(request, kind), None
    with service.stamps.expecting(call, stamp), ExitStack() as stored:
        if is_upload:
            folder = stored.enter_context(tempfile.TemporaryDirectory(dir=service.scratch))
            with unchanged_on_error():
                tensors = Payload(files=await save_files(request.stream(), Path(folder)))
        with service.stamps.writing(call, stamp):
            return await _send(service, call, tensors)


async def _send(service: Service, call: Any, tensors: Payload | None) -> Any:
    if not isinstance(call, weights.LoadLoraAdapter | weights.LoadLoraAdapterFromTensors):
        return await service.worker.call(call, tensors)
    try:
        loaded = await service.worker.call(call, tensors)
    except asyncio.CancelledError:
        service.models.reserve(call.lora_name)  # a caller who has left may still have loaded it
        raise
    service.models.reserve(call.lora_name)
    return loaded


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
    return parse_json(text.encode(), name) if name in ("config_dict", "training_steps") else text


def _payload(body: _Handles, is_bucket: bool) -> Payload:
    match body.serialized_named_tensors, body.cuda_ipc_tensors:
        case None, list() as handles:
            return Payload(handles=handles)
        case [text, *_], None:  # one for each rank, and all have the whole tensors
            return read_serialized(text, is_bucket)
    raise WeightUpdateError(
        "pass either cuda_ipc_tensors, or serialized_named_tensors with an entry for each rank"
    )


async def _pull(service: Service, body: weights.PullWeights) -> str:
    """Only files change. `/update_weights_from_disk` then loads them."""
    given = body.local_checkpoint_dir, body.source_dir
    local, source = (Path(os.path.expanduser(each)).absolute() for each in given)
    await asyncio.to_thread(pull, local, source, body.target_version, service.files.checkpoint)
    return f"{local} holds version {body.target_version}"


add_route(router, weights.PullWeights, _pull)
for kind in get_args(weights.WeightCall):
    _add_route(kind, kind.path())
_add_route(weights.UpdateWeightsFromDisk, "/update_weights")
