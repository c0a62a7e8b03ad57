"""A function as a program, and the ways to run it."""

import asyncio
import copy
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from threading import Event, Thread
from typing import Any, cast

from tqdm import tqdm

from sidecar.client.loop import LoopThread, from_any_thread
from sidecar.errors import ConfigError, RequestError, suggest
from sidecar.interface import EngineInterface
from sidecar.lang.engine_backend import EngineBackend
from sidecar.lang.expressions import LOGPROB_KEYS, SAMPLING_KEYS
from sidecar.lang.loop_engine import LoopEngine
from sidecar.lang.state import Run, State, derive_seed
from sidecar.lang.transcript import Backend
from sidecar.notices import warn

MAX_THREADS = 2048
RUN_KEYS = (*SAMPLING_KEYS, *LOGPROB_KEYS, "sampling_seed")
_GENERATORS = (inspect.isgeneratorfunction, inspect.isasyncgenfunction)

_Body = Callable[[State], Any]

_default_backend: list[Backend] = []  # SGLang's API; a run reads it once, at its start


def set_default_backend(backend: Backend | EngineInterface | None) -> None:
    """Set the backend of runs that name none."""
    _default_backend[:] = [] if backend is None else [_as_backend(backend)]


def flush_cache(backend: Any = None) -> bool:
    """Empty the radix cache of a backend, or of the default one. Return whether there is one."""
    return chosen.flush_cache() if (chosen := _on_an_engine(backend)) else False


def get_server_info(backend: Any = None) -> dict[str, Any] | None:
    """The engine's `get_server_info()`, or None if the backend has no engine."""
    return chosen.get_server_info() if (chosen := _on_an_engine(backend)) else None


get_server_args = get_server_info  # its name before SGLang 0.4


def function(func: Callable[..., Any]) -> "Program":
    """Make a program of a function whose first parameter is the state."""
    return Program(func)


class Program:
    """A function that builds a conversation in a `State`, to be run alone or in a batch."""

    def __init__(self, func: Callable[..., Any]) -> None:
        if not callable(func) or any(is_so(func) for is_so in _GENERATORS):
            raise RequestError("a program is a function or an async function, without yield")
        functools.update_wrapper(self, func)
        self.func = func  # one program calls another's with its own state
        self._is_async = inspect.iscoroutinefunction(func)

    def bind(self, **arguments: Any) -> "Program":
        """The same program with some of its arguments fixed."""
        return Program(functools.partial(self.func, **arguments))

    def run(self, *args: Any, backend: Any = None, stream: bool = False, **kwargs: Any) -> State:
        """Run once. Keywords that the function lacks are defaults for each `gen`.

        With `stream`, it returns at once, and the state's `text_iter` follows the program.
        """
        params = self._take_params(kwargs)
        body = self._blocking(self._body(args, kwargs))
        state = _new_state(_chosen(backend), params, Event(), stream)
        if stream:
            state._stream(body)
        else:
            state._execute(body)
            state.sync()
        return state

    __call__ = run

    async def async_run(self, *args: Any, backend: Any = None, **kwargs: Any) -> State:
        """`run` for asyncio. An async program runs on this loop, and a plain one on a thread.

        Cancelling it ends the run's samples.
        """
        params = self._take_params(kwargs)
        return await self._async_run(self._body(args, kwargs), _chosen(backend), params)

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
        for key in params.keys() - {*RUN_KEYS}:
            raise RequestError(f"run_batch does not take {key!r}{suggest(key, RUN_KEYS)}")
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
                pool.submit(each._execute, self._blocking(body))
                for each, body in zip(states, bodies, strict=True)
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

    async def _async_run(self, body: _Body, backend: Backend, params: dict[str, Any]) -> State:
        state = _new_state(backend, params, Event())
        with _cancellable(state._run):
            if self._is_async:
                state._ret_value = await state._async_body(body)
            else:
                await _on_a_thread(lambda: state._execute(body))
        state._run.forks.clear()
        return await state

    def _blocking(self, body: _Body) -> _Body:
        """An async body as a plain one. All runs share a loop, so they can share a client."""

        async def run(state: State) -> Any:
            with _cancellable(state._run):
                return await state._async_body(body)

        loop = self._loop if self._is_async else None
        return (lambda state: loop.run(run(state))) if loop else body

    @functools.cached_property
    def _loop(self) -> LoopThread:
        return LoopThread(survives_forks=True)

    def _take_params(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        own = inspect.signature(self.func).parameters
        return {key: kwargs.pop(key) for key in RUN_KEYS if key in kwargs and key not in own}

    def _body(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> _Body:
        try:
            inspect.signature(self.func).bind(None, *args, **kwargs)
        except TypeError as problem:
            raise RequestError(f"the arguments do not fit the program: {problem}") from None
        return lambda state: self.func(state, *args, **kwargs)


async def _on_a_thread(action: Callable[[], None]) -> None:
    """`asyncio.to_thread` has only a few threads, and a run keeps its own while it samples."""
    has_ended = asyncio.Event()
    wake = from_any_thread(has_ended.set)

    def run() -> None:
        action()
        wake()

    Thread(target=run, name="sidecar-program", daemon=True).start()
    await has_ended.wait()


@contextmanager
def _cancellable(run: Run) -> Iterator[None]:
    """The running loop makes the run's samples, so that they end with the scope."""
    backend, engine = run.backend, None
    if isinstance(backend, EngineBackend) and isinstance(backend.engine, EngineInterface):
        run.backend = on_loop = copy.copy(backend)
        on_loop.engine = cast(Any, engine := LoopEngine(backend.engine))
    try:
        yield
    except asyncio.CancelledError:
        run.cancelled.set()
        raise
    finally:
        run.backend = backend
        if engine:
            engine.close()


def _new_state(backend: Backend, given: dict, cancelled: Event, stream: bool = False) -> State:
    params = {key: value for key, value in given.items() if value is not None}
    seed = params.pop("sampling_seed", None)
    return State(Run(backend, params, stream, cancelled), backend.new_transcript(), seed)


def _chosen(backend: Any) -> Backend:
    if backend is None and not (backend := next(iter(_default_backend), None)):
        raise ConfigError("there is no backend; pass one, or call set_default_backend")
    return _as_backend(backend)


def _on_an_engine(backend: Any) -> EngineBackend | None:
    chosen = next(iter(_default_backend), None) if backend is None else _as_backend(backend)
    return chosen if isinstance(chosen, EngineBackend) else None


def _as_backend(given: Any) -> Backend:
    if isinstance(given, EngineInterface):
        return EngineBackend(given)
    if not hasattr(given, "new_transcript"):
        raise ConfigError(
            f"a backend is an engine, a client or one of sidecar.lang's, not {given!r:.60}"
        )
    return given
