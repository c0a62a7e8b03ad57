"""A server in a child process, and its client."""

import os
import subprocess
import weakref
from typing import Any

import msgspec

from sidecar.client.client import Client
from sidecar.distributed.children import start_module
from sidecar.errors import EngineStateError
from sidecar.memory.device import current_gpu
from sidecar.protocol.wire import Outcome
from sidecar.server.options import parse_arguments

_EXIT_S = 15  # beyond the drain


class Runtime(Client):
    """Starts a server on a free loopback port, and waits until it is ready.

    It takes the arguments of the engine, the server and the client. The default GPU is the caller's
    current one. The server ends at `shutdown`, and with this process, however that ends.
    """

    def __init__(
        self,
        model_path: str | os.PathLike[str],
        *,
        timeout: float | None = 3600,
        weights_transport: str = "auto",
        **arguments: Any,
    ) -> None:
        defaults = {"port": 0, "drain_timeout": 0, "parent_pid": os.getpid()}
        given = {name: value for name, value in arguments.items() if value is not None}
        config, options = parse_arguments(defaults | given | {"model_path": model_path})
        if config.device in (None, "cuda") and config.base_gpu_id is None:
            config = msgspec.structs.replace(config, base_gpu_id=current_gpu() or None)
        # The URL is not known yet, and a bad argument should not wait for the model to load.
        super().__init__(
            "http://127.0.0.1", api_key=options.api_key, timeout=timeout,
            weights_transport=weights_transport,
        )  # fmt: skip
        reading, writing = os.pipe()
        with open(reading) as pipe:
            try:
                resolved = msgspec.to_builtins(config) | msgspec.to_builtins(options)
                orders = {"arguments": resolved, "reply_fd": writing}
                server = start_module("sidecar.server.child", orders, [writing])
            finally:
                os.close(writing)
            self.pid = server.pid
            patience = options.drain_timeout + _EXIT_S
            self._stop = weakref.finalize(self._connection, _stop, server, os.getpid(), patience)
            try:
                self._connection.url = _url_from(pipe.readline(), server)
            except BaseException:
                self._stop()
                raise

    def shutdown(self) -> None:
        """Abort unfinished requests, and end the server."""
        super().shutdown()
        self._stop()


def _url_from(line: str, server: subprocess.Popen[bytes]) -> str:
    if not line:
        raise EngineStateError(f"the server ended with status {server.wait()} before it was ready")
    return msgspec.json.decode(line, type=Outcome).read()


def _stop(server: subprocess.Popen[bytes], owner: int, patience: float) -> None:
    if os.getpid() != owner:
        return  # a forked child must not end what its parent is using
    server.terminate()
    try:
        server.wait(patience)
    except subprocess.TimeoutExpired:
        server.kill()
        server.wait()
