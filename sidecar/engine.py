"""The engine in the caller's own process."""

import os
import tempfile
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Self

import msgspec
import torch

from sidecar.config import is_one_engine, seed_of_rank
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
from sidecar.weights.trainer.description import describe


class Engine(EngineInterface):
    """A rollout engine in this process, with SGLang's interface. Any thread may call it.

    `model_path` is a folder, a name on the Hugging Face Hub, or the trainer's module, which may
    come with its `tokenizer`. `docs/engine.md` lists the other arguments. With `dp_size`, the
    result is a `Router` over servers of its own.
    """

    def __new__(cls, *given: Any, **arguments: Any) -> Any:
        if cls is not Engine or is_one_engine(arguments):
            return super().__new__(cls)
        return _started(LaunchedRouter, *given, **arguments)

    def __init__(
        self,
        model_path: str | os.PathLike[str] | torch.nn.Module,
        *,
        tokenizer: Any = None,
        process_group: Any = None,
        **arguments: Any,
    ) -> None:
        _started(self._start, model_path, tokenizer, process_group=process_group, **arguments)

    def _start(self, model_path: Any, process_group: Any = None, **arguments: Any) -> Self:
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
        return self


def _started(
    start: Callable[..., EngineInterface], model_path: Any, tokenizer: Any = None, **arguments: Any
) -> EngineInterface:
    """A module starts the engine from its description, and then sends it its weights."""
    if not isinstance(model_path, torch.nn.Module):
        if tokenizer is not None:
            raise ConfigError("tokenizer goes with a module; with a path, pass tokenizer_path")
        return start(model_path, **arguments)
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="sidecar-"))
        engine = start(folder, **describe(model_path, tokenizer, folder, arguments))
        weakref.finalize(engine, stack.pop_all().close)  # the engine's info names the folder
    if arguments.get("load_format") != "dummy":
        try:
            engine.update_weights_from_model(model_path)
        except BaseException:
            engine.shutdown()
            raise
    return engine
