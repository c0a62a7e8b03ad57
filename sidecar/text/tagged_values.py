"""Arguments that a model writes between tags, where only the schema tells "1" from 1."""

import ast
import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import msgspec

ANNOTATIONS = frozenset(("title", "description", "default", "examples", "$schema", "$comment"))
DEFINITIONS = ("$defs", "definitions")
_MAX_PARTS = 256  # of a union, which may refer to itself
_MAX_DEPTH = 16
_PYTHONS = {"True": "true", "False": "false", "None": "null"}  # as Jinja prints them
_TYPES = {
    bool: {"boolean"}, int: {"integer", "number"}, float: {"number"}, type(None): {"null"},
    list: {"array"}, dict: {"object"}, str: set(),
}  # fmt: skip


class TaggedValue:
    """One argument's schema, as far as it decides whether a value is bare text or JSON."""

    def __init__(self, schema: Any, root: dict[str, Any]) -> None:
        self._types: set[str] = set()
        self._free_types: set[str] = set()  # of which any value is valid
        self.choices: list[str] = []  # the strings that it lists
        self.is_listed = True  # whether it allows nothing but those, and perhaps null
        parts = [*islice(_parts(schema, root, _MAX_DEPTH), _MAX_PARTS)]
        for part in parts:
            self._add(part)

    @property
    def is_any_text(self) -> bool:
        return "string" in self._free_types

    @property
    def is_nullable(self) -> bool:
        return "null" in self._free_types

    def read(self, text: str, is_strict: bool) -> Any:
        """Raises ValueError if a strict value is not what the grammar must have written."""
        if text in self.choices:
            return text
        types = self._free_types if is_strict else self._types
        is_json = is_strict and not self.is_any_text
        try:
            value = msgspec.json.decode(_PYTHONS.get(text.strip(), text))
        except (ValueError, RecursionError):
            if is_json:
                raise ValueError(text) from None
            return _python_literal(text) if types and "string" not in types else text
        kinds = _TYPES[type(value)]
        return value if is_json or kinds & types or (kinds and "string" not in types) else text

    def _add(self, part: dict[str, Any]) -> None:
        declared = part.get("type", [])
        listed = declared if isinstance(declared, list) else [declared]
        types = {each for each in listed if isinstance(each, str)}
        self._types |= types
        rules = part.keys() - ANNOTATIONS - {"type"}
        values = [part["const"]] if rules == {"const"} else part.get("enum")
        if types and not rules:
            self._free_types |= types
            self.is_listed &= types == {"null"}
        elif len(rules) == 1 and isinstance(values, list) and ("string" in types or not types):
            self.choices += [each for each in values if isinstance(each, str)]
            self.is_listed &= all(isinstance(each, str) for each in values)
        else:
            self.is_listed = False


def _python_literal(text: str) -> Any:
    """A list or a dict as Jinja prints it, and so as some models learn to. Or else the text."""
    if text.lstrip().startswith(("[", "{")):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return msgspec.json.decode(json.dumps(ast.literal_eval(text.strip())))
    return text


def value_of(key: str, parameters: dict[str, Any]) -> TaggedValue:
    properties = resolved(parameters, parameters).get("properties")
    return TaggedValue(properties.get(key) if isinstance(properties, dict) else {}, parameters)


def resolved(schema: dict[str, Any], root: dict[str, Any]) -> dict[str, Any]:
    """What a schema refers to, if it is only a reference to one of the root's definitions."""
    others = schema.keys() - ANNOTATIONS - {*DEFINITIONS}
    if others == {"$ref"} and isinstance(link := schema["$ref"], str):
        for name in DEFINITIONS:
            if isinstance(known := root.get(name), dict):
                found = known.get(link.removeprefix(f"#/{name}/"))
                if isinstance(found, dict):
                    return found
    return schema


def _parts(schema: Any, root: dict[str, Any], depth: int) -> Iterator[dict[str, Any]]:
    """The members of a union, and of the unions in it."""
    schema = resolved(schema, root) if isinstance(schema, dict) else {}
    members = schema.get("anyOf")
    if depth and isinstance(members, list) and members and schema.keys() - ANNOTATIONS == {"anyOf"}:
        for each in members:
            yield from _parts(each, root, depth - 1)
    else:
        yield schema
