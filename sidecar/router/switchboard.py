"""Stands where a client has its connection, and takes each route to the replicas that it is for."""

import asyncio
import hashlib
import itertools
import weakref
from collections import Counter
from collections.abc import (
    AsyncGenerator,
    Callable,
    Collection,
    Generator,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from sidecar.client.connection import Connection
from sidecar.client.loop import LoopThread, Work
from sidecar.client.tee import Tee
from sidecar.router.batch import SEQUENCES, Batch
from sidecar.router.dispatch import Dispatcher
from sidecar.router.fleet import Fleet
from sidecar.router.groups import join_group
from sidecar.router.replica import Replica
from sidecar.router.updates import UNLOAD, SendUpdate, Updates

_BEGIN = "/begin_weight_update"
_CONTROLS = (
    "/pause_generation", "/continue_generation", "/release_memory_occupation",
    "/resume_memory_occupation", _BEGIN, "/end_weight_update",
)  # fmt: skip
_DONE = object()


class Switchboard:
    """Its public methods run on the caller's thread, and its coroutines on the router's loop."""

    def __init__(self, connections: Sequence[Connection], random_seed: int) -> None:
        self.urls = [each.url for each in connections]
        self._fleet = Fleet(connections)
        self._dispatcher, self._updates = Dispatcher(self._fleet), Updates(self._fleet)
        self._random_seed, self._serials = random_seed, itertools.count()
        self._loop = LoopThread()
        self.close = weakref.finalize(self, self._loop.close)
        try:
            self._loop.run(self._fleet.connect())
        except BaseException:
            self.close()
            raise

    def get(self, path: str) -> Any:
        if path in ("/get_server_info", "/get_server_args"):
            return self._loop.run(self._info())
        return self._loop.run(self._fleet.ask_all(lambda each: each.http.async_get(path)))[0]

    def post(self, path: str, **fields: Any) -> Any:
        return self._loop.run(self._work(path, fields))

    async def async_post(self, path: str, **fields: Any) -> Any:
        return await self._loop.async_run(self._work(path, fields))

    def abort(self, **fields: Any) -> int:
        return self._loop.run(self._dispatcher.abort(fields))

    def flush(self) -> str:
        sending = self._fleet.ask_all(lambda each: each.http.async_flush())
        return self._loop.run(sending)[0]

    def events(self, path: str, **fields: Any) -> Generator[Any, None, None]:
        queue: SimpleQueue[Any] = SimpleQueue()
        job = self._loop.job(self._work(path, fields, queue.put))
        try:
            self._loop.start(job, lambda: queue.put(_DONE))
            while (event := queue.get()) is not _DONE:
                job.tell_warnings()
                yield event
            job.result()
        finally:
            job.cancel()

    async def async_events(self, path: str, **fields: Any) -> AsyncGenerator[Any, None]:
        queue: asyncio.Queue[Any] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def emit(event: Any) -> None:
            with suppress(RuntimeError):  # the loop was closed
                loop.call_soon_threadsafe(queue.put_nowait, event)

        job = self._loop.job(self._work(path, fields, emit))
        try:
            self._loop.start(job, lambda: emit(_DONE))
            while (event := await queue.get()) is not _DONE:
                job.tell_warnings()
                yield event
            job.result()
        finally:
            job.cancel()

    def upload(
        self, path: str, chunks: Iterator[bytes], query: dict[str, Any], names: Collection[str] = ()
    ) -> Any:
        """`chunks` is read once and on this thread, as it may run the trainer's collectives."""
        tee = Tee()

        async def send(replica: Replica, fields: dict[str, Any], headers: dict[str, str]) -> Any:
            with tee.reading() as body:
                return await replica.http.async_upload(path, body, fields, headers)

        async def sending() -> Any:
            try:
                return await self._send_tensors(path, query, send, names)
            finally:
                tee.give_up()

        job = self._loop.job(sending())
        try:
            self._loop.start(job)
            for chunk in itertools.chain(chunks, [None]):
                if not self._loop.run(tee.put(chunk)):
                    break
            return job.result()
        finally:
            job.cancel()

    def share(
        self, path: str, handles: dict[int, Any], options: dict[str, Any], names: Collection[str]
    ) -> Any:
        """`handles` has a set for each replica. Those that are sent are taken out."""

        async def send(replica: Replica, fields: dict[str, Any], headers: dict[str, str]) -> Any:
            body = fields | {"cuda_ipc_tensors": handles.pop(replica.index)}
            return await replica.http.async_send(path, body, headers)

        return self._loop.run(self._send_tensors(path, options, send, names))

    def _work(
        self, path: str, fields: dict[str, Any], emit: Callable[[Any], None] | None = None
    ) -> Work:
        if path in SEQUENCES:
            return self._dispatcher.run(Batch(path, fields, self._next_seed), emit)
        return self._route(path, fields)

    def _next_seed(self) -> int:
        text = f"{self._random_seed:x} {next(self._serials)}"
        return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest()) >> 1

    async def _route(self, path: str, fields: dict[str, Any]) -> Any:
        def send(replica: Replica) -> Any:
            return replica.http.async_post(path, **fields)

        def send_update(replica: Replica, fields: dict[str, Any], headers: dict[str, str]) -> Any:
            return replica.http.async_send(path, fields, headers)

        if path in _CONTROLS:
            if path == _BEGIN:
                self._updates.last_version = None
            return await self._fleet.control(send)
        match path:
            case "/open_session":
                return await self._dispatcher.sessions.open(fields["session_id"])
            case "/close_session":
                return await self._dispatcher.sessions.close(fields["session_id"])
            case "/get_weights_by_name":
                return await self._fleet.ask_one(send)
            case "/stop_profile":  # a replica that was idle has no trace
                outcomes = await self._fleet.on_each(self._fleet.reachable(), send)
                traces = [each for each in outcomes.values() if isinstance(each, dict)]
                return (traces or self._fleet.answers(outcomes))[0]
            case "/init_weights_update_group":
                return await join_group(self._fleet, fields)
        if path.startswith("/update_weights") or path in ("/load_lora_adapter", UNLOAD):
            return await self._send_tensors(path, fields, send_update, fields.get("names"))
        return (await self._fleet.ask_all(send))[0]

    async def _send_tensors(
        self, path: str, fields: dict[str, Any], send: SendUpdate, names: Collection[str] | None
    ) -> Any:
        if path == "/verify_weights":
            found = await self._fleet.ask_all(lambda each: send(each, fields, {}))
            return [name for each in found for name in each]
        if path == "/update_draft_weights":  # an old head costs only time, so none is tracked
            return (await self._fleet.ask_all(lambda each: send(each, fields, {})))[0]
        answer = await self._updates.apply(path, fields, send, names)
        self._dispatcher.placement.forget()
        return answer

    async def _info(self) -> dict[str, Any]:
        fleet = self._fleet
        await fleet.refresh()
        leaders = fleet.leaders()
        outcomes = await fleet.on_each(
            leaders, lambda each: each.http.async_get("/get_server_info")
        )
        infos = fleet.answers(outcomes)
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
