"""What `Engine(dp_size=N)` gives: a router that has started its replicas."""

import secrets
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import msgspec
import torch

from sidecar.client.runtime import Runtime
from sidecar.config import EngineConfig
from sidecar.errors import ConfigError
from sidecar.memory.device import current_gpu
from sidecar.notices import collecting_warnings, warn
from sidecar.protocol.parsing import parse_engine_config
from sidecar.router.router import Router


class LaunchedRouter(Router):
    """A router over servers that end at `shutdown` or with this process, and need `api_key`."""

    def __init__(self, model_path: Any, **arguments: Any) -> None:
        for name in ("process_group", "nnodes"):
            if arguments.get(name) not in (None, 1):
                raise ConfigError(
                    f"dp_size does not go with {name}; start servers, and a Router over them"
                )
        arguments.pop("process_group", None)
        config = parse_engine_config(arguments | {"model_path": model_path})
        common, warnings = msgspec.to_builtins(config) | {"dp_size": 1}, list[str]()
        self.api_key = secrets.token_urlsafe()

        def start(place: dict[str, Any]) -> Runtime:
            with collecting_warnings(warnings):
                return Runtime(**common | place, api_key=self.api_key, timeout=None)

        pool = ThreadPoolExecutor(config.dp_size, "sidecar-start")
        self._starts = [pool.submit(start, place) for place in places(config)]
        pool.shutdown(wait=False)
        try:
            urls = [each.result().url for each in self._starts]
            for message in dict.fromkeys(warnings):
                warn(message)
            super().__init__(
                urls, api_key=self.api_key, timeout=None, random_seed=config.random_seed
            )
        except BaseException:
            self._end_replicas()
            raise

    def shutdown(self) -> None:
        super().shutdown()
        self._end_replicas()

    def _end_replicas(self) -> None:
        for each in self._starts:
            each.add_done_callback(_end)  # at once, unless it is still starting


def _end(start: Future[Runtime]) -> None:
    if start.exception() is None:
        start.result().shutdown()


def places(config: EngineConfig) -> list[dict[str, Any]]:
    """For each replica, the arguments that give it its GPUs."""
    if config.device == "cpu" or not torch.cuda.is_available():
        return [{}] * config.dp_size
    if config.device not in (None, "cuda"):
        if config.max_total_tokens is None:
            raise ConfigError(
                f"{config.dp_size} replicas on {config.device} need max_total_tokens, the size of "
                "each one's KV pool; or leave device out, for a GPU each"
            )
        return [{}] * config.dp_size
    first = current_gpu() if config.base_gpu_id is None else config.base_gpu_id
    count = torch.cuda.device_count()
    if (end := first + config.dp_size * config.tp_size) > count:
        raise ConfigError(
            f"dp_size={config.dp_size} needs the GPUs {first} to {end - 1}, and there are {count}; "
            'with device="cuda:0", the replicas share one'
        )
    return [{"base_gpu_id": each} for each in range(first, end, config.tp_size)]
