"""Which replicas may have work, and the calls that go to all of them."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from sidecar.client.connection import Connection
from sidecar.client.loop import Work
from sidecar.errors import (
    ConfigError,
    EngineStateError,
    SidecarError,
    Unavailable,
    WeightUpdateError,
)
from sidecar.notices import warn
from sidecar.protocol import control, weights
from sidecar.protocol.call import Call
from sidecar.protocol.replicas import WEIGHTS
from sidecar.router.replica import Replica

Send = Callable[[Replica], Work]


class Fleet:
    """A router's replicas. One gets work only while it answers and has the newest weights."""

    def __init__(self, connections: Sequence[Connection]) -> None:
        self.replicas = [Replica(index, each) for index, each in enumerate(connections)]
        self.newest: dict[str, int] = {WEIGHTS: 0}  # the highest stamps that were ever seen
        self.is_updating = False  # then a replica with the stamps before is not yet behind
        self._source: dict[str, Any] = {}
        self._told: set[Replica] = set()
        self._controlling = asyncio.Lock()

    async def connect(self) -> None:
        await self.poll()
        reached = self.reachable()
        if len({each.status.server_id for each in reached}) < len(reached):
            raise ConfigError("urls name one server twice")
        first, *others = reached
        self._source = first.status.source
        for each in others:
            differing = [
                key for key in self._source if each.status.source[key] != self._source[key]
            ]
            if each.status.is_incremental != first.status.is_incremental:
                differing.append("incremental_streaming_output")
            if differing:
                raise ConfigError(
                    f"{each.http.url} and {first.http.url} differ in {', '.join(differing)}"
                )

    async def poll(self) -> None:
        """Only if no other replica is left does it wait for one that has fallen silent."""
        polls = {each: each.poll() for each in self.replicas}
        await asyncio.gather(*(polls[each] for each in polls if not each.is_silent))
        if all(each.failure for each in polls):
            await asyncio.gather(*polls.values())
        for each in () if self.is_updating else self.replicas:
            for key, stamp in each.status.stamps.items():
                self.newest[key] = max(self.newest.get(key, 0), abs(stamp or 0))

    async def refresh(self) -> None:
        """Before each call, since any server may have been restarted or updated by others."""
        await self.poll()
        if any(not (each.is_in_step or each.failure) for each in self.replicas):
            async with self._controlling:
                await self._bring_in_step()
        await self.relabel()
        out = {each for each in self.replicas if self.problem(each)}
        if len(out) < len(self.replicas):
            for each in out - self._told:
                warn(f"the replica at {each.http.url} gets no work: {self.problem(each)}")
            self._told = out

    async def relabel(self) -> None:
        """Give the others' version to the replicas that missed a change of an adapter."""
        for each in self.replicas:
            if (owed := each.owed_label) and not each.failure:
                with suppress(SidecarError):
                    await each.call(owed)
                    each.owed_label = None if each.owed_label == owed else each.owed_label

    def problem(self, replica: Replica, adapter: str | None = None) -> str | None:
        """Why it may not have work now."""
        if problem := replica.failure or self.staleness(replica, adapter):
            return problem
        if replica.owed_label:
            return "its weight version is not the others'"
        return None if replica.is_in_step else "it is not paused or released as the others are"

    def staleness(self, replica: Replica, adapter: str | None = None) -> str | None:
        stamp, cure = replica.stamp(WEIGHTS), "send all weights through the router"
        if stamp is None:
            return f"its weights were changed without a router, or an update broke off; {cure}"
        if stamp < self.newest[WEIGHTS]:
            return f"it has missed an update; {cure}"
        if stamp == 0 and replica.status.source != self._source:
            return f"it was started from other weights; {cure}"
        # If none has the adapter, any may say so.
        if adapter and any(adapter in each.status.stamps for each in self.replicas):
            stamp = replica.stamp(adapter)
            if stamp is None or stamp < self.newest.get(adapter, 0):
                return f"it lacks the latest adapter {adapter!r}; load that again"
        return None

    def reachable(self) -> list[Replica]:
        if found := [each for each in self.replicas if not each.failure]:
            return found
        raise self.none_left({})

    def leaders(self) -> list[Replica]:
        """Those whose answers count: the ones that serve, or all if none does."""
        return [each for each in self.replicas if not self.problem(each)] or self.reachable()

    def none_left(self, failures: dict[Replica, str], adapter: str | None = None) -> Exception:
        causes = (
            f"{each.http.url}: {failures.get(each) or self.problem(each, adapter)}"
            for each in self.replicas
        )
        return EngineStateError("\n".join(["no replica can take the call.", *causes]))

    async def on_each(self, replicas: Iterable[Replica], send: Send) -> dict[Replica, Any]:
        """Each one's answer, or its error."""

        async def outcome(replica: Replica) -> Any:
            try:
                return await send(replica)
            except SidecarError as problem:
                return problem

        listed = list(replicas)
        return dict(zip(listed, await asyncio.gather(*map(outcome, listed)), strict=True))

    def answers(self, outcomes: dict[Replica, Any]) -> list[Any]:
        """A refusal is raised. A death is not, while another replica has answered."""
        for each in outcomes.values():
            if _is_refusal(each):
                raise each
        if found := [each for each in outcomes.values() if not isinstance(each, Exception)]:
            return found
        raise self.none_left({replica: str(each) for replica, each in outcomes.items()})

    async def ask_one(self, call: Call[Any]) -> Any:
        """Of the replicas with the newest weights."""
        await self.refresh()
        failures: dict[Replica, str] = {}
        for each in self.replicas:
            if not self.problem(each):
                try:
                    return await each.call(call)
                except Unavailable as problem:
                    failures[each] = str(problem)
        raise self.none_left(failures)

    async def ask_all(self, send: Send) -> list[Any]:
        await self.refresh()
        leaders = self.leaders()
        outcomes = await self.on_each(self.reachable(), send)
        return self.answers({each: outcomes[each] for each in outcomes if each in leaders})

    async def control(self, send: Send) -> Any:
        """Pause, release and their like. If a replica refuses, the others are put back."""
        await self.refresh()
        async with self._controlling:
            leaders, reachable = self.leaders(), self.reachable()
            # Busy ones refuse most, and released weights cannot be put back.
            busy = [each for each in leaders if each.status.num_unfinished]
            try:
                outcomes = await self.on_each(busy, send)
                if not any(map(_is_refusal, outcomes.values())):
                    outcomes |= await self.on_each(
                        (each for each in reachable if each not in busy), send
                    )
            except asyncio.CancelledError:  # only some may have heard of it
                for each in set(self.replicas) - {leaders[0]}:
                    each.is_in_step = False
                raise
            counted = {each: outcomes[each] for each in leaders if each in outcomes}
            done = {each for each in outcomes if not isinstance(outcomes[each], Exception)}
            is_refused = any(map(_is_refusal, counted.values()))
            for each in done if is_refused else set(self.replicas) - done:
                each.is_in_step = False
            if is_refused:
                await self._bring_in_step()
            return self.answers(counted)[0]

    async def join_group(self, call: weights.InitWeightsUpdateGroup) -> Any:
        """The replicas take a trainer's ranks from `rank_offset` on, in the order of their URLs."""
        await self.refresh()
        if lost := next((each for each in self.replicas if each.failure), None):
            raise WeightUpdateError(f"the replica at {lost.http.url} cannot join: {lost.failure}")
        first, world_size = call.rank_offset, call.world_size
        sizes = [each.status.tp_size for each in self.replicas]
        are_integers = isinstance(first, int) and isinstance(world_size, int)
        if not (are_integers and 1 <= first <= world_size - sum(sizes)):
            raise WeightUpdateError(
                f"the replicas take {sum(sizes)} ranks, so rank_offset must be from 1 to "
                f"world_size - {sum(sizes)}"
            )
        outcomes = await self.on_each(
            self.replicas,
            lambda each: each.call(replace(call, rank_offset=first + sum(sizes[: each.index]))),
        )
        if failed := [each for each in outcomes.values() if isinstance(each, Exception)]:
            await self.on_each(
                (each for each in outcomes if outcomes[each] not in failed),
                lambda each: each.call(weights.DestroyWeightsUpdateGroup(call.group_name)),
            )
            raise failed[0]
        return outcomes[self.replicas[0]]

    async def _bring_in_step(self) -> None:
        reached = [each for each in self.replicas if not each.failure]
        model = next((each for each in reached if each.is_in_step), None)
        for each in reached:
            if not each.is_in_step:
                with suppress(SidecarError):
                    if model:
                        await _imitate(each, await model.state())
                    each.is_in_step, model = True, model or each


async def _imitate(replica: Replica, wanted: dict[str, Any]) -> None:
    found = await replica.state()
    if wanted["is_paused"] > found["is_paused"]:
        await replica.call(control.PauseGeneration("retract"))
    if tags := set(found["released_tags"]) - set(wanted["released_tags"]):
        await replica.call(control.ResumeMemoryOccupation(tags))
    if tags := set(wanted["released_tags"]) - set(found["released_tags"]):
        await replica.call(control.ReleaseMemoryOccupation(tags))
    if wanted["is_update_open"] > found["is_update_open"]:
        await replica.call(weights.BeginWeightUpdate())
    if wanted["is_update_open"] < found["is_update_open"]:
        await replica.call(weights.EndWeightUpdate(partial=True))
    if wanted["is_paused"] < found["is_paused"]:
        await replica.call(control.ContinueGeneration())


def _is_refusal(outcome: Any) -> bool:
    return isinstance(outcome, Exception) and not isinstance(outcome, Unavailable)
