"""Checks the types in a checkpoint's JSON files. Unchecked, "false" would count as true."""

from typing import Any, TypeVar

import msgspec

from sidecar.errors import ConfigError

_Kind = TypeVar("_Kind")


def check_types(content: Any, kind: type[_Kind], file: str, strict: bool = True) -> _Kind:
    """Unless `strict`, "258" and 258.0 are read as the integer that they mean."""
    try:
        return msgspec.convert(content, kind, strict=strict)
    except msgspec.ValidationError as problem:
        raise ConfigError(f"{file} is not valid: {problem}") from None
