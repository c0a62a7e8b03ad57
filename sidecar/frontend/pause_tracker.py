"""Keeps a thread from waiting for ever on generation that it holds back itself."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from sidecar.errors import EngineStateError
from sidecar.notices import warn
from sidecar.protocol.call import Call
from sidecar.protocol.control import ContinueGeneration, GetServerInfo, PauseGeneration
from sidecar.protocol.weights import BeginWeightUpdate, EndWeightUpdate

_Ask = Callable[[GetServerInfo], dict[str, Any]]


class _Pause(NamedTuple):
    ended_by: type[Call[Any]]
    state_key: str


_PAUSES: dict[type, _Pause] = {
    PauseGeneration: _Pause(ContinueGeneration, "is_paused"),
    BeginWeightUpdate: _Pause(EndWeightUpdate, "is_update_open"),
}


class PauseTracker:
    """Tracks which thread paused generation, so that it gets an error and does not wait on itself.

    Only the engine knows if a pause stands: Ctrl-C may cut a call off, or another client end it.
    """

    def __init__(self) -> None:
        self._begun: dict[tuple[_Pause, threading.Thread], _Ask] = {}

    @contextmanager
    def tracking(self, call: Call[Any], ask: _Ask) -> Iterator[None]:
        """Around any call. A pause is noted first, so that its end by another is never missed."""
        key = (pause, threading.current_thread()) if (pause := _PAUSES.get(type(call))) else None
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
            if isinstance(call, each[0].ended_by):
                self._begun.pop(each, None)

    def before_waiting(self) -> None:
        for (pause, holder), ask in list(self._begun.items()):
            if holder is not threading.current_thread():
                continue
            if not ask(GetServerInfo())["internal_states"][0][pause.state_key]:
                self._begun.pop((pause, holder), None)
                continue
            method = pause.ended_by.path().removeprefix("/")
            problem = f"nothing generates until {method}(), and this thread held it back"
            # Libraries' threads are daemons, and won't call it.
            if all(each is holder or each.daemon for each in threading.enumerate()):
                raise EngineStateError(problem)
            warn(problem)
