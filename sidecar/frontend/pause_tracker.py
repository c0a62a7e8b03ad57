"""Keeps a thread from waiting for ever on generation that it holds back itself."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from sidecar.errors import EngineStateError
from sidecar.notices import warn

_STATE_KEYS = {"continue_generation": "is_paused", "end_weight_update": "is_update_open"}

_ReadInfo = Callable[[], dict[str, Any]]  # an engine's `get_server_info`


class PauseTracker:
    """Tracks which threads paused generation or opened an update, by the method that ends that.

    Only the engine knows if a hold stands: Ctrl-C may cut a call off, or another client may end it.
    """

    def __init__(self) -> None:
        self._taken: dict[tuple[str, threading.Thread], _ReadInfo] = {}

    @contextmanager
    def taking(self, name: str, read_info: _ReadInfo) -> Iterator[None]:
        """Noted before the core hears of it, so that another thread's `drop` is never missed."""
        key = (name, threading.current_thread())
        was_held, self._taken[key] = key in self._taken, read_info
        try:
            yield
        except Exception:
            if not was_held:
                self._taken.pop(key, None)
            raise

    def drop(self, name: str) -> None:
        for key in list(self._taken):
            if key[0] == name:
                self._taken.pop(key, None)

    def before_waiting(self) -> None:
        for (name, holder), read_info in list(self._taken.items()):
            if holder is not threading.current_thread():
                continue
            if not read_info()["internal_states"][0][_STATE_KEYS[name]]:
                self._taken.pop((name, holder), None)
                continue
            problem = f"nothing generates until {name}(), and this thread held it back"
            # Libraries' threads are daemons, and won't call it.
            if all(each is holder or each.daemon for each in threading.enumerate()):
                raise EngineStateError(problem)
            warn(problem)
