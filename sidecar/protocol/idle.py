"""The rule for fields that other engines have and we lack: they may come if they ask for nothing.

A struct lists them in its `IDLE`, each with the value at which it asks for nothing.
"""

import json
from collections.abc import Mapping
from functools import cache
from typing import Any

ANY: Any = object()  # whatever the value, it makes no difference here


class OneOf(tuple[Any, ...]):
    """Several values that each ask for nothing."""

    def __new__(cls, *values: Any) -> "OneOf":
        return super().__new__(cls, values)


@cache
def idle_fields(kind: type) -> dict[str, Any]:
    """A struct's `IDLE`, with those of its bases."""
    tables = (vars(each).get("IDLE", {}) for each in reversed(kind.__mro__))
    return {name: value for table in tables for name, value in table.items()}


def without_idle(given: Mapping[str, Any], idle: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in given.items()
        if name not in idle or not asks_for_nothing(value, idle[name])
    }


def asks_for_nothing(value: Any, idle: Any) -> bool:
    """None never asks, nor does what is empty, or a list with an idle value for each prompt."""
    if idle is ANY or _is_idle(value, idle):
        return True
    return isinstance(value, list | tuple) and all(_is_idle(each, idle) for each in value)


def describe(idle: Any) -> str:
    """The end of a refusal."""
    if idle is None:
        return ", unless it is null"
    return f", unless it is {' or '.join(map(json.dumps, _choices(idle)))}"


def _choices(idle: Any) -> tuple[Any, ...]:
    return idle if isinstance(idle, OneOf) else (idle,)


def _is_idle(value: Any, idle: Any) -> bool:
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if not isinstance(value, str | int | float | list | dict):
        return value is None
    if isinstance(value, str | list | dict) and not value:
        return True
    is_flag = isinstance(value, bool)  # True equals 1, and does not mean it
    return any(value == each and is_flag == isinstance(each, bool) for each in _choices(idle))
