"""The FastAPI routes under `/v1`."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any, BinaryIO, Literal

from fastapi import APIRouter, Query, Request, Response
from starlette.datastructures import FormData, UploadFile
from starlette.responses import StreamingResponse

from sidecar.server.openai.api import TheApi
from sidecar.server.openai.batches import BatchBody
from sidecar.server.openai.chat_body import ChatBody
from sidecar.server.openai.completions import CompletionBody
from sidecar.server.openai.embeddings import EmbeddingBody
from sidecar.server.openai.fields import refusal
from sidecar.server.openai.records import find
from sidecar.server.openai.response_body import ResponseBody
from sidecar.server.openai.responses import create_response
from sidecar.server.responses import json_response
from sidecar.server.routing import read_body, takes

router = APIRouter(prefix="/v1")

_CHUNK_BYTES = 2**20
_MAX_FILENAME_LENGTH = 1024
_UPLOAD = {
    "type": "object",
    "properties": {"file": {"type": "string", "format": "binary"}, "purpose": {"enum": ["batch"]}},
    "required": ["file", "purpose"],
    "additionalProperties": False,
}


@router.get("/models")
async def list_models(api: TheApi) -> Response:
    return json_response({"object": "list", "data": [*(await api.models()).values()]})


@router.get("/models/{model:path}")
async def retrieve_model(api: TheApi, model: str) -> Response:
    return json_response(find(await api.models(), "model", model))


@router.post("/completions", openapi_extra=takes(CompletionBody))
@router.post("/chat/completions", openapi_extra=takes(ChatBody))
@router.post("/embeddings", openapi_extra=takes(EmbeddingBody))
async def create(api: TheApi, request: Request) -> Response:
    kind, answer = api.endpoints[request.scope["path"]]
    result = await answer(await read_body(request, kind))
    return result if isinstance(result, Response) else json_response(result)


@router.post("/responses", openapi_extra=takes(ResponseBody))
async def responses(api: TheApi, request: Request) -> Response:
    return await create_response(api.chat, api.responses, await read_body(request, ResponseBody))


@router.get("/responses/{response_id}")
async def retrieve_response(api: TheApi, response_id: str, stream: bool = False) -> Response:
    if stream:
        raise refusal("stream", "a stored response is sent whole")
    return json_response(api.responses.get(response_id))


@router.delete("/responses/{response_id}")
async def delete_response(api: TheApi, response_id: str) -> Response:
    api.responses.delete(response_id)
    return json_response({"id": response_id, "object": "response", "deleted": True})


@router.post(
    "/files",
    openapi_extra={"requestBody": {"content": {"multipart/form-data": {"schema": _UPLOAD}}}},
)
async def create_file(api: TheApi, request: Request) -> Response:
    async with request.form(max_files=1, max_fields=8) as form:
        upload = _upload_in(form)
        file = api.files.begin(upload.filename or "", "batch")
        try:
            while chunk := await upload.read(_CHUNK_BYTES):
                api.files.append(file, chunk)
            if not file.bytes:
                raise refusal("file", "it is empty")
            api.files.publish(file)
        except BaseException:
            api.files.remove(file)
            raise
    return json_response(file)


@router.get("/files")
async def list_files(
    api: TheApi,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 10_000,
    order: Literal["asc", "desc"] = "desc",
    purpose: str | None = None,
) -> Response:
    files = [each for each in api.files.published.values() if purpose in (None, each.purpose)]
    return json_response(_page(files, after, limit, order))


@router.get("/files/{file_id}")
async def retrieve_file(api: TheApi, file_id: str) -> Response:
    return json_response(api.files.get(file_id))


@router.get("/files/{file_id}/content")
async def file_content(api: TheApi, file_id: str) -> Response:
    headers = {"Content-Length": str(api.files.get(file_id).bytes)}
    chunks = _chunks(api.files.open(file_id))
    return StreamingResponse(chunks, headers=headers, media_type="application/octet-stream")


@router.delete("/files/{file_id}")
async def delete_file(api: TheApi, file_id: str) -> Response:
    api.files.remove(api.files.get(file_id))
    return json_response({"id": file_id, "object": "file", "deleted": True})


@router.post("/batches", openapi_extra=takes(BatchBody))
async def create_batch(api: TheApi, request: Request) -> Response:
    return json_response(await api.batches.create(await read_body(request, BatchBody)))


@router.get("/batches")
async def list_batches(
    api: TheApi, after: str | None = None, limit: Annotated[int, Query(ge=1, le=100)] = 20
) -> Response:
    return json_response(_page(api.batches.kept.values(), after, limit, "desc"))


@router.get("/batches/{batch_id}")
async def retrieve_batch(api: TheApi, batch_id: str) -> Response:
    return json_response(api.batches.get(batch_id))


@router.post("/batches/{batch_id}/cancel")
async def cancel_batch(api: TheApi, batch_id: str) -> Response:
    return json_response(api.batches.cancel(batch_id))


def _page(items: Iterable[Any], after: str | None, limit: int, order: str) -> dict[str, Any]:
    """One page of a list. `after` may be gone, as when a client deletes what it lists."""
    is_rising = order == "asc"
    rest = [
        item for item in items if not after or (item.id > after if is_rising else item.id < after)
    ]
    data = sorted(rest, key=lambda item: item.id, reverse=not is_rising)[:limit]
    return {
        "object": "list",
        "data": data,
        "first_id": data[0].id if data else None,
        "last_id": data[-1].id if data else None,
        "has_more": len(rest) > limit,
    }


def _upload_in(form: FormData) -> UploadFile:
    for name in form:
        if name not in ("file", "purpose"):
            raise refusal(name[:100], "it is not supported")
    if not isinstance(upload := form.get("file"), UploadFile):
        raise refusal("file", "send it as a file in multipart/form-data")
    if len(upload.filename or "") > _MAX_FILENAME_LENGTH:
        raise refusal("file", f"its name has more than {_MAX_FILENAME_LENGTH} characters")
    if form.get("purpose") != "batch":
        raise refusal("purpose", "use 'batch'")
    return upload


def _chunks(source: BinaryIO) -> Iterator[bytes]:
    with source:
        while chunk := source.read(_CHUNK_BYTES):
            yield chunk
