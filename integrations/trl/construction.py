"""Builds a trainer whose constructor would ask for vLLM, and then hooks an engine into it."""

import dataclasses
import inspect
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

from sidecar.integrations.trl.asynchronous import require_server
from sidecar.integrations.trl.hooks import use_sidecar
from sidecar.integrations.trl.kinds import kind_of, teaches_itself, trls_class
from sidecar.interface import EngineInterface


def with_sidecar(
    trainer_class: type,
    engine: EngineInterface | None = None,
    *,
    teacher: EngineInterface | None = None,
    **options: Any,
) -> Any:
    """A subclass of one of TRL's trainers, whose constructor needs no vLLM.

    It ends by calling `use_sidecar` with these arguments. The engine is its `rollout_engine`.
    """
    is_asynchronous = kind_of(trainer_class).way == "server"
    url = require_server(engine).url if is_asynchronous and engine else None

    def initialize(trainer: Any, *arguments: Any, **keywords: Any) -> None:
        from transformers import TrainingArguments

        given = (*arguments, *keywords.values())
        args: Any = next((each for each in given if isinstance(each, TrainingArguments)), None)
        is_own_teacher = teaches_itself(trainer_class) and args and args.use_teacher_server
        if getattr(args, "use_vllm", False) and not is_own_teacher:
            args.use_vllm = False
        with _without_vllm(trls_class(trainer_class), url, bool(teacher or is_own_teacher)):
            super(subclass, trainer).__init__(*arguments, **keywords)
        if is_own_teacher:  # TRL insists on these two, for which the engine now stands
            defaults = {field.name: field.default for field in dataclasses.fields(args)}
            args.use_vllm, args.vllm_mode = False, defaults["vllm_mode"]
        trainer.rollout_engine = use_sidecar(trainer, engine, teacher=teacher, **options)

    initialize.__signature__ = inspect.signature(trainer_class.__init__)  # type: ignore[attr-defined, misc]
    subclass: Any = type(trainer_class.__name__, (trainer_class,), {"__init__": initialize})
    return subclass


@contextmanager
def _without_vllm(base: type, url: str | None, has_teacher: bool) -> Iterator[None]:
    """In the scope, TRL's classes that need vLLM make None, for `use_sidecar` to replace."""

    def nothing(*_: Any, **__: Any) -> None:
        return None

    with ExitStack() as stack:

        def replace(target: str, value: Any) -> None:
            stack.enter_context(mock.patch(target, value))

        if kind_of(base).way == "server":
            replace(f"{base.__module__}.WeightTransferClient", nothing)
            # With an adapter, the constructor asks the server already.
            for name in {"AsyncVLLMClient", "VLLMClient"} & {*vars(sys.modules[base.__module__])}:
                client = getattr(sys.modules[base.__module__], name)
                replace(
                    f"{base.__module__}.{name}",
                    lambda own, timeout, client=client: client(url or own, timeout),
                )
        elif has_teacher:
            replace("trl.generation.vllm_client.VLLMClient", nothing)
            replace("trl.generation.vllm_generation.VLLMGeneration", nothing)
        else:  # its client of a teacher's server needs only HTTP, and yet checks for vLLM
            replace("trl.generation.vllm_client.is_vllm_available", lambda *_, **__: True)
        yield
