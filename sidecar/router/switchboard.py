"""Takes each of a router's calls to the replicas that it is for."""

import hashlib
import itertools
from collections import Counter
from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import Any

from sidecar.client.connection import Connection
from sidecar.client.loop import Work
from sidecar.protocol import control, weights
from sidecar.protocol.call import Call
from sidecar.protocol.generate import Generate, SequenceCall
from sidecar.router.batch import Batch
from sidecar.router.dispatch import Dispatcher
from sidecar.router.fleet import Fleet
from sidecar.router.replica import Replica
from sidecar.router.updates import Updates

_KEPT_IN_STEP = (
    control.PauseGeneration | control.ContinueGeneration | control.ReleaseMemoryOccupation
    | control.ResumeMemoryOccupation | weights.BeginWeightUpdate | weights.EndWeightUpdate
)  # fmt: skip


class Switchboard:
    """The `Transport` to several servers. All of its coroutines must run on one loop."""

    def __init__(self, connections: Sequence[Connection], random_seed: int) -> None:
        self.fleet, self.num_servers = Fleet(connections), len(connections)
        self._dispatcher, self._updates = Dispatcher(self.fleet), Updates(self.fleet)
        self._random_seed, self._serials = random_seed, itertools.count()

    def call(self, call: Call[Any]) -> Work:
        if isinstance(call, SequenceCall):
            return self._dispatcher.run(Batch(call, self._next_seed))
        return self._route(call)

    def events(self, call: Generate) -> AsyncGenerator[Any, None]:
        return self._dispatcher.stream(Batch(call, self._next_seed))

    def close(self) -> None:
        for each in self.fleet.replicas:
            each.http.close()

    def _next_seed(self) -> int:
        text = f"{self._random_seed:x} {next(self._serials)}"
        return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest()) >> 1

    async def _route(self, call: Call[Any]) -> Any:
        def send(replica: Replica) -> Work:
            return replica.call(call)

        if isinstance(call, _KEPT_IN_STEP):
            if isinstance(call, weights.BeginWeightUpdate):
                self._updates.last_version = None
            return await self.fleet.control(send)
        match call:
            case control.GetServerInfo():
                return await self._info()
            case control.AbortRequest():
                return await self._dispatcher.abort(call)
            case control.OpenSession(name):
                return await self._dispatcher.sessions.open(name)
            case control.CloseSession(name):
                return await self._dispatcher.sessions.close(name)
            case control.StopProfile() | control.TrainDraftHead():  # an idle replica has nothing
                outcomes = await self.fleet.on_each(self.fleet.reachable(), send)
                results = [each for each in outcomes.values() if isinstance(each, str | dict)]
                return (results or self.fleet.answers(outcomes))[0]
            case weights.GetWeightsByName() | control.SaveDraftHead():
                return await self.fleet.ask_one(call)
            case weights.InitWeightsUpdateGroup():
                return await self.fleet.join_group(call)
            case weights.VerifyWeights():
                return sum(await self.fleet.ask_all(send), [])
            # An old draft head costs only time, so its updates are not among these.
            case weights.WeightUpdate() | weights.UpdateWeightsFromDisk() | weights.AdapterCall():
                answer = await self._updates.apply(call)
                self._dispatcher.placement.forget()
                return answer
        return (await self.fleet.ask_all(send))[0]

    async def _info(self) -> dict[str, Any]:
        fleet = self.fleet
        infos = await fleet.ask_all(lambda each: each.call(control.GetServerInfo()))
        state = _summed([each["internal_states"][0] for each in infos])
        return infos[0] | {
            "dp_size": len(fleet.replicas),
            "random_seed": self._random_seed,
            "server_id": " ".join(sorted(each.status.server_id for each in fleet.replicas)),
            "gpu_uuid": infos[0]["gpu_uuid"]
            if len({each["gpu_uuid"] for each in infos}) == 1
            else None,
            "max_total_num_tokens": state["max_total_num_tokens"],
            "internal_states": [state],
            "replicas": [
                {"url": each.http.url, "problem": fleet.problem(each)} for each in fleet.replicas
            ],
        }


def _summed(states: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    counts = {key: sum(each[key] for each in states) for key in states[0] if "num_" in key}
    totals: Counter[str] = Counter()
    for each in states:
        totals.update(each["totals"])
    return {**states[0], **counts, "totals": dict(totals)}
