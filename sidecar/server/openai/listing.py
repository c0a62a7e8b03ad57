"""Makes ids that sort by age, and finds and paginates files and batches by them."""

import secrets
import time
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from starlette.exceptions import HTTPException

_Item = TypeVar("_Item")


def new_id(prefix: str) -> str:
    return f"{prefix}{time.time_ns():016x}{secrets.token_hex(4)}"


def find(items: Mapping[str, _Item], noun: str, wanted: str) -> _Item:
    if wanted not in items:
        raise HTTPException(404, f"there is no {noun} with the id {wanted!r:.80}")
    return items[wanted]


def page(items: Iterable[Any], after: str | None, limit: int, order: str) -> dict[str, Any]:
    """One page of a list. `after` may be gone, as when a client deletes what it lists."""
    is_rising = order == "asc"
    rest = [
        item for item in items if not after or (item.id > after if is_rising else item.id < after)
    ]
    data = sorted(rest, key=lambda item: item.id, reverse=not is_rising)[:limit]
    return {
        "object": "list",
        "data": data,
        "first_id": data[0].id if data else None,
        "last_id": data[-1].id if data else None,
        "has_more": len(rest) > limit,
    }
