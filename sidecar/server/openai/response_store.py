"""The responses that a server remembers, in memory, for `previous_response_id`."""

from collections import OrderedDict
from typing import Any, NamedTuple

import msgspec

from sidecar.server.openai.fields import refusal
from sidecar.server.openai.records import find

MAX_RESPONSES = 2**18
MAX_BYTES = 2**29


class _Stored(NamedTuple):
    """A response, and the items that it added to the one before it. Both are JSON."""

    previous_id: str | None
    items: bytes
    response: bytes


class ResponseStore:
    """Beyond its limits, it forgets the responses that were used longest ago."""

    def __init__(self) -> None:
        self._stored: OrderedDict[str, _Stored] = OrderedDict()
        self._num_bytes = 0

    def add(self, response: dict[str, Any], input_items: list[Any]) -> None:
        items, whole = map(msgspec.json.encode, (input_items + response["output"], response))
        self._stored[response["id"]] = _Stored(response["previous_response_id"], items, whole)
        self._num_bytes += len(items) + len(whole)
        while len(self._stored) > MAX_RESPONSES or self._num_bytes > MAX_BYTES:
            self.delete(next(iter(self._stored)))

    def get(self, response_id: str) -> msgspec.Raw:
        return msgspec.Raw(find(self._stored, "response", response_id).response)

    def delete(self, response_id: str) -> None:
        stored = find(self._stored, "response", response_id)
        del self._stored[response_id]
        self._num_bytes -= len(stored.items) + len(stored.response)

    def history(self, response_id: str | None) -> list[bytes]:
        """The items of this response and all before it, oldest first, as a JSON list for each."""
        found = []
        while response_id is not None:
            if response_id not in self._stored:
                raise refusal(
                    "previous_response_id",
                    f"the response {response_id!r:.80} was not stored, or is deleted or forgotten; "
                    "send the whole conversation as input",
                )
            self._stored.move_to_end(response_id)
            response_id, items, _ = self._stored[response_id]
            found.append(items)
        return found[::-1]
