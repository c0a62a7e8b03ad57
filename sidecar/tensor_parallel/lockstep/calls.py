"""Calls that all ranks make together. Each waits for the others, and they must be the same."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from sidecar.distributed.links import Links
from sidecar.errors import EngineStateError, RequestError, describe_error, error_named
from sidecar.notices import collecting_warnings, warn

LANE = "calls"


class Calls:
    def __init__(self, links: Links) -> None:
        self.links = links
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
    def attending(self) -> Iterator[None]:
        """A rank that refuses its arguments still meets the others, or its next call would."""
        before = self._num_rendezvous
        try:
            yield
        except Exception as problem:
            if self._num_rendezvous == before:
                _, message = describe_error(problem)
                with suppress(EngineStateError), self.rendezvous(f"refused, {message}"):
                    pass
            raise

    def on_first_rank(self, action: Callable[[], Any]) -> Any:
        """All get its result or its error, and its warnings."""
        warnings: list[str] = []
        if self.links.rank:
            result, error, warnings = self.links.receive(LANE, is_due=False)
            problem = error and error_named(*error)
        else:
            result = problem = None
            try:
                with collecting_warnings(warnings):
                    result = action()
            except Exception as raised:
                problem = raised
            except BaseException:
                self.links.fail("rank 0 was interrupted")
                raise
            self.links.send(LANE, [result, problem and describe_error(problem), warnings])
        for each in warnings:
            warn(each)
        if problem:
            raise problem
        return result


class Relay:
    """Stands for an object that only rank 0 has. That rank's arguments count."""

    def __init__(self, calls: Calls, target: Any) -> None:
        self._calls, self._target = calls, target

    def __getattr__(self, name: str) -> Any:
        def call(*arguments: Any) -> Any:
            with self._calls.rendezvous(name):
                for each in arguments:  # rank 0's copy may need ours for its collectives
                    if isinstance(each, Iterator) and self._target is None:
                        with suppress(Exception):  # rank 0's answer must still be taken
                            deque(each, maxlen=0)
                return self._calls.on_first_rank(lambda: getattr(self._target, name)(*arguments))

        return call
