"""The requests that have not ended, indexed so that ending some never walks all of them."""

from collections.abc import Hashable, Iterator

from sidecar.protocol.outputs import Sink
from sidecar.scheduler.request import Request


class UnfinishedRequests:
    """Finds requests by their call's sink, and by any rid that stands for them."""

    def __init__(self) -> None:
        self._by_rid: dict[str, Request] = {}
        self._by_owner: dict[Hashable, dict[Request, None]] = {}  # a sink, or a rid

    def __len__(self) -> int:
        return len(self._by_rid)

    def __iter__(self) -> Iterator[Request]:
        return iter(self._by_rid.values())

    def __contains__(self, rid: str) -> bool:
        return rid in self._by_rid

    def add(self, request: Request) -> None:
        self._by_rid[request.rid] = request
        for owner in {request.sink, request.rid, *request.parent_rids}:
            self._by_owner.setdefault(owner, {})[request] = None

    def remove(self, request: Request) -> None:
        del self._by_rid[request.rid]
        for owner in {request.sink, request.rid, *request.parent_rids}:
            owned = self._by_owner[owner]
            del owned[request]
            if not owned:
                del self._by_owner[owner]

    def find(self, owner: Sink | str) -> list[Request]:
        return [*self._by_owner.get(owner, ())]
