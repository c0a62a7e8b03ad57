"""The replica that holds each session's turns."""

import uuid
from collections import Counter
from contextlib import suppress
from typing import Any

from sidecar.errors import EngineStateError, RequestError, Unavailable
from sidecar.protocol.control import CloseSession, OpenSession
from sidecar.router.fleet import Fleet
from sidecar.router.replica import Replica


class SessionHomes:
    """Opens each session on one replica, and finds that one for its turns."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._homes: dict[str, tuple[Replica, str]] = {}  # and the id that its server had
        self._counts: Counter[Replica] = Counter()

    async def open(self, session_id: Any) -> str | None:
        name = uuid.uuid4().hex if session_id is None else session_id
        if not isinstance(name, str):
            raise RequestError(f"session_id must be a string, not {type(name).__name__}")
        await self._fleet.refresh()
        if name in self._homes:
            return None
        home = min(self._fleet.leaders(), key=lambda each: (self._counts[each], each.load))
        self._homes[name], opened = (home, home.status.server_id), None
        self._counts[home] += 1
        try:
            opened = await home.call(OpenSession(name))
        finally:
            if opened is None:
                self._forget(name)
        return opened

    async def close(self, name: Any) -> None:
        home, server_id = self._find(name)
        self._forget(name)
        await home.poll()
        if home.status.server_id == server_id and not home.failure:
            with suppress(Unavailable):
                await home.call(CloseSession(name))

    def home(self, name: str, adapter: str | None, failures: dict[Replica, str]) -> Replica:
        home, server_id = self._find(name)
        problem = failures.get(home) or self._fleet.problem(home, adapter)
        if home.status.server_id != server_id:
            problem = "it was restarted"
        if problem:
            raise EngineStateError(
                f"the session {name!r} is on the replica at {home.http.url}: {problem}. To go on "
                "elsewhere, open a session and send the last reply's prompt_ids and output_ids"
            )
        return home

    def _find(self, name: Any) -> tuple[Replica, str]:
        if not (isinstance(name, str) and name in self._homes):
            raise RequestError(f"there is no open session with the id {name!r:.80}")
        return self._homes[name]

    def _forget(self, name: str) -> None:
        if found := self._homes.pop(name, None):
            self._counts[found[0]] -= 1
