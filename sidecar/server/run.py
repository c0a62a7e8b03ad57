"""A server's life: bind, start the worker, serve, and drain."""

import gc
import ipaddress
import logging
import resource
import signal
import socket
import sys
import tempfile
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

import msgspec

from sidecar.config import EngineConfig
from sidecar.distributed.children import exit_with
from sidecar.errors import ConfigError
from sidecar.server.draining import DrainingServer
from sidecar.server.options import ServerOptions
from sidecar.server.service import Service
from sidecar.server.worker.link import WorkerLink

_ALLOCATIONS_PER_COLLECTION = 100_000  # or collections take much of the time of a burst
_BACKLOG = 8192
_KEEP_ALIVE_S = 620  # longer than clients and proxies keep a connection, so they close it first


def serve(config: EngineConfig, options: ServerOptions, on_ready: Callable[[str], None]) -> None:
    """It takes over the process until SIGTERM or SIGINT. `on_ready` gets the URL."""
    if options.parent_pid:
        exit_with(options.parent_pid)
    for number in (signal.SIGTERM, signal.SIGINT):  # uvicorn raises them again when it has drained
        signal.signal(number, lambda *_: sys.exit(0))
    logging.basicConfig(format="[sidecar] %(message)s")
    _allow_many_connections()
    with (
        bind(options) as listener,
        tempfile.TemporaryDirectory(prefix="sidecar-", ignore_cleanup_errors=True) as scratch,
        closing(WorkerLink(config, scratch)) as worker,
    ):
        host, port = listener.getsockname()[:2]
        options = msgspec.structs.replace(options, port=port)
        server = DrainingServer(
            Service(config, options, worker, Path(scratch)), log_level=config.log_level,
            backlog=_BACKLOG, timeout_keep_alive=_KEEP_ALIVE_S, proxy_headers=False,
        )  # fmt: skip
        try:
            listener.listen(_BACKLOG)
        except OSError as problem:
            raise _cannot_listen(options, problem) from None
        gc.freeze()
        gc.set_threshold(_ALLOCATIONS_PER_COLLECTION, 1, 1)
        on_ready(_url(host, port))
        server.run([listener])


def bind(options: ServerOptions) -> socket.socket:
    """Before the model loads, so that a taken port is told of at once."""
    try:
        found = socket.getaddrinfo(options.host.strip("[]"), options.port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = found[0]
        is_guarded = options.api_key or ipaddress.ip_address(address[0]).is_loopback
        if not (is_guarded or options.trusted_network):
            raise ConfigError(
                f"whoever reaches host {options.host!r} could read and replace the weights; set "
                "api_key (--api-key), or trusted_network (--trusted-network) if all there may"
            )
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as problem:
        raise _cannot_listen(options, problem) from None
    return listener


def _cannot_listen(options: ServerOptions, problem: Exception) -> ConfigError:
    return ConfigError(f"cannot listen on host {options.host!r}, port {options.port}: {problem}")


def _url(host: str, port: int) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _allow_many_connections() -> None:
    """The usual limit of 1,024 open files is below a rollout's number of requests."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
