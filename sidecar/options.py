"""Turns a caller's keyword arguments into a checked struct."""

import os
import re
from collections.abc import Mapping
from typing import Any, Literal, TypeVar, get_args, get_origin

import msgspec

from sidecar.errors import SidecarError, suggest

_Struct = TypeVar("_Struct", bound=msgspec.Struct)


def parse_options(
    given: Mapping[str, Any], kind: type[_Struct], noun: str, error: type[SidecarError]
) -> _Struct:
    """Refuse unknown names and bad values by name. `None` asks for the default."""
    fields = kind.__struct_fields__
    for name in given:
        if name not in fields:
            raise error(f"unsupported {noun} {name!r}{suggest(name, fields)}")
    values = {name: _plain(value) for name, value in given.items() if value is not None}
    try:
        return msgspec.convert(values, kind, str_keys=True)
    except msgspec.ValidationError as problem:
        found = re.fullmatch(r"(.*) - at (?:`key` in )?`\$\.(\w+).*", str(problem), re.DOTALL)
        if not found:
            raise error(f"bad {noun}: {problem}") from None
        reason, name = found.groups()
        if choices := _choices(kind.__annotations__[name]):
            reason = f"use one of {', '.join(map(repr, choices))}"
        raise error(f"bad {noun} {name}={given[name]!r:.80}: {reason}") from None


def _choices(annotation: Any) -> list[str]:
    literals = [each for each in (annotation, *get_args(annotation)) if get_origin(each) is Literal]
    return [choice for literal in literals for choice in get_args(literal)]


def _plain(value: Any, depth: int = 1) -> Any:
    """Paths, and numpy's and torch's numbers and arrays, as Python's own types."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if depth and isinstance(value, Mapping):
        return {_plain(key, 0): _plain(item, 0) for key, item in value.items()}
    if depth and isinstance(value, list | tuple | set | frozenset | range):
        return [item if type(item) is int else _plain(item, 0) for item in value]
    return value
