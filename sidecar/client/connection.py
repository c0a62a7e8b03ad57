"""HTTP calls that raise the engine's errors and repeat its warnings."""

import functools
import json
import os
from collections.abc import AsyncGenerator, Generator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from typing import Any

import httpx
import msgspec
import torch

from sidecar.errors import ConfigError, EngineStateError, RequestError, error_named
from sidecar.notices import warn
from sidecar.replies import restore_tuples
from sidecar.server.options import check_api_key

_CONNECT_S = 10
_DATA, _WARNINGS, _END = b"data: ", b": warnings ", b"data: [DONE]"


class Connection:
    """Each call has a socket of its own, so threads, event loops and forks share nothing."""

    def __init__(self, url: str, api_key: str | None, timeout: float | None) -> None:
        try:
            parsed = httpx.URL(url)
        except (httpx.InvalidURL, TypeError):
            parsed = httpx.URL()
        if parsed.scheme not in ("http", "https") or not parsed.host:
            raise ConfigError(f"url must look like http://127.0.0.1:30000, not {url!r:.80}")
        if not (timeout is None or (isinstance(timeout, int | float) and timeout > 0)):
            raise ConfigError(f"timeout must be a positive number or None, not {timeout!r:.40}")
        self.url, self.is_closed, self._timeout = url.rstrip("/"), False, timeout
        self._headers = {"Connection": "close"}
        if api_key is not None:
            check_api_key(api_key)
            self._headers["Authorization"] = f"Bearer {api_key}"

    def get(self, path: str) -> Any:
        return _decode(self.exchange(self._request("GET", path)).content)

    def post(self, path: str, **fields: Any) -> Any:
        return _decode(self.exchange(self.json_request(path, fields)).content)

    def upload(self, path: str, chunks: Iterator[bytes], query: dict[str, Any]) -> Any:
        given = {name: value for name, value in query.items() if value is not None}
        request = self._request(
            "POST", path, "application/octet-stream", content=chunks, params=given
        )
        return _decode(self.exchange(request).content)

    async def async_post(self, path: str, **fields: Any) -> Any:
        async with self._async_open(self.json_request(path, fields)) as response:
            return _decode(await response.aread())

    def events(self, path: str, **fields: Any) -> Generator[Any, None, None]:
        """It yields None once the server has taken the request."""
        with self._open(self.json_request(path, fields)) as response:
            yield None
            events = _Events()
            for chunk in response.iter_bytes():
                yield from events.feed(chunk)
            events.require_end()

    async def async_events(self, path: str, **fields: Any) -> AsyncGenerator[Any, None]:
        async with self._async_open(self.json_request(path, fields)) as response:
            yield None
            events = _Events()
            async for chunk in response.aiter_bytes():
                for event in events.feed(chunk):
                    yield event
            events.require_end()

    def json_request(self, path: str, fields: Mapping[str, Any]) -> httpx.Request:
        parts = [f"{json.dumps(name)}:{_as_json(name, value)}" for name, value in fields.items()]
        return self._request("POST", path, "application/json", content=f"{{{','.join(parts)}}}")

    def exchange(self, request: httpx.Request) -> httpx.Response:
        with self._open(request) as response:
            response.read()
            return response

    def _request(self, method: str, path: str, media_type: str = "", **parts: Any) -> httpx.Request:
        if self.is_closed:
            raise EngineStateError("the client was shut down")
        timeout = httpx.Timeout(self._timeout, connect=min(self._timeout or _CONNECT_S, _CONNECT_S))
        headers = self._headers | ({"Content-Type": media_type} if media_type else {})
        extensions = {"timeout": timeout.as_dict()}
        return httpx.Request(
            method, self.url + path, headers=headers, extensions=extensions, **parts
        )

    @functools.cached_property
    def _certificates(self) -> Any:
        return httpx.create_ssl_context()  # slow, so it is made once

    @contextmanager
    def _open(self, request: httpx.Request) -> Iterator[httpx.Response]:
        with self._naming_faults(request), httpx.HTTPTransport(self._certificates) as transport:
            response = transport.handle_request(request)
            _check(response, b"" if response.is_success else response.read())
            yield response

    @asynccontextmanager
    async def _async_open(self, request: httpx.Request) -> AsyncGenerator[httpx.Response, None]:
        with self._naming_faults(request):
            async with httpx.AsyncHTTPTransport(self._certificates) as transport:
                response = await transport.handle_async_request(request)
                _check(response, b"" if response.is_success else await response.aread())
                yield response

    @contextmanager
    def _naming_faults(self, request: httpx.Request) -> Iterator[None]:
        try:
            yield
        except httpx.TransportError as problem:
            what = f"{request.url.path} at {self.url}"
            if isinstance(problem, httpx.ReadTimeout | httpx.WriteTimeout):
                raise EngineStateError(f"{what} timed out after {self._timeout:g} s") from problem
            raise EngineStateError(f"{what} could not be reached: {problem!r}") from problem


class _Events:
    """Splits at newlines alone: httpx would also split a text at U+2028."""

    def __init__(self) -> None:
        self._rest, self._has_ended = bytearray(), False

    def feed(self, chunk: bytes) -> Iterator[Any]:
        self._rest += chunk
        if b"\n" not in chunk:
            return
        *lines, self._rest = self._rest.split(b"\n")
        for line in lines:
            if line == _END:
                self._has_ended = True
            elif line.startswith(_WARNINGS):
                _repeat_warnings(line.removeprefix(_WARNINGS))
            elif line.startswith(_DATA):
                if error := (event := _decode(line.removeprefix(_DATA))).get("error"):
                    raise error_named(error["type"], error["message"])
                yield event

    def require_end(self) -> None:
        if not self._has_ended:
            raise EngineStateError("the server's stream broke off")


def _decode(data: bytes | bytearray) -> Any:
    try:
        content = msgspec.json.decode(data)
    except msgspec.DecodeError:
        raise EngineStateError(f"the server did not answer in JSON: {data[:200]!r}") from None
    for reply in content if isinstance(content, list) else [content]:
        if isinstance(reply, dict) and "output_ids" in reply:
            restore_tuples(reply)
    return content


def _check(response: httpx.Response, refusal: bytes) -> None:
    _repeat_warnings(response.headers.get("sidecar-warnings", "[]"))
    if response.is_success:
        return
    try:
        error = json.loads(refusal)["error"]
        kind, message = error["type"], error["message"]
    except (ValueError, KeyError, TypeError):
        kind, message = "", f"HTTP {response.status_code}: {refusal[:200]!r}"
    raise error_named(kind, message)


def _repeat_warnings(listed: str | bytearray) -> None:
    for message in json.loads(listed):
        warn(message)


def _as_json(name: str, value: Any) -> str:
    try:
        return json.dumps(
            _with_plain_keys(value) if name == "sampling_params" else value,
            default=_as_builtin,
            separators=(",", ":"),
        )
    except (TypeError, ValueError, RecursionError) as problem:
        raise RequestError(f"{name} cannot be sent as JSON: {problem}") from None


def _with_plain_keys(params: Any) -> Any:
    """`logit_bias` may be keyed by numpy's or torch's integers."""
    if isinstance(params, list | tuple):
        return [*map(_with_plain_keys, params)]
    if isinstance(params, Mapping) and isinstance(bias := params.get("logit_bias"), Mapping):
        keys = [key.tolist() if hasattr(key, "tolist") else key for key in bias]
        return {**params, "logit_bias": dict(zip(keys, bias.values(), strict=True))}
    return params


def _as_builtin(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, torch.dtype):
        return str(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, set | frozenset | range):
        return list(value)
    if callable(value):
        raise TypeError("a server runs only what custom_logit_processors names at its start")
    raise TypeError(f"it holds a {type(value).__name__}")
