"""Keeps a thread from waiting for ever on generation that it holds back itself."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from sidecar.errors import EngineStateError
from sidecar.notices import warn


class Holds:
    """A hold is named by the method that ends it."""

    def __init__(self) -> None:
        self._holders: dict[str, threading.Thread] = {}

    def __bool__(self) -> bool:
        return bool(self._holders)

    @contextmanager
    def taking(self, name: str) -> Iterator[None]:
        """Noted before the core hears of it, so that another thread's `drop` is never missed."""
        was_held = name in self._holders
        self._holders.setdefault(name, threading.current_thread())
        try:
            yield
        except BaseException:
            if not was_held:
                self.drop(name)
            raise

    def drop(self, name: str) -> None:
        self._holders.pop(name, None)

    def before_waiting(self) -> None:
        for name, holder in list(self._holders.items()):
            if holder is threading.current_thread():
                problem = f"nothing generates until {name}(), and this thread held it back"
                # Libraries' threads are daemons, and won't call it.
                if all(each is holder or each.daemon for each in threading.enumerate()):
                    raise EngineStateError(problem)
                warn(problem)
