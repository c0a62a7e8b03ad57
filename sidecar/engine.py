"""The engine in the caller's own process."""

import os
import weakref
from typing import Any

import msgspec
import torch

from sidecar.config import seed_of_rank
from sidecar.core.backend import Backend
from sidecar.errors import ConfigError
from sidecar.frontend.frontend import Frontend
from sidecar.frontend.local_channel import LocalChannel
from sidecar.interface import EngineInterface
from sidecar.protocol.parsing import parse_engine_config
from sidecar.router.launch import LaunchedRouter
from sidecar.tensor_parallel.leader import start_backend
from sidecar.tensor_parallel.lockstep.backend import LockstepBackend
from sidecar.tensor_parallel.lockstep.joining import group_size
from sidecar.tensor_parallel.processes import serve_as_other_node
from sidecar.weights.checkpoint.model_files import ModelFiles


class Engine(EngineInterface):
    """A rollout engine in this process, with SGLang's interface. Any thread may call it.

    `model_path` is a folder or a name on the Hugging Face Hub. `docs/engine.md` lists the other
    arguments. With `dp_size`, the result is a `Router` over servers of its own.
    """

    def __new__(cls, *given: Any, **arguments: Any) -> Any:
        if cls is not Engine or arguments.get("dp_size") in (None, 1):
            return super().__new__(cls)
        return LaunchedRouter(*given, **arguments)

    def __init__(
        self, model_path: str | os.PathLike[str], *, process_group: Any = None, **arguments: Any
    ) -> None:
        if process_group is not None:
            size = group_size(process_group)
            arguments["tp_size"] = arguments.get("tp_size") or size
        config = parse_engine_config({"model_path": model_path, **arguments})
        if config.dp_size > 1:
            raise ConfigError(
                "dp_size gives a Router, and so does not go with a subclass of Engine"
            )
        if config.node_rank and process_group is None:
            serve_as_other_node(config)
            raise SystemExit  # the program after this line is the first machine's
        files = ModelFiles(config)
        backend: Backend | LockstepBackend = (
            start_backend(config, files)
            if process_group is None
            else LockstepBackend(config, files, process_group)
        )
        if config.gather_prompts:
            seed = seed_of_rank(config.random_seed or 0, torch.distributed.get_rank())
            config = msgspec.structs.replace(config, random_seed=seed)
        length = backend.resolved.context_length
        frontend = Frontend(config, files, backend, length, allows_paths=True)
        weakref.finalize(frontend, backend.stop)
        super().__init__(LocalChannel(frontend, backend))
