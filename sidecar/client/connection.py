"""HTTP calls to one server, blocking or on asyncio."""

import asyncio
import functools
import secrets
import threading
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Generator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any

import aiohttp
import httpx

from sidecar.client.codec import Events, as_json, check, decode, encode
from sidecar.errors import ConfigError, EngineStateError, Unavailable
from sidecar.server.options import check_api_key

_CONNECT_S = 10
_MAX_LEFT = 400  # which fit in a header; the server has long noticed older ones
_TIMEOUTS = (httpx.ReadTimeout, httpx.WriteTimeout, aiohttp.SocketTimeoutError)
_JSON, _BYTES = "application/json", "application/octet-stream"


class Connection:
    """Each call has a socket of its own, so threads, event loops and forks share nothing.

    On asyncio it uses aiohttp, which sends a rollout's requests in half of httpx's time.
    """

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
        self._connect_s = min(timeout or _CONNECT_S, _CONNECT_S)
        self._turns = threading.local()
        self._left: deque[str] = deque(maxlen=_MAX_LEFT)
        self._headers = {"Connection": "close"}
        if api_key is not None:
            check_api_key(api_key)
            self._headers["Authorization"] = f"Bearer {api_key}"

    def get(self, path: str) -> Any:
        with self._open("GET", path) as response:
            return decode(response.read())

    def post(self, path: str, **fields: Any) -> Any:
        return decode(self.post_for_response(path, **fields).content)

    def post_for_response(self, path: str, **fields: Any) -> httpx.Response:
        with self._open("POST", path, content=encode(fields)) as response:
            response.read()
            return response

    def abort(self, **fields: Any) -> int:
        return int(self.post_for_response("/abort_request", **fields).headers["sidecar-aborted"])

    def flush(self) -> str:
        return self.post_for_response("/flush_cache").text

    def upload(self, path: str, chunks: Iterator[bytes], query: dict[str, Any]) -> Any:
        with self._open("POST", path, _BYTES, content=chunks, params=_as_query(query)) as response:
            return decode(response.read())

    def events(self, path: str, **fields: Any) -> Generator[Any, None, None]:
        """It yields None once the server has taken the request."""
        with self._open("POST", path, content=encode(fields)) as response:
            yield None
            events = Events()
            for chunk in response.iter_bytes():
                yield from events.feed(chunk)
            events.require_end()

    async def async_post(self, path: str, **fields: Any) -> Any:
        return await self.async_send(path, fields, {})

    async def async_get(self, path: str) -> Any:
        async with self._async_open(path, None) as response:
            return decode(await response.read())

    async def async_send(
        self, path: str, fields: Mapping[str, Any], headers: dict[str, str]
    ) -> Any:
        async with self._async_open(path, encode(fields), headers) as response:
            return decode(await response.read())

    async def async_upload(
        self,
        path: str,
        chunks: AsyncIterator[bytes],
        query: dict[str, Any],
        headers: dict[str, str],
    ) -> Any:
        headers = headers | {"Content-Type": _BYTES}
        async with self._async_open(path, chunks, headers, _as_query(query)) as response:
            return decode(await response.read())

    async def async_abort(self, **fields: Any) -> int:
        async with self._async_open("/abort_request", encode(fields)) as response:
            return int(response.headers["sidecar-aborted"])

    async def async_flush(self) -> str:
        async with self._async_open("/flush_cache", b"") as response:
            return await response.text()

    async def async_events(self, path: str, **fields: Any) -> AsyncGenerator[Any, None]:
        async with self._async_open(path, encode(fields)) as response:
            yield None
            events = Events()
            async for chunk in response.content.iter_any():
                for event in events.feed(chunk):
                    yield event
            events.require_end()

    @functools.cached_property
    def _certificates(self) -> Any:
        return httpx.create_ssl_context()  # slow, so it is made once

    @contextmanager
    def _open(
        self, method: str, path: str, media_type: str = _JSON, **parts: Any
    ) -> Iterator[httpx.Response]:
        limits = {"timeout": httpx.Timeout(self._timeout, connect=self._connect_s).as_dict()}
        with (
            self._calling(path, media_type) as headers,
            httpx.HTTPTransport(self._certificates) as transport,
        ):
            request = httpx.Request(
                method, self.url + path, headers=headers, extensions=limits, **parts
            )
            response = transport.handle_request(request)
            status = response.status_code
            check(status, response.headers, b"" if status == 200 else response.read())
            yield response

    @asynccontextmanager
    async def _async_open(
        self,
        path: str,
        body: bytes | AsyncIterator[bytes] | None,
        more_headers: dict[str, str] | None = None,
        query: dict[str, str] | None = None,
    ) -> AsyncGenerator[aiohttp.ClientResponse, None]:
        await self._take_turn()
        limits = aiohttp.ClientTimeout(sock_connect=self._connect_s, sock_read=self._timeout)
        with self._calling(path, _JSON) as headers:
            async with (
                aiohttp.ClientSession(timeout=limits, max_field_size=2**16) as session,
                session.request(
                    "GET" if body is None else "POST",
                    self.url + path,
                    data=body,
                    params=query,
                    headers=headers | (more_headers or {}),
                    allow_redirects=False,
                ) as response,
            ):
                status = response.status
                check(status, response.headers, b"" if status == 200 else await response.read())
                yield response

    async def _take_turn(self) -> None:
        """Of calls that started together, none would be sent until all had connected."""
        loop, turns = asyncio.get_running_loop(), self._turns
        if getattr(turns, "loop", None) is not loop:
            turns.loop, turns.lock = loop, asyncio.Lock()
        async with turns.lock:
            await asyncio.sleep(0)

    @contextmanager
    def _calling(self, path: str, media_type: str) -> Iterator[dict[str, str]]:
        """The headers of a call. They name earlier calls that broke off, which then end first."""
        if self.is_closed:
            raise EngineStateError("the client was shut down")
        what, name, left = f"{path} at {self.url}", secrets.token_hex(8), self._left.copy()
        headers = {"Content-Type": media_type, "Sidecar-Call": name, "Sidecar-Left": " ".join(left)}
        try:
            yield self._headers | headers
        except BaseException as problem:
            self._left.append(name)
            if isinstance(problem, _TIMEOUTS):
                raise EngineStateError(f"{what} timed out after {self._timeout:g} s") from problem
            if isinstance(problem, httpx.TransportError | aiohttp.ClientError):
                raise Unavailable(f"{what} could not be reached: {problem!r}") from problem
            raise
        for each in left:
            with suppress(ValueError):
                self._left.remove(each)


def _as_query(fields: dict[str, Any]) -> dict[str, str]:
    return {
        name: value if isinstance(value, str) else as_json(name, value)
        for name, value in fields.items()
        if value is not None
    }
