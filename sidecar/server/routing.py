"""Routes that take a JSON body, which msgspec checks and describes."""

import inspect
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, TypeVar, get_type_hints

import msgspec
from fastapi import APIRouter, Depends, Request, Response

from sidecar.errors import EngineStateError, InternalError, Unavailable
from sidecar.server.bodies import parse_body, parse_json, parsed, schema_of
from sidecar.server.responses import error_response, json_response
from sidecar.server.service import Service

_Body = TypeVar("_Body", bound=msgspec.Struct)
_Handler = TypeVar("_Handler", bound=Callable[..., Awaitable[Any]])


async def _service(request: Request) -> Service:
    return request.app.state.service


TheService = Annotated[Service, Depends(_service)]


async def read_body(request: Request, kind: type[_Body]) -> _Body:
    """No body at all is an empty object."""
    data = await request.body() or b"{}"
    return await parsed(data, lambda data: parse_body(parse_json(data), kind))


def takes(kind: type[msgspec.Struct], **other_media_types: Any) -> dict[str, Any]:
    """The OpenAPI description of a body."""
    schema = schema_of(kind) | {"additionalProperties": False}
    return {
        "requestBody": {"content": {"application/json": {"schema": schema}} | other_media_types}
    }


def post(
    router: APIRouter, *paths: str, is_status: bool = False, also_get: bool = False
) -> Callable[[_Handler], _Handler]:
    """For a handler of `(service, body)` that returns a response, or what to send as JSON.

    A route that `is_status` refuses with 400 whatever the cause, as SGLang's does.
    """

    def register(handler: _Handler) -> _Handler:
        kind = get_type_hints(handler)["body"]

        async def endpoint(request: Request) -> Response:
            body = await read_body(request, kind)
            return await respond(handler(request.app.state.service, body), is_status)

        described: dict[str, Any] = {
            "name": handler.__name__,
            "description": inspect.getdoc(handler),
        }
        for path in paths:
            router.post(path, openapi_extra=takes(kind), **described)(endpoint)
            if also_get:
                router.get(path, **described)(endpoint)
        return handler

    return register


async def respond(handling: Awaitable[Any], is_status: bool) -> Response:
    try:
        result = await handling
    except EngineStateError as problem:
        if not is_status or isinstance(problem, InternalError | Unavailable):
            raise
        return error_response(problem, 400)
    return result if isinstance(result, Response) else json_response(result)


class Nothing(msgspec.Struct):
    pass
