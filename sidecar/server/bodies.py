"""From a request's bytes to a checked struct."""

import asyncio
import json
import re
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
import numpy as np

from sidecar.errors import RequestError
from sidecar.protocol.parsing import parse_options

MAX_DEPTH = 100
MAX_CONTAINERS = 2**21
MAX_STRINGS = 2**23
_SMALL_BYTES = 2**16  # quicker to parse than to hand to a thread
_BLOCK_BYTES = 2**20
_NO_MARKS = bytes(set(range(256)) - set(b'"[]{}'))
_SQUARE = bytes.maketrans(b"{}", b"[]")

_Body = TypeVar("_Body", bound=msgspec.Struct)
_Parsed = TypeVar("_Parsed")
_ESCAPED_SURROGATE = re.compile(r"\\ud[89a-f]", re.IGNORECASE)


async def parsed(data: bytes, parse: Callable[[bytes], _Parsed]) -> _Parsed:
    """A large body is parsed on a thread, so that other clients get their turn."""
    return parse(data) if len(data) <= _SMALL_BYTES else await asyncio.to_thread(parse, data)


def parse_json(data: bytes, what: str = "the body") -> Any:
    """It takes a BOM, and `-Infinity` as Python writes it, which bans a token in `logit_bias`."""
    _check_structure(data, what)
    try:
        text = data.decode("utf-8-sig")
        value = json.loads(text)
        if _ESCAPED_SURROGATE.search(text):
            json.dumps(value, ensure_ascii=False).encode()
    except UnicodeError as problem:
        raise RequestError(f"{what} is not valid Unicode in UTF-8: {problem}") from None
    except ValueError as problem:
        raise RequestError(f"{what} is not valid JSON: {problem}") from None
    return value


def _check_structure(data: bytes, what: str) -> None:
    """On the bytes, since an empty list takes 20 times its size once it is parsed."""
    if len(data) <= _SMALL_BYTES and data.count(b"[") + data.count(b"{") <= MAX_DEPTH:
        return
    data = data.replace(b"\\\\", b"").replace(b'\\"', b"")  # so each quote opens or ends a string
    num_quotes = num_containers = depth = 0
    for start in range(0, len(data), _BLOCK_BYTES):
        block = data[start : start + _BLOCK_BYTES].translate(_SQUARE, _NO_MARKS)
        marks = np.frombuffer(block, np.uint8)
        is_quote = marks == ord('"')
        is_in_string = np.logical_xor.accumulate(is_quote) ^ bool(num_quotes % 2)
        opens = marks[~(is_quote | is_in_string)] == ord("[")
        depths = depth + np.where(opens, 1, -1).cumsum()
        depth = depths[-1] if len(depths) else depth
        num_quotes += int(is_quote.sum())
        num_containers += int(opens.sum())
        if depths.max(initial=0) > MAX_DEPTH:
            raise RequestError(f"{what} is nested more than {MAX_DEPTH} levels deep")
        if num_containers > MAX_CONTAINERS:
            raise RequestError(f"{what} has more than {MAX_CONTAINERS} lists and objects")
        if num_quotes > 2 * MAX_STRINGS:
            raise RequestError(f"{what} has more than {MAX_STRINGS} strings and keys")


def parse_body(value: Any, kind: type[_Body]) -> _Body:
    """By the struct's fields, and its `IDLE`, `ALIASES` and `ERROR` as `Call` describes them."""
    if not isinstance(value, dict):
        raise RequestError(f"the body must be a JSON object, not {type(value).__name__}")
    return parse_options(value, kind, "field", getattr(kind, "ERROR", RequestError))
