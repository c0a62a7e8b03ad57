"""The way from each rank's frontend to rank 0's core, and back."""

import hashlib
import itertools
from array import array
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import msgspec
import numpy as np

from sidecar.errors import EngineStateError, RequestError, StepFault
from sidecar.protocol.generate import EngineRequest
from sidecar.protocol.outputs import EngineOutput, Sink
from sidecar.protocol.wire import Report, Submit
from sidecar.tensor_parallel.lockstep.calls import LANE, CollectiveCalls

_REPORTS, _CANCELS = "reports", "cancels"  # lanes

_Reports = list[tuple[int | None, Report]]  # each for one rank or all; its id is a sample's place


class CollectiveRequests:
    """Submits requests from all ranks: the same ones, or with `gathers` each rank's own."""

    def __init__(self, calls: CollectiveCalls, gathers: bool) -> None:
        self._calls, self._links, self._backend = calls, calls.links, calls.backend
        self._gathers, self._ids = gathers, itertools.count()
        self._open: dict[int, _OwnCall] = {}
        self._rounds = WeakValueDictionary[int, _Round]()  # on rank 0, while the core has them
        self._links.handlers |= {_REPORTS: self._take_packed, _CANCELS: self._cancel}
        self._links.when_failed(self._fail_all)

    def submit(self, requests: list[EngineRequest], sink: Sink) -> Future[None]:
        with self._calls.checking():
            packed = _pack(requests) if self._gathers and self._links.rank else None
            digest = "" if self._gathers else _digest(requests)
        with self._calls.rendezvous("own requests" if self._gathers else "requests", digest):
            call = next(self._ids)
            self._open[call] = _OwnCall(sink, requests)
            others = self._links.collect(LANE, packed)[1:] if self._gathers else []
            try:
                self._calls.on_first_rank(lambda: self._start(call, requests, others))
            except BaseException:
                del self._open[call]
                raise
        taken: Future[None] = Future()
        taken.set_result(None)
        return taken

    def cancel(self, sink: Sink) -> None:
        for call, own in list(self._open.items()):
            if own.sink == sink and self._open.pop(call, None) is not None:
                message = [call, self._links.rank]
                self._links.send(_CANCELS, message) if self._links.rank else self._cancel(message)

    def _start(self, call: int, own: list[EngineRequest], others: list[bytes]) -> None:
        assert self._backend
        parts = [own, *(msgspec.msgpack.decode(each, type=Submit).unpack() for each in others)]
        self._rounds[call] = round_ = _Round(partial(self._deliver, call), parts)
        self._backend.submit([each for part in parts for each in part], round_).result()

    def _cancel(self, message: list[int]) -> None:
        """One rank's leaving ends the call for all, as the others may depend on its going on."""
        call, rank = message
        if self._backend and (round_ := self._rounds.pop(call, None)):
            with suppress(EngineStateError):
                self._backend.cancel(round_)
                round_(EngineStateError(f"rank {rank} has left this call"))

    def _deliver(self, call: int, reports: _Reports) -> None:
        """From rank 0 to the ranks that they are for."""
        ranks = {rank for rank, _ in reports}
        with suppress(StepFault):
            if ranks != {0} and self._links.size > 1:
                to = ranks.pop() if len(ranks) == 1 else None
                self._links.send(_REPORTS, msgspec.msgpack.encode([call, reports]), to)
        self._take(call, reports)

    def _take_packed(self, data: bytes) -> None:
        self._take(*msgspec.msgpack.decode(data, type=tuple[int, _Reports]))

    def _take(self, call: int, reports: _Reports) -> None:
        for rank, report in reports:
            own = self._open.get(call) if rank in (None, self._links.rank) else None
            if own and own.take(report):
                self._open.pop(call, None)

    def _fail_all(self) -> None:
        for own in list(self._open.values()):
            own.sink(self._links.error())


class _OwnCall:
    """This rank's share of a call, whose requests it knows by its own rids."""

    def __init__(self, sink: Sink, requests: list[EngineRequest]) -> None:
        self.sink, self._rids = sink, [each.rid for each in requests]
        self._num_unfinished = len(requests)

    def take(self, report: Report) -> bool:
        """Whether it was the last."""
        if output := report.output:
            self.sink(msgspec.structs.replace(output, rid=self._rids[report.id]))
            self._num_unfinished -= bool(output.finish_reason)
        else:
            self.sink(report.read())
        return not self._num_unfinished


class _Round:
    """The sink of one call of all ranks.

    Each rank's last report waits for the others'. A rank that went on to its trainer's collectives
    while ours still ran could deadlock with them.
    """

    def __init__(
        self, deliver: Callable[[_Reports], None], parts: list[list[EngineRequest]]
    ) -> None:
        self._deliver = deliver
        ranks: list[Any] = [*range(len(parts))] if len(parts) > 1 else [None]
        self._places = {
            each.rid: (rank, place)
            for rank, part in zip(ranks, parts, strict=True)
            for place, each in enumerate(part)
        }
        if len(self._places) < sum(map(len, parts)):
            raise RequestError("two ranks gave the same rid")
        self._num_unfinished = dict(zip(ranks, map(len, parts), strict=True))
        self._last: _Reports = []

    def __call__(self, report: EngineOutput | Exception) -> None:
        if isinstance(report, Exception):
            return self._deliver([(None, Report.of(0, report))])
        rank, place = self._places[report.rid]
        self._num_unfinished[rank] -= bool(report.finish_reason)
        if self._num_unfinished[rank]:
            return self._deliver([(rank, Report(place, report))])
        self._last.append((rank, Report(place, report)))
        if len(self._last) == len(self._num_unfinished):
            self._deliver(self._last)


def _pack(requests: list[EngineRequest]) -> bytes:
    try:
        return msgspec.msgpack.encode(Submit.pack(0, requests))
    except (OverflowError, TypeError) as problem:
        raise RequestError(
            f"with gather_prompts, a request holds plain data, and names its processor: {problem}"
        ) from None


def _digest(requests: list[EngineRequest]) -> str:
    """Of what decides a reply, apart from rids and the noise, which are rank 0's."""
    digest = hashlib.blake2b(digest_size=8)
    encoder = msgspec.json.Encoder(enc_hook=_comparable, order="sorted")
    for each in requests:
        alike = msgspec.structs.replace(each, rid="", parent_rids=(), noise_key=0, images=None)
        images = [one.digest for _, one in each.images.placed] if each.images else ()
        digest.update(encoder.encode([alike, images]))
    return digest.hexdigest()


def _comparable(value: Any) -> Any:
    return value.tobytes() if isinstance(value, array | np.ndarray) else type(value).__name__
