"""The queue of requests that wait for pages of KV."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from itertools import islice

from sidecar.scheduler.request import Request


@dataclass
class _Group:
    """Requests that wait for one prefill. Others can join them by `key`."""

    key: Hashable
    members: OrderedDict[Request, None] = field(default_factory=OrderedDict)


class WaitingQueue:
    """Queues requests in groups with the same tokens, so that each group is prefilled once."""

    def __init__(self, forms_groups: bool) -> None:
        self._forms_groups = forms_groups
        self._groups: OrderedDict[Hashable, _Group] = OrderedDict()
        self._group_of: dict[Request, _Group] = {}

    def __bool__(self) -> bool:
        return bool(self._groups)

    def head(self, count: int) -> list[Request]:
        """Up to `count` members of the first group."""
        return [*islice(next(iter(self._groups.values())).members, count)]

    def group(self, requests: Iterable[Request]) -> dict[Hashable, list[Request]]:
        if not self._forms_groups:
            return {request: [request] for request in requests}
        groups: dict[Hashable, list[Request]] = {}
        for request in requests:
            scoring = request.logprob_options if request.first_unscored is not None else None
            key = (request.tokens.tobytes(), scoring, id(request.embeds), *request.salts.items())
            groups.setdefault(key, []).append(request)
        return groups

    def push_back(self, key: Hashable, requests: list[Request]) -> None:
        group = self._groups.setdefault(key, _Group(key))
        for request in requests:
            group.members[request], self._group_of[request] = None, group

    def push_front(self, requests: list[Request]) -> None:
        self.push_back(key := object(), requests)
        self._groups.move_to_end(key, last=False)

    def pop(self, count: int) -> list[Request]:
        """Take the head. Nothing can join the rest, so a stream of copies cannot hold the head."""
        taken = self.head(count)
        _, group = self._groups.popitem(last=False)
        group.key = object()
        self._groups[group.key] = group
        self._groups.move_to_end(group.key, last=False)
        for request in taken:
            self.discard(request)
        return taken

    def discard(self, request: Request) -> None:
        if group := self._group_of.pop(request, None):
            del group.members[request]
            if not group.members:
                del self._groups[group.key]
