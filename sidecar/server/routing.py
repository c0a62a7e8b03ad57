"""Routes that take a JSON body, which msgspec checks and describes."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Annotated, Any, TypeVar

import msgspec
from fastapi import APIRouter, Depends, Request, Response

from sidecar.errors import RequestError, SidecarError
from sidecar.protocol.call import schema_of
from sidecar.protocol.control import FlushCache, StartProfile, StopProfile
from sidecar.protocol.weights import AdapterCall, CheckWeights, StatusCall, UpdateWeightsFromDisk
from sidecar.server.bodies import parse_body, parse_json, parsed
from sidecar.server.responses import error_reply, json_response
from sidecar.server.service import Service

_Body = TypeVar("_Body", bound=msgspec.Struct)
# SGLang refuses these with 400 whatever the cause.
_REFUSED_WITH_400 = (
    StatusCall | AdapterCall | UpdateWeightsFromDisk | FlushCache | StartProfile | StopProfile
    | CheckWeights
)  # fmt: skip


async def _service(request: Request) -> Service:
    return request.app.state.service


TheService = Annotated[Service, Depends(_service)]


async def read_body(request: Request, kind: type[_Body], reads_url: bool = False) -> _Body:
    """No body at all is an empty object."""

    def parse(data: bytes) -> _Body:
        fields = parse_json(data)
        if reads_url and isinstance(fields, dict):
            fields = _url_fields(request) | fields
        return parse_body(fields, kind)

    return await parsed(await request.body() or b"{}", parse)


def _url_fields(request: Request) -> dict[str, Any]:
    """A query's entries, each as JSON if it is that, and as text if not."""

    def value(text: str) -> Any:
        try:
            return parse_json(text.encode())
        except RequestError:
            return text

    return {name: value(text) for name, text in request.query_params.items()}


def takes(kind: type[msgspec.Struct]) -> dict[str, Any]:
    """The OpenAPI description of a body."""
    schema: Any = schema_of(kind) | {"additionalProperties": False}
    fields, tag = schema["properties"], kind.__struct_config__.tag_field
    fields |= {alias: fields[name] for alias, name in getattr(kind, "ALIASES", {}).items()}
    for name in (tag, "named_tensors"):  # which never stand in a body
        fields.pop(name, None)
    schema["required"] = [name for name in schema["required"] if name != tag]
    return {"requestBody": {"content": {"application/json": {"schema": schema}}}}


def add_route(
    router: APIRouter,
    kind: Any,
    handler: Callable[[Service, Any], Awaitable[Any]] = Service.call,
    paths: Sequence[str] = (),
    also_get: bool = False,
    also_put: bool = False,
) -> None:
    """A route whose body is a `kind`. Without a handler, the service gets it as it is."""

    async def endpoint(request: Request) -> Response:
        body = await read_body(request, kind, reads_url=also_get)
        return await respond(kind, handler(request.app.state.service, body))

    description = None if handler is Service.call else handler.__doc__
    for path in paths or [kind.path()]:
        named: dict[str, Any] = {"name": path.strip("/"), "description": description}
        router.post(path, openapi_extra=takes(kind), **named)(endpoint)
        if also_get:
            router.get(path, **named)(endpoint)
        if also_put:  # as SGLang's is; the schema has it once
            router.put(path, include_in_schema=False)(endpoint)


async def respond(kind: Any, handling: Awaitable[Any]) -> Response:
    """`handling` gives the call's result, or a whole response."""
    try:
        result = await handling
    except SidecarError as problem:
        if not issubclass(kind, _REFUSED_WITH_400):
            raise
        status, body = error_reply(problem)
        if issubclass(kind, AdapterCall):
            body |= {"error_message": body["message"], "loaded_adapters": None}
        return json_response(body, status if status >= 500 else 400)
    return result if isinstance(result, Response) else json_response(kind.to_body(result))
