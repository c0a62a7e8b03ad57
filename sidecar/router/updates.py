"""Changes the weights or an adapter on all replicas, and brings back those that were behind."""

import asyncio
import secrets
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from sidecar.client.loop import Work
from sidecar.client.weights import read_model
from sidecar.errors import SidecarError
from sidecar.notices import warn
from sidecar.protocol.replicas import WEIGHTS, GetModelInfo, Relabel, Restamp
from sidecar.protocol.weights import AdapterCall, UnloadLoraAdapter, UpdateWeightsFromDisk
from sidecar.router.fleet import Fleet
from sidecar.router.replica import Replica
from sidecar.weights.names import WeightNames

_RANDOM_BITS = 24  # so that two routers' updates at one time get different stamps


class Updates:
    """Sends one update at a time to all replicas, each under a new stamp and one version."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._lock = asyncio.Lock()
        self._received: dict[Replica, set[str]] = {}  # the tensors that one has caught up on
        self._names: WeightNames | None = None
        self._number = 0
        self.last_version: str | None = None  # which later calls of an open update share

    async def apply(self, call: Any) -> Any:
        fleet = self._fleet
        async with self._lock:
            await fleet.refresh()
            is_adapter, unloads = isinstance(call, AdapterCall), isinstance(call, UnloadLoraAdapter)
            key = str(call.lora_name) if is_adapter else WEIGHTS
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
            is_new_adapter = is_adapter and not unloads and key not in fleet.newest
            if not is_new_adapter or call.weight_version is not None:
                call = replace(call, weight_version=await self._version(call, leaders))

            def stamped(replica: Replica) -> Work:
                own = -stamp if replica in behind else stamp
                return replica.call(call, {"Sidecar-Stamp": str(own)})

            fleet.is_updating = True
            try:
                outcomes = await fleet.on_each(reachable, stamped)
                done = [each for each in reachable if not isinstance(outcomes[each], Exception)]
                for each in behind:
                    if each in done:
                        await self._promote_if_whole(each, call, stamp)
                await fleet.poll()
            finally:
                fleet.is_updating = False
            if not done:
                fleet.answers({each: outcomes[each] for each in leaders})
            # Also after an unload: other routers remember the name, so its stamps must only rise.
            fleet.newest[key] = stamp
            if call.weight_version is not None:
                self.last_version = str(call.weight_version)
                self._count(self.last_version)
                # One that missed a change of an adapter still serves the base model.
                label = Relabel(fleet.newest[WEIGHTS], self.last_version)
                for each in fleet.replicas:
                    each.owed_label = label if is_adapter and each not in done else None
            await fleet.relabel()
            for each in reachable:
                if each not in done and not unloads:
                    warn(f"the update failed on the replica at {each.http.url}: {outcomes[each]}")
            return outcomes[next((each for each in leaders if each in done), done[0])]

    async def _version(self, call: Any, leaders: list[Replica]) -> Any:
        """Left to themselves, replicas would count differently: an idle one's round never ends."""
        if (given := call.weight_version) is not None:
            return given
        # Another router may have counted, and a call that ended an update may have been cut off.
        outcomes = await self._fleet.on_each(leaders, Replica.state)
        states = [each for each in outcomes.values() if isinstance(each, dict)]
        if self.last_version is not None and any(each["is_update_open"] for each in states):
            return self.last_version
        for each in states:
            self._count(each["weight_version"])
        return str(self._number + 1)

    def _count(self, version: str) -> None:
        if version.isdecimal() and len(version) < 20:
            self._number = max(self._number, int(version))

    async def _promote_if_whole(self, replica: Replica, call: Any, stamp: int) -> None:
        with suppress(SidecarError):  # then it stays behind
            if not isinstance(call, UpdateWeightsFromDisk):
                # A broadcast names its tensors itself.
                self._received[replica].update(getattr(call, "named_tensors", call).names)
                if self._names is None:
                    self._names = WeightNames(read_model(await replica.call(GetModelInfo())).layout)
                resolved = map(self._names.resolve, self._received[replica])
                if self._names.not_covered_by(filter(None, resolved)):
                    return
            del self._received[replica]
            await replica.call(Restamp(-stamp, stamp))
