"""HTTP calls to one server, on asyncio."""

import asyncio
import os
import secrets
import ssl
import threading
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any

import aiohttp
import msgspec
import yarl

from sidecar.client import codec
from sidecar.client.loop import Work
from sidecar.client.tee import Tee
from sidecar.errors import ConfigError, EngineStateError, Unavailable
from sidecar.protocol.call import Call
from sidecar.protocol.generate import Generate
from sidecar.protocol.weights import TensorCall
from sidecar.server.options import check_api_key

_CONNECT_S = 10
_MAX_LEFT = 400  # which fit in a header; the server has long noticed older ones


class Connection:
    """The `Transport` to one server. Each call has a socket of its own, so loops share nothing.

    A call is encoded before its coroutine starts, so tensors are read on the caller's stream.
    """

    num_servers = 1

    def __init__(
        self,
        url: str,
        api_key: str | None,
        timeout: float | None,
        auth_token: str | None = None,
        verify: str | os.PathLike[str] | None = None,
    ) -> None:
        try:
            parsed = yarl.URL(url)
        except (ValueError, TypeError):
            parsed = yarl.URL()
        if parsed.scheme not in ("http", "https") or not parsed.host:
            raise ConfigError(f"url must look like http://127.0.0.1:30000, not {url!r:.80}")
        if not (timeout is None or (isinstance(timeout, int | float) and timeout > 0)):
            raise ConfigError(f"timeout must be a positive number or None, not {timeout!r:.40}")
        self.url, self.is_closed, self._timeout = url.rstrip("/"), False, timeout
        self._limits = aiohttp.ClientTimeout(
            sock_connect=min(timeout or _CONNECT_S, _CONNECT_S), sock_read=timeout
        )
        self._turns = threading.local()
        self._left: deque[str] = deque(maxlen=_MAX_LEFT)
        self._headers = {"Connection": "close", "Content-Type": "application/json"}
        if api_key is not None:
            check_api_key(api_key)
            self._headers["Authorization"] = f"Bearer {api_key}"
        if auth_token is not None:
            check_api_key(auth_token, "auth_token")
            self._headers |= {"X-API-Key": api_key} if api_key else {}
            self._headers["Authorization"] = f"Bearer {auth_token}"
        if verify is not None and parsed.scheme != "https":
            raise ConfigError(f"verify needs a url with https, not {url!r:.80}")
        self._trusted: ssl.SSLContext | bool = True if verify is None else _authorities(verify)

    def call(self, call: Call[Any], headers: dict[str, str] | None = None) -> Work:
        if isinstance(call, TensorCall):
            return self._send_tensors(call, headers or {})
        return self._exchange(call, codec.as_body(call), headers)

    def events(self, call: Generate) -> AsyncGenerator[Any, None]:
        return self._events(call, codec.as_body(call))

    def close(self) -> None:
        """Refuse later calls."""
        self.is_closed = True

    async def _send_tensors(self, call: TensorCall, headers: dict[str, str]) -> Any:
        tensors, call = call.named_tensors, msgspec.structs.replace(call, named_tensors=None)
        if isinstance(tensors, Tee):
            headers = headers | {"Content-Type": "application/octet-stream"}
            with tensors.reading() as chunks:
                return await self._exchange(call, chunks, headers, codec.as_query(call))
        body = codec.as_body(call, cuda_ipc_tensors=msgspec.to_builtins(tensors.unsent.pop()))
        return await self._exchange(call, body, headers)

    async def _exchange(self, call: Call[Any], *request: Any) -> Any:
        async with self._open(call, *request) as response:
            return codec.result_of(call, response.headers, await response.read())

    async def _events(self, call: Generate, body: bytes | None) -> AsyncGenerator[Any, None]:
        async with self._open(call, body) as response:
            yield None
            async for event in codec.read_events(response.content.iter_any()):
                yield event

    @asynccontextmanager
    async def _open(
        self,
        call: Call[Any],
        body: bytes | AsyncIterator[bytes] | None,
        more_headers: dict[str, str] | None = None,
        query: dict[str, str] | None = None,
    ) -> AsyncGenerator[aiohttp.ClientResponse, None]:
        await self._take_turn()
        with self._calling(call.path()) as headers:
            async with aiohttp.ClientSession(timeout=self._limits, max_field_size=2**16) as session:
                # aiohttp's own limit starts only once the body is sent.
                async with asyncio.timeout(self._timeout) as deadline:
                    response = await session.request(
                        call.METHOD, self.url + call.path(), params=query, allow_redirects=False,
                        data=self._paced(body, deadline) if query is not None else body,
                        headers=headers | (more_headers or {}), ssl=self._trusted,
                    )  # fmt: skip
                async with response:
                    refusal = b"" if response.status == 200 else await response.read()
                    codec.check(response.status, response.headers, refusal)
                    yield response

    async def _paced(self, chunks: Any, deadline: asyncio.Timeout) -> AsyncIterator[bytes]:
        """The time limit is for each chunk's way to the server, and not for making it."""

        def restart(seconds: float | None) -> None:
            with suppress(RuntimeError):  # the server has answered already
                deadline.reschedule(seconds and asyncio.get_running_loop().time() + seconds)

        restart(None)
        async for chunk in chunks:
            restart(self._timeout)
            yield chunk
            restart(None)
        restart(self._timeout)

    async def _take_turn(self) -> None:
        """Of calls that started together, none would be sent until all had connected."""
        loop, turns = asyncio.get_running_loop(), self._turns
        if getattr(turns, "loop", None) is not loop:
            turns.loop, turns.lock = loop, asyncio.Lock()
        async with turns.lock:
            await asyncio.sleep(0)

    @contextmanager
    def _calling(self, path: str) -> Iterator[dict[str, str]]:
        """The headers of a call. They name earlier calls that broke off, which then end first."""
        if self.is_closed:
            raise EngineStateError("the client was shut down")
        what, name, left = f"{path} at {self.url}", secrets.token_hex(8), self._left.copy()
        try:
            yield self._headers | {"Sidecar-Call": name, "Sidecar-Left": " ".join(left)}
        except BaseException as problem:
            self._left.append(name)
            is_slow = not isinstance(problem, aiohttp.ConnectionTimeoutError)
            if isinstance(problem, TimeoutError) and is_slow and self._timeout:
                raise EngineStateError(f"{what} timed out after {self._timeout:g} s") from problem
            if isinstance(problem, aiohttp.ClientError):
                raise Unavailable(f"{what} could not be reached: {problem!r}") from problem
            raise
        for each in left:
            with suppress(ValueError):
                self._left.remove(each)


def _authorities(file: str | os.PathLike[str]) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        context.load_verify_locations(os.path.expanduser(file))
    except (OSError, TypeError, ValueError) as problem:
        raise ConfigError(
            f"verify must be a PEM file of certificates, in ASCII, unlike {file!r:.200}: {problem}"
        ) from None
    return context
