"""The queue of requests that hold no KV, as groups with the same tokens."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable

from sidecar.scheduler.request import Request


class WaitingQueue:
    """A request that arrives while its twin waits joins that group, and is prefilled with it."""

    def __init__(self, forms_groups: bool) -> None:
        self._forms_groups = forms_groups
        self._groups: OrderedDict[Hashable, list[Request]] = OrderedDict()

    def __bool__(self) -> bool:
        return bool(self._groups)

    @property
    def head(self) -> list[Request]:
        return next(iter(self._groups.values()))

    def group(self, requests: Iterable[Request]) -> dict[Hashable, list[Request]]:
        if not self._forms_groups:
            return {request: [request] for request in requests}
        groups: dict[Hashable, list[Request]] = {}
        for request in requests:
            scoring = request.logprob_options if request.first_unscored is not None else None
            key = (request.tokens.tobytes(), scoring, id(request.embeds), *request.salts.items())
            groups.setdefault(key, []).append(request)
        return groups

    def push_back(self, key: Hashable, group: list[Request]) -> None:
        self._groups.setdefault(key, []).extend(group)

    def push_front(self, group: list[Request]) -> None:
        """Nothing can join such a group, so a stream of twins cannot hold the head for ever."""
        key = object()
        self._groups[key] = group
        self._groups.move_to_end(key, last=False)

    def pop(self, count: int) -> list[Request]:
        """Take up to `count` members of the first group."""
        _, group = self._groups.popitem(last=False)
        if group[count:]:
            self.push_front(group[count:])
        return group[:count]

    def discard_finished(self) -> None:
        for key, group in list(self._groups.items()):
            group[:] = [request for request in group if not request.finish_reason]
            if not group:
                del self._groups[key]
