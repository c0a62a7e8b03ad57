"""Calls that all ranks make together. Each waits for the others, and they must be the same."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import msgspec

from sidecar.core.backend import Backend
from sidecar.distributed.links import Links
from sidecar.errors import EngineStateError, ErrorInfo, RequestError
from sidecar.notices import collecting_warnings, warn
from sidecar.protocol.call import Call
from sidecar.protocol.wire import Outcome

LANE = "calls"


class CollectiveCalls:
    """Makes sure that the ranks are in the same call, and shares rank 0's answer to it."""

    def __init__(self, links: Links, backend: Backend | None) -> None:
        self.links, self.backend = links, backend  # which only rank 0 has
        self._lock, self._num_rendezvous = threading.Lock(), 0

    @contextmanager
    def rendezvous(self, name: str, digest: str = "") -> Iterator[None]:
        """In the scope, the lane is this call's. `digest` is of requests that all must share."""
        with self._lock:
            self._num_rendezvous += 1
            names, digests = zip(*self.links.exchange(LANE, [name, digest]), strict=True)
            if len({*names}) > 1:
                made = ", ".join(f"rank {rank}: {each}" for rank, each in enumerate(names))
                raise EngineStateError(f"the ranks made different calls ({made}), so none was made")
            if len({*digests}) > 1:
                raise RequestError(
                    "the ranks passed different prompts or parameters; for each to pass its own, "
                    "start the engine with gather_prompts=True"
                )
            yield

    @contextmanager
    def checking(self) -> Iterator[None]:
        """A rank that refuses its arguments still meets the others, or its next call would."""
        before = self._num_rendezvous
        try:
            yield
        except Exception as problem:
            if self._num_rendezvous == before:
                refusal = f"refused, {ErrorInfo.of(problem).error()}"
                with suppress(EngineStateError), self.rendezvous(refusal):
                    pass
            raise

    def relay(self, call: Call[Any]) -> Any:
        """Rank 0's backend serves it for all, with that rank's arguments."""
        with self.rendezvous(call.path().removeprefix("/")):
            for each in () if self.backend else msgspec.structs.astuple(call):
                if isinstance(each, Iterator):  # rank 0's copy may need ours for its collectives
                    with suppress(Exception):  # rank 0's answer must still be taken
                        deque(each, maxlen=0)
            return self.on_first_rank(lambda: self.backend and self.backend.call(call))

    def on_first_rank(self, action: Callable[[], Any]) -> Any:
        """All get its result or its error, and its warnings."""
        if self.links.rank:
            return msgspec.convert(self.links.receive(LANE, is_due=False), Outcome).read()
        outcome = Outcome(0)
        try:
            with collecting_warnings(outcome.warnings):
                outcome.result = action()
        except Exception as problem:
            outcome.error = ErrorInfo.of(problem)
            self._share(outcome)
            raise
        except BaseException:
            self.links.fail("rank 0 was interrupted")
            raise
        self._share(outcome)
        return outcome.result

    def _share(self, outcome: Outcome) -> None:
        self.links.send(LANE, outcome)
        for each in outcome.warnings:
            warn(each)
