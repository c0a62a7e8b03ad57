"""The tensors of a request: safetensors files as its body, or CUDA IPC handles in its JSON."""

import asyncio
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
from fastapi import Request

from sidecar.errors import WeightUpdateError
from sidecar.server.access import carries_tensors
from sidecar.server.bodies import parse_body, parse_json
from sidecar.server.native.uploads import save_files
from sidecar.server.routing import read_body, takes
from sidecar.server.service import Service
from sidecar.weights.named_tensors import unchanged_on_error
from sidecar.weights.transfer.bucket import FLATTENED
from sidecar.weights.transfer.payload import Handles, Payload
from sidecar.weights.transfer.serialized import read_serialized

Version = Annotated[str, msgspec.Meta(max_length=256)] | Annotated[int, msgspec.Meta(ge=0)] | None


class WithTensors(msgspec.Struct, kw_only=True):
    serialized_named_tensors: list[str] | None = None
    cuda_ipc_tensors: Handles | None = None
    load_format: str | None = None
    weight_version: Version = None


_Body = TypeVar("_Body", bound=WithTensors)


def takes_tensors(kind: type[WithTensors]) -> dict[str, Any]:
    binary = {"schema": {"type": "string", "format": "binary"}}
    return takes(kind, **{"application/octet-stream": binary})


@asynccontextmanager
async def received(
    service: Service, request: Request, kind: type[_Body]
) -> AsyncIterator[tuple[Payload, _Body]]:
    if not carries_tensors(request.url.path, request.headers):
        body = await read_body(request, kind)
        with unchanged_on_error():
            payload = await asyncio.to_thread(_handles, body)
        yield payload, body
        return
    query = request.query_params
    body = parse_body({name: _from_url(name, query[name]) for name in query}, kind)
    with tempfile.TemporaryDirectory(dir=service.scratch) as folder:
        with unchanged_on_error():
            files = await save_files(request.stream(), Path(folder))
        yield Payload(files=files), body


def _from_url(name: str, text: str) -> Any:
    if name in ("partial", "pinned", "merged_adapter"):
        return {"true": True, "false": False}.get(text.lower(), text)
    return parse_json(text.encode(), name) if name == "config_dict" else text


def _handles(body: WithTensors) -> Payload:
    match body.serialized_named_tensors, body.cuda_ipc_tensors:
        case None, list() as handles:
            return Payload(handles=handles)
        case [text, *_], None:  # one for each rank, and all have the whole tensors
            return read_serialized(text, is_bucket=body.load_format == FLATTENED)
    raise WeightUpdateError(
        "pass either cuda_ipc_tensors, or serialized_named_tensors with an entry for each rank"
    )
