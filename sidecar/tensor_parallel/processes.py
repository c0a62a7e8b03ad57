"""The ranks that an engine starts for itself: a process each, on this machine and on others."""

import os
import secrets
import subprocess
import time
from contextlib import suppress

import torch

from sidecar.config import EngineConfig
from sidecar.distributed.addresses import host_to_bind
from sidecar.distributed.children import describe_end, start_module
from sidecar.distributed.links import Links
from sidecar.distributed.sockets import Address, accept_ranks, listen
from sidecar.errors import ConfigError, EngineStateError
from sidecar.runner.resolve import choose_device

_KEY_VARIABLE = "SIDECAR_DIST_KEY"  # not an argument, as those are shown and logged
_MIN_KEY_LENGTH = 16
_POLL_S = 0.2
_LAST_WORDS_S = 1


class RankProcesses:
    """This machine's ranks, apart from rank 0."""

    def __init__(self, config: EngineConfig, address: Address, key: str) -> None:
        count, device = config.tp_size // config.nnodes, choose_device(config)
        if device.type == "cuda" and device.index + count > torch.cuda.device_count():
            raise ConfigError(
                f"tp_size={config.tp_size} needs {count} GPUs from GPU {device.index} on, and "
                f"torch finds {torch.cuda.device_count()}"
            )
        shared = {
            "address": address, "key": key, "size": config.tp_size, "parent": os.getpid(),
            "timeout": config.dist_timeout, "threads": max(torch.get_num_threads() // count, 1),
        }  # fmt: skip
        self._children: dict[int, subprocess.Popen[bytes]] = {}
        for place in range(config.node_rank == 0, count):
            rank = config.node_rank * count + place
            own = f"cuda:{device.index + place}" if device.type == "cuda" else "cpu"
            orders = shared | {"rank": rank, "device": own}
            self._children[rank] = start_module("sidecar.tensor_parallel.rank_main", orders)

    def how_it_ended(self, rank: int) -> str | None:
        with suppress(KeyError, subprocess.TimeoutExpired):
            return f"its process ended {describe_end(self._children[rank].wait(_LAST_WORDS_S))}"
        return None

    def require_none_failed(self) -> None:
        for rank, child in self._children.items():
            if status := child.poll():
                raise EngineStateError(
                    f"rank {rank} ended {describe_end(status)}; it wrote why to standard error"
                )

    def wait(self) -> None:
        while any(child.poll() is None for child in self._children.values()):
            self.require_none_failed()
            time.sleep(_POLL_S)
        self.require_none_failed()

    def end(self) -> None:
        for child in self._children.values():
            child.kill()
        for child in self._children.values():
            child.wait()


def start_ranks(config: EngineConfig) -> tuple[Links, RankProcesses]:
    """On the first machine. It waits for the ranks of all."""
    is_spread = config.nnodes > 1
    key = _shared_key() if is_spread else secrets.token_hex()
    host, port = config.init_address if is_spread else ("127.0.0.1", 0)
    with listen((host_to_bind(host), port)) as listener:
        processes = RankProcesses(config, (host, listener.getsockname()[1]), key)
        try:
            size, timeout = config.tp_size, config.dist_timeout
            wires = accept_ranks(listener, key, size, timeout, processes.require_none_failed)
        except BaseException:
            processes.end()
            raise
    return Links(0, size, wires, timeout, processes.how_it_ended), processes


def serve_as_other_node(config: EngineConfig) -> None:
    """It returns when the first machine's engine is shut down."""
    processes = RankProcesses(config, config.init_address, _shared_key())
    try:
        processes.wait()
    finally:
        processes.end()


def _shared_key() -> str:
    if len(key := os.environ.get(_KEY_VARIABLE, "")) < _MIN_KEY_LENGTH:
        raise ConfigError(
            f"with nnodes, set {_KEY_VARIABLE} on every machine to one secret of at least "
            f"{_MIN_KEY_LENGTH} characters"
        )
    return key
