"""An engine for a run's threads, whose calls an event loop makes, and so can cancel."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any

from sidecar.errors import EngineStateError
from sidecar.interface import EngineInterface


class LoopEngine:
    """Blocks the calling thread on `async_generate`. After `close`, those samples have ended."""

    def __init__(self, engine: EngineInterface) -> None:
        self._engine, self._loop = engine, asyncio.get_running_loop()
        self._loop_thread = threading.current_thread()
        self._calls: set[Future[Any]] = set()
        self._lock, self._is_closed = threading.Lock(), False
        self.logprobs = engine.logprobs

    def generate(self, *arguments: Any, stream: bool = False, **options: Any) -> Any:
        if stream or threading.current_thread() is self._loop_thread:
            return self._engine.generate(*arguments, stream=stream, **options)
        return self._wait_for(lambda: self._engine.async_generate(*arguments, **options))

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            for each in self._calls:
                each.cancel()

    def _wait_for(self, start: Callable[[], Coroutine[Any, Any, Any]]) -> Any:
        with self._lock:
            if self._is_closed:
                raise EngineStateError("the program's caller has left")
            self._calls.add(call := asyncio.run_coroutine_threadsafe(start(), self._loop))
        try:
            return call.result()
        finally:
            with self._lock:
                self._calls.remove(call)
