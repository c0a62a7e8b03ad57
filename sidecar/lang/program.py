"""A function as a program, and the ways to run it."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from threading import Event
from typing import Any

from tqdm import tqdm

from sidecar.errors import ConfigError, RequestError, suggest
from sidecar.interface import EngineInterface
from sidecar.lang.engine_backend import EngineBackend
from sidecar.lang.expressions import LOGPROB_KEYS, SAMPLING_KEYS
from sidecar.lang.state import Run, State, derive_seed
from sidecar.lang.transcript import Backend
from sidecar.notices import warn

MAX_THREADS = 2048
_RUN_KEYS = (*SAMPLING_KEYS, *LOGPROB_KEYS, "sampling_seed")

_default_backend: list[Backend] = []  # SGLang's API; a run reads it once, at its start


def set_default_backend(backend: Backend | EngineInterface | None) -> None:
    _default_backend[:] = [] if backend is None else [_as_backend(backend)]


def function(func: Callable[..., Any]) -> "Program":
    """Make a program of a function whose first parameter is the state."""
    return Program(func)


class Program:
    """A function that builds a conversation in a `State`, to be run alone or in a batch."""

    def __init__(self, func: Callable[..., Any]) -> None:
        deferred = (
            inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction,
        )  # fmt: skip
        if not callable(func) or any(is_so(func) for is_so in deferred):
            raise RequestError(
                "a program is a plain function, without async or yield; each run has its own thread"
            )
        functools.update_wrapper(self, func)
        self.func = func  # one program calls another's with its own state

    def bind(self, **arguments: Any) -> "Program":
        return Program(functools.partial(self.func, **arguments))

    def run(self, *args: Any, backend: Any = None, stream: bool = False, **kwargs: Any) -> State:
        """Keywords that the function has go to it. The others are defaults for each `gen`.

        With `stream`, it returns at once, and the state's `text_iter` follows the program.
        """
        own = inspect.signature(self.func).parameters
        params = {key: kwargs.pop(key) for key in _RUN_KEYS if key in kwargs and key not in own}
        body = self._body(args, kwargs)
        state = _new_state(_chosen(backend), params, Event(), stream)
        if stream:
            state._stream(body)
        else:
            state._execute(body)
            state.sync()
        return state

    __call__ = run

    def run_batch(
        self,
        batch_kwargs: Sequence[Mapping[str, Any] | Sequence[Any]],
        *,
        backend: Any = None,
        num_threads: int | str = "auto",
        progress_bar: bool = False,
        **params: Any,
    ) -> list[State]:
        """A state for each dict or tuple of arguments. Each run has a thread of its own.

        If some fail, the rest go on. Reading a failed state raises its error.
        """
        if not isinstance(batch_kwargs, list | tuple) or not all(
            isinstance(each, Mapping | list | tuple) for each in batch_kwargs
        ):
            raise RequestError("run_batch takes a list, with a dict or a tuple for each run")
        for key in params.keys() - {*_RUN_KEYS}:
            raise RequestError(f"run_batch does not take {key!r}{suggest(key, _RUN_KEYS)}")
        num_threads = MAX_THREADS if num_threads == "auto" else num_threads
        if not (isinstance(num_threads, int) and num_threads > 0):
            raise RequestError(
                f"num_threads is 'auto' or a positive integer, not {num_threads!r:.40}"
            )
        bodies = [
            self._body((), each) if isinstance(each, Mapping) else self._body(each, {})
            for each in batch_kwargs
        ]
        chosen, cancelled, seed = _chosen(backend), Event(), params.get("sampling_seed")
        seeds = (derive_seed(seed, "run", index) for index in range(len(bodies)))
        states = [_new_state(chosen, params | {"sampling_seed": each}, cancelled) for each in seeds]
        pool = ThreadPoolExecutor(num_threads, "sidecar-program")
        try:
            runs = [
                pool.submit(each._execute, body) for each, body in zip(states, bodies, strict=True)
            ]
            for _ in tqdm(as_completed(runs), total=len(runs), disable=not progress_bar):
                pass
        except BaseException:
            cancelled.set()
            raise
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        if errors := [error for each in states if (error := each.error())]:
            if len(errors) == len(states):
                raise errors[0]
            warn(f"{len(errors)} of {len(states)} runs failed, the first with {errors[0]!r:.300}")
        return states

    def _body(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Callable[[State], Any]:
        try:
            inspect.signature(self.func).bind(None, *args, **kwargs)
        except TypeError as problem:
            raise RequestError(f"the arguments do not fit the program: {problem}") from None
        return lambda state: self.func(state, *args, **kwargs)


def _new_state(backend: Backend, given: dict, cancelled: Event, stream: bool = False) -> State:
    params = {key: value for key, value in given.items() if value is not None}
    seed = params.pop("sampling_seed", None)
    return State(Run(backend, params, stream, cancelled), backend.new_transcript(), seed)


def _chosen(backend: Any) -> Backend:
    if backend is None and not (backend := next(iter(_default_backend), None)):
        raise ConfigError("there is no backend; pass one, or call set_default_backend")
    return _as_backend(backend)


def _as_backend(given: Any) -> Backend:
    if isinstance(given, EngineInterface):
        return EngineBackend(given)
    if not hasattr(given, "new_transcript"):
        raise ConfigError(
            f"a backend is an engine, a client or one of sidecar.lang's, not {given!r:.60}"
        )
    return given
