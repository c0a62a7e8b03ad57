"""Changes the weights or an adapter on all replicas, and brings back those that were behind."""

import asyncio
import secrets
from collections.abc import Callable, Collection, Coroutine
from contextlib import suppress
from typing import Any
from urllib.parse import quote

from sidecar.client.weights import read_model
from sidecar.errors import SidecarError
from sidecar.notices import warn
from sidecar.router.fleet import Fleet, state
from sidecar.router.replica import WEIGHTS, Replica
from sidecar.weights.names import WeightNames

_RANDOM_BITS = 24  # so that two routers' updates at one time get different stamps
UNLOAD = "/unload_lora_adapter"

# Sends to a replica, with these fields and headers.
SendUpdate = Callable[[Replica, dict[str, Any], dict[str, str]], Coroutine[Any, Any, Any]]


class Updates:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._lock = asyncio.Lock()
        self._received: dict[Replica, set[str]] = {}  # the tensors that one has caught up on
        self._names: WeightNames | None = None
        self._number = 0
        self.last_version: str | None = None  # which later calls of an open update share

    async def apply(
        self, path: str, fields: dict[str, Any], send: SendUpdate, names: Collection[str] | None
    ) -> Any:
        """`names` are those of the tensors, by the time they are sent. None stands for all."""
        fleet = self._fleet
        async with self._lock:
            await fleet.refresh()
            key = str(fields["lora_name"])[:1024] if "lora_name" in fields else WEIGHTS
            is_adapter = "lora_name" in fields
            serial = (max(fleet.newest.values()) >> _RANDOM_BITS) + 1
            stamp = serial << _RANDOM_BITS | secrets.randbits(_RANDOM_BITS)
            leaders, reachable = fleet.leaders(), fleet.reachable()
            behind = [] if is_adapter else [each for each in reachable if fleet.staleness(each)]
            for each in behind:  # what it has counts only if it got each update since
                if (
                    each.status.stamps[WEIGHTS] != -fleet.newest[WEIGHTS]
                    or each not in self._received
                ):
                    self._received[each] = set()
            is_new_adapter = is_adapter and path != UNLOAD and key not in fleet.newest
            if not is_new_adapter or fields.get("weight_version") is not None:
                fields = fields | {"weight_version": await self._version(fields, leaders)}

            def stamped(replica: Replica) -> Coroutine[Any, Any, Any]:
                header = f"{-stamp if replica in behind else stamp} {quote(key, errors='replace')}"
                return send(replica, fields, {"Sidecar-Stamp": header.strip()})

            fleet.is_updating = True
            try:
                outcomes = await fleet.on_each(reachable, stamped)
                done = [each for each in reachable if not isinstance(outcomes[each], Exception)]
                for each in behind:
                    if each in done:
                        await self._promote_if_whole(each, names, stamp)
                await fleet.poll()
            finally:
                fleet.is_updating = False
            if not done:
                fleet.answers({each: outcomes[each] for each in leaders})
            self._note_success(key, stamp, version := fields.get("weight_version"))
            for each in fleet.replicas if version is not None else ():
                # One that missed a change of an adapter still serves the base model.
                is_owed = is_adapter and each not in done
                each.owed_label = (fleet.newest[WEIGHTS], str(version)) if is_owed else None
            await fleet.relabel()
            for each in reachable:
                if each not in done and path != UNLOAD:
                    warn(f"the update failed on the replica at {each.http.url}: {outcomes[each]}")
            return outcomes[next((each for each in leaders if each in done), done[0])]

    async def _version(self, fields: dict[str, Any], leaders: list[Replica]) -> Any:
        """Left to themselves, replicas would count differently: an idle one's round never ends."""
        if (given := fields.get("weight_version")) is not None:
            return given
        # Another router may have counted, and a call that ended an update may have been cut off.
        outcomes = await self._fleet.on_each(leaders, lambda each: state(each.http))
        states = [each for each in outcomes.values() if isinstance(each, dict)]
        if self.last_version is not None and any(each["is_update_open"] for each in states):
            return self.last_version
        for each in states:
            self._count(each["weight_version"])
        return str(self._number + 1)

    def _count(self, version: str) -> None:
        if version.isdecimal() and len(version) < 20:
            self._number = max(self._number, int(version))

    def _note_success(self, key: str, stamp: int, version: Any) -> None:
        # Also after an unload: other routers remember the name, so its stamps must only rise.
        self._fleet.newest[key] = stamp
        if version is not None:
            self._count(str(version))
            self.last_version = str(version)

    async def _promote_if_whole(
        self, replica: Replica, names: Collection[str] | None, stamp: int
    ) -> None:
        with suppress(SidecarError):  # then it stays behind
            if names is not None:
                self._received[replica].update(names)
                if self._names is None:
                    self._names = read_model(
                        await replica.watched(replica.http.async_get("/get_model_info"))
                    )[1]
                resolved = map(self._names.resolve, self._received[replica])
                if self._names.not_covered_by(filter(None, resolved)):
                    return
            del self._received[replica]
            await replica.watched(
                replica.http.async_post("/replica/restamp", old=-stamp, new=stamp)
            )
