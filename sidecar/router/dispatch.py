"""Shares out a call's prompts, and moves those of a replica that is lost or has fallen behind."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

from sidecar.errors import RequestError, Unavailable
from sidecar.protocol.control import AbortRequest
from sidecar.router.batch import Batch, Row, samples_of
from sidecar.router.fleet import Fleet
from sidecar.router.placement import Placement
from sidecar.router.replay import Replay
from sidecar.router.replica import Replica
from sidecar.router.sessions import SessionHomes

_ABORTS_AT_ONCE = 64


@dataclass(eq=False)
class _Call:
    """A batch under way: where each row is, and what has come back."""

    batch: Batch
    emit: Callable[[Any], None] | None  # a stream's: None once all is taken, and then the replies
    untaken: set[Row]
    held: list[Any] = field(default_factory=list)  # replies that came before all was taken
    places: dict[Row, Replica] = field(default_factory=dict)
    answers: list[tuple[list[Row], Any]] = field(default_factory=list)
    replay: Replay = field(default_factory=Replay)


class Dispatcher:
    """Serves the calls that generate or score, each row on one replica."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self.sessions, self.placement = SessionHomes(fleet), Placement()
        self._calls: set[_Call] = set()
        self._rids: dict[str, tuple[_Call, Row]] = {}

    async def run(self, batch: Batch, emit: Callable[[Any], None] | None = None) -> Any:
        call = _Call(batch, emit, set(batch.rows))
        rids = {row.rid: (call, row) for row in batch.rows if row.rid}
        await self._fleet.refresh()  # meanwhile, a call that was just cancelled gives up its rids
        for rid in filter(self._rids.__contains__, rids):
            other, row = self._rids[rid]
            if row in other.places:
                raise RequestError(f"rid {rid!r} is in use by a running request")
        self._calls.add(call)
        self._rids |= rids
        try:
            await self._share_out(call, batch.rows, {})
        finally:
            self._calls.remove(call)
            for rid in rids:
                if self._rids.get(rid) == rids[rid]:
                    del self._rids[rid]
        return None if emit else batch.merged(call.answers)

    async def stream(self, batch: Batch) -> AsyncGenerator[Any, None]:
        queue: asyncio.Queue[Any] = asyncio.Queue()
        running = asyncio.create_task(self.run(batch, queue.put_nowait))
        running.add_done_callback(queue.put_nowait)
        try:
            while (event := await queue.get()) is not running:
                yield event
            running.result()
        finally:
            running.cancel()
            await asyncio.gather(running, return_exceptions=True)

    async def abort(self, abort: AbortRequest) -> int:
        async def send(replica: Replica) -> int:
            count = await replica.call(abort)
            # A server knows only the rids that were made from a batch's.
            rids = [
                row.rid
                for call in self._calls
                if abort.rid and call.batch.rid == abort.rid
                for row, place in call.places.items()
                if place is replica
            ]
            for start in range(0, len(rids), _ABORTS_AT_ONCE):
                some = rids[start : start + _ABORTS_AT_ONCE]
                count += sum(await asyncio.gather(*map(replica.call, map(AbortRequest, some))))
            return count

        return sum(await self._fleet.ask_all(send))

    async def _share_out(self, call: _Call, rows: list[Row], failures: dict[Replica, str]) -> None:
        shares: dict[Replica, list[Row]] = defaultdict(list)
        usable: dict[str | None, list[Replica]] = {}
        try:
            for row in rows:
                if row.adapter not in usable:
                    usable[row.adapter] = [
                        each
                        for each in self._fleet.replicas
                        if not (each in failures or self._fleet.problem(each, row.adapter))
                    ]
                replica = call.places[row] = self._place(call, row, usable[row.adapter], failures)
                replica.num_samples += row.num_samples
                shares[replica].append(row)
            await _all_or_none(self._serve(call, *share, failures) for share in shares.items())
        finally:
            _vacate(call, rows)

    def _place(
        self, call: _Call, row: Row, usable: list[Replica], failures: dict[Replica, str]
    ) -> Replica:
        if row.session is not None:
            return self.sessions.home(row.session, row.adapter, failures)
        if not usable:
            raise self._fleet.none_left(failures, row.adapter)
        tokens = row.tokens() if call.batch.generates else None
        loads = {each.index: each.load for each in usable}
        return self._fleet.replicas[
            self.placement.choose(tokens, row.salt(), row.num_samples, loads)
        ]

    async def _serve(
        self, call: _Call, replica: Replica, rows: list[Row], failures: dict[Replica, str]
    ) -> None:
        try:
            await replica.watched(
                (self._stream if call.emit else self._gather)(call, replica, rows)
            )
            return
        except RequestError as problem:
            if call.batch.is_split and problem.prompt is not None:  # it counts within its share
                problem.prompt = rows[problem.prompt].index
            raise
        except Unavailable as problem:
            cause = str(problem)
        finally:
            _vacate(call, rows)
        if rows := call.replay.restart(rows, replica.status.is_incremental, cause):
            await self._fleet.refresh()
            await self._share_out(call, rows, failures | {replica: cause})

    async def _gather(self, call: _Call, replica: Replica, rows: list[Row]) -> None:
        server_id = replica.status.server_id
        answer = await replica.http.call(call.batch.part(rows))
        await self._confirm(replica, server_id, rows)
        call.answers.append((rows, answer))

    async def _stream(self, call: _Call, replica: Replica, rows: list[Row]) -> None:
        assert call.emit
        server_id, samples, version = replica.status.server_id, samples_of(rows), None
        row_of = {sample: row for row in rows for sample in row.samples}
        async with aclosing(replica.http.events(call.batch.part(rows))) as events:
            await anext(events)
            if call.untaken:
                call.untaken.difference_update(rows)
                for each in () if call.untaken else (None, *call.held):
                    call.emit(each)
            async for reply in events:
                meta_info = reply["meta_info"]
                ending = (meta_info["finish_reason"] or {}).get("type")
                # A server that is stopping aborts what it has.
                if (
                    meta_info["weight_version"] != version
                    or ending == "abort"
                    or self._fleet.problem(replica)
                ):
                    version = meta_info["weight_version"]
                    await self._confirm(replica, server_id, rows)
                sample = samples[reply.get("index", 0)]
                if "index" in reply:
                    reply["index"] = sample
                if call.replay.is_new(sample, reply):
                    if ending and call.replay.has_finished(row_of[sample]):
                        _vacate(call, [row_of[sample]])
                    (call.held.append if call.untaken else call.emit)(reply)

    async def _confirm(self, replica: Replica, server_id: str, rows: list[Row]) -> None:
        """A reply counts only if its server still has the right weights after it."""
        await replica.poll()
        if replica.status.server_id != server_id:
            raise Unavailable("it was restarted")
        for adapter in {row.adapter for row in rows}:
            held = adapter if adapter in replica.status.stamps else None  # unless just unloaded
            if problem := replica.failure or self._fleet.staleness(replica, held):
                raise Unavailable(problem)


def _vacate(call: _Call, rows: list[Row]) -> None:
    for row in rows:
        if replica := call.places.pop(row, None):
            replica.num_samples -= row.num_samples


async def _all_or_none(works: Iterable[Coroutine[Any, Any, None]]) -> None:
    try:
        async with asyncio.TaskGroup() as group:
            for work in works:
                group.create_task(work)
    except ExceptionGroup as problems:
        first = problems.exceptions[0]
        raise first from first.__cause__
