"""The ranks that an engine starts for itself: a process each, on this machine and on others."""

import os
import secrets
import subprocess
import time
from contextlib import ExitStack, suppress

import torch

from sidecar.config import EngineConfig
from sidecar.distributed.addresses import host_to_bind
from sidecar.distributed.children import describe_end, start_module
from sidecar.distributed.links import Links
from sidecar.distributed.transport import LeaderSocket, Rendezvous
from sidecar.errors import ConfigError, EngineStateError
from sidecar.runner.resolve import choose_device

_KEY_VARIABLE = "SIDECAR_DIST_KEY"  # not an argument, as those are shown and logged
_MIN_KEY_LENGTH = 16
_POLL_S = 0.2
_LAST_WORDS_S = 1


class RankProcesses:
    """Starts and ends the processes of this machine's ranks, apart from rank 0."""

    def __init__(self, config: EngineConfig, rendezvous: Rendezvous) -> None:
        count, device = config.tp_size // config.nnodes, choose_device(config)
        if device.type == "cuda" and device.index + count > torch.cuda.device_count():
            raise ConfigError(
                f"tp_size={config.tp_size} needs {count} GPUs from GPU {device.index} on, and "
                f"torch finds {torch.cuda.device_count()}"
            )
        shared = {
            "rendezvous": rendezvous, "size": config.tp_size, "parent": os.getpid(),
            "timeout": config.dist_timeout, "threads": max(torch.get_num_threads() // count, 1),
        }  # fmt: skip
        self._children: dict[int, subprocess.Popen[bytes]] = {}
        for local_rank in range(config.node_rank == 0, count):
            rank = config.node_rank * count + local_rank
            own = f"cuda:{device.index + local_rank}" if device.type == "cuda" else "cpu"
            arguments = shared | {"rank": rank, "device": own}
            self._children[rank] = start_module("sidecar.tensor_parallel.rank_main", arguments)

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


def start_ranks(config: EngineConfig) -> Links:
    """On the first machine, start its ranks, and wait until those of all machines have joined."""
    if config.nnodes > 1:
        rendezvous = _across_machines(config)
    else:
        rendezvous = Rendezvous("127.0.0.1", 0, secrets.token_hex(), is_encrypted=False)
    own = rendezvous._replace(host=host_to_bind(rendezvous.host))
    with ExitStack() as on_error:
        socket = LeaderSocket(config.tp_size, own)
        on_error.callback(socket.close)
        processes = RankProcesses(config, rendezvous._replace(port=socket.rendezvous.port))
        on_error.callback(processes.end)
        socket.accept(config.dist_timeout, processes.require_none_failed)
        on_error.pop_all()
    links = Links(socket, config.dist_timeout, processes.how_it_ended)
    links.when_failed(processes.end)
    return links


def serve_as_other_node(config: EngineConfig) -> None:
    """Run this machine's ranks until the first machine's engine is shut down."""
    processes = RankProcesses(config, _across_machines(config))
    try:
        processes.wait()
    finally:
        processes.end()


def _across_machines(config: EngineConfig) -> Rendezvous:
    if len(key := os.environ.get(_KEY_VARIABLE, "")) < _MIN_KEY_LENGTH:
        raise ConfigError(
            f"with nnodes, set {_KEY_VARIABLE} on every machine to one secret of at least "
            f"{_MIN_KEY_LENGTH} characters"
        )
    return Rendezvous(*config.init_address, key, is_encrypted=True)
