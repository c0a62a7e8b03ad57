"""One server, and what a router knows of it."""

import asyncio
from collections.abc import Coroutine
from typing import Any

import msgspec

from sidecar.client.connection import Connection
from sidecar.errors import RankLost, SidecarError, Unavailable
from sidecar.protocol.call import Call
from sidecar.protocol.control import GetServerInfo
from sidecar.protocol.replicas import GetReplicaStatus, Relabel, ReplicaStatus

SILENCE_S = 30  # after which a server counts as dead
_HEARTBEAT_S = 5


class Replica:
    """Polls a server for its status, and fails the calls to it once it has fallen silent."""

    def __init__(self, index: int, http: Connection) -> None:
        self.index, self.http = index, http
        self.status = ReplicaStatus("", {}, {}, {}, 0, 1, False)  # the last that it gave
        self.failure: str | None = "it has not answered yet"
        self.is_silent = False
        self.is_in_step = True  # paused and released as the others are
        self.owed_label: Relabel | None = None  # after it has missed a change of an adapter
        self.num_samples = 0  # that this router has there
        self._num_foreign = 0
        self._lost_ranks: dict[str, str] = {}  # the cause, by the id of the server
        self._next_poll: asyncio.Task[None] | None = None
        self._heartbeat: asyncio.Task[None] | None = None
        self._polling = asyncio.Lock()
        self._calls: set[asyncio.Timeout] = set()

    @property
    def load(self) -> int:
        return self.num_samples + self._num_foreign

    def stamp(self, key: str) -> int | None:
        """A replica that is slower to take an update than the others has not missed it."""
        stamp = self.status.stamps.get(key)
        return (
            stamp
            if stamp is None or stamp < 0
            else max(stamp, self.status.arriving_stamps.get(key, 0))
        )

    def poll(self) -> asyncio.Future[None]:
        """Ask for its status. Callers share a request only if it starts after they called."""
        if self._next_poll is None:
            self._next_poll = asyncio.create_task(self._poll())
        return asyncio.shield(self._next_poll)

    async def call(self, call: Call[Any], headers: dict[str, str] | None = None) -> Any:
        return await self.watched(self.http.call(call, headers))

    async def state(self) -> dict[str, Any]:
        return (await self.call(GetServerInfo()))["internal_states"][0]

    async def watched(self, call: Coroutine[Any, Any, Any]) -> Any:
        """A machine that is lost closes no connections, so polls go on while `call` waits."""
        if self._heartbeat is None or self._heartbeat.done():
            self._heartbeat = asyncio.create_task(self._beat())
        server_id = self.status.server_id
        try:
            async with asyncio.timeout(None) as deadline:
                self._calls.add(deadline)
                return await call
        except TimeoutError:
            raise Unavailable(f"{self.http.url} was silent for {SILENCE_S} s") from None
        except RankLost as problem:
            # A server that has lost a rank still answers polls, but will never serve again.
            self.failure = self._lost_ranks[server_id] = str(problem)
            raise Unavailable(self.failure) from None
        finally:
            self._calls.discard(deadline)

    async def _beat(self) -> None:
        await asyncio.sleep(_HEARTBEAT_S)
        while self._calls:
            await self.poll()
            await asyncio.sleep(_HEARTBEAT_S)

    async def _poll(self) -> None:
        async with self._polling:
            self._next_poll, num_ours = None, self.num_samples
            try:
                async with asyncio.timeout(SILENCE_S):
                    status = await self.http.call(GetReplicaStatus())
            except TimeoutError:
                self.failure, self.is_silent = f"it was silent for {SILENCE_S} s", True
                while self._calls:
                    self._calls.pop().reschedule(0)
            except (SidecarError, msgspec.ValidationError) as problem:
                self.failure = str(problem)
            else:
                if self.status.server_id not in ("", status.server_id):
                    self.is_in_step = False
                self.status, self.is_silent = status, False
                self.failure = self._lost_ranks.get(status.server_id)
                self._num_foreign = max(status.num_unfinished - max(num_ours, self.num_samples), 0)
