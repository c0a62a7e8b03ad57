"""Who may call the server, and with how many bytes."""

import hmac
import ipaddress
import re
import socket
from typing import get_args

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sidecar.protocol.weights import TensorCall
from sidecar.server.responses import error_response
from sidecar.server.service import Service

_OPEN_PATHS = ("/health", "/health_generate")
_AGENT_PATHS = "/episodes/"  # the secret id that follows is the key, and each route checks it
_TENSOR_PATHS = [each.path() for each in get_args(TensorCall)]


def carries_tensors(path: str, headers: Headers) -> bool:
    media_type = headers.get("content-type", "").partition(";")[0].strip().lower()
    return path in _TENSOR_PATHS and media_type == "application/octet-stream"


class Access:
    """Turns away a request that lacks the key, may come from a web page, or is too large."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._service = app, service
        options = service.options
        names = ("localhost", socket.gethostname(), options.host, *(options.allowed_hosts or ()))
        self._own_names = {_bare_host(each) for each in names}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, limit = Headers(scope=scope), self._service.options.max_body_bytes
        name = "max_body_bytes"
        if carries_tensors(scope["path"], headers):
            name, limit = "more than this model takes", self._service.most_update_bytes
        too_large = HTTPException(413, f"the body has over {limit} bytes ({name})")
        refusal = self._refusal(scope["path"], headers)
        if not refusal and int(headers.get("content-length", 0)) > limit:
            refusal = too_large
        if refusal:
            return await error_response(refusal, scope["path"])(scope, receive, send)
        num_received = 0

        async def receive_within_limit() -> Message:
            nonlocal num_received
            message = await receive()
            num_received += len(message.get("body", b""))
            if num_received > limit:
                raise too_large
            return message

        await self._app(scope, receive_within_limit, send)

    def _refusal(self, path: str, headers: Headers) -> HTTPException | None:
        key = self._service.options.api_key
        if path in _OPEN_PATHS or path.startswith(_AGENT_PATHS):
            return None
        if key is None:
            problem = self._sign_of_a_web_page(headers)
            return HTTPException(403, problem) if problem else None
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        if any(hmac.compare_digest(each.encode(), key.encode()) for each in given):
            return None
        problem = "send the server's api_key after 'Bearer' in Authorization, or in x-api-key"
        return HTTPException(401, problem, {"WWW-Authenticate": "Bearer"})

    def _sign_of_a_web_page(self, headers: Headers) -> str | None:
        """Any page that the user has open could otherwise read or replace the weights."""
        # A link or an image sends no Origin, and some GET routes act.
        if "origin" in headers or headers.get("sec-fetch-site", "none") != "none":
            return (
                "a request with an Origin or Sec-Fetch-Site, as from a web page, needs an api_key"
            )
        # A page can point its own name at this address (DNS rebinding), but not an IP address.
        host = _bare_host(headers.get("host", "localhost"))
        if host in self._own_names or _is_ip_address(host):
            return None
        return (
            f"the Host {host!r:.80} is not this server's; add it to allowed_hosts, or set api_key"
        )


def _bare_host(host: str) -> str:
    return re.sub(r":\d*$", "", host).strip("[]").removesuffix(".").lower()


def _is_ip_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True
