"""Keeps a thread from waiting for ever on generation that it holds back itself."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from sidecar.errors import EngineStateError
from sidecar.notices import warn
from sidecar.protocol.call import Call
from sidecar.protocol.control import ContinueGeneration, GetServerInfo, PauseGeneration
from sidecar.protocol.weights import BeginWeightUpdate, EndWeightUpdate

_Ask = Callable[[GetServerInfo], dict[str, Any]]

_ENDS: dict[type, type[Call[Any]]] = {
    PauseGeneration: ContinueGeneration,
    BeginWeightUpdate: EndWeightUpdate,
}
_STATE_KEYS: dict[type, str] = {ContinueGeneration: "is_paused", EndWeightUpdate: "is_update_open"}


class PauseTracker:
    """Tracks which thread paused generation, so that it gets an error and does not wait on itself.

    Only the engine knows if a pause stands: Ctrl-C may cut a call off, or another client end it.
    """

    def __init__(self) -> None:
        self._begun: dict[tuple[type[Call[Any]], threading.Thread], _Ask] = {}  # by what ends it

    @contextmanager
    def tracking(self, call: Call[Any], ask: _Ask) -> Iterator[None]:
        """Around any call. A pause is noted first, so that its end by another is never missed."""
        key = (end, threading.current_thread()) if (end := _ENDS.get(type(call))) else None
        is_new = key not in self._begun
        if key:
            self._begun[key] = ask
        try:
            yield
        except Exception:
            if key and is_new:
                self._begun.pop(key, None)
            raise
        for each in list(self._begun):
            if isinstance(call, each[0]):
                self._begun.pop(each, None)

    def before_waiting(self) -> None:
        for (end, holder), ask in list(self._begun.items()):
            if holder is not threading.current_thread():
                continue
            if not ask(GetServerInfo())["internal_states"][0][_STATE_KEYS[end]]:
                self._begun.pop((end, holder), None)
                continue
            method = end.path().removeprefix("/")
            problem = f"nothing generates until {method}(), and this thread held it back"
            # Libraries' threads are daemons, and won't call it.
            if all(each is holder or each.daemon for each in threading.enumerate()):
                raise EngineStateError(problem)
            warn(problem)
