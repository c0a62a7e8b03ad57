"""From a request's bytes to a checked struct."""

import json
import re
from typing import Any, TypeVar

import msgspec

from sidecar.errors import RequestError
from sidecar.options import nests_deeper, parse_options

MAX_DEPTH = 100

_Body = TypeVar("_Body", bound=msgspec.Struct)
_ESCAPED_SURROGATE = re.compile(r"\\ud[89a-f]", re.IGNORECASE)


def parse_json(data: bytes, what: str = "the body") -> Any:
    """It takes a BOM, and `-Infinity` as Python writes it, which bans a token in `logit_bias`."""
    try:
        text = data.decode("utf-8-sig")
        value = json.loads(text)
        if _ESCAPED_SURROGATE.search(text):
            json.dumps(value, ensure_ascii=False).encode()
        brackets = text.count("[") + text.count("{")
        is_too_deep = brackets > MAX_DEPTH and nests_deeper(value, MAX_DEPTH)
    except RecursionError:
        is_too_deep = True
    except UnicodeError as problem:
        raise RequestError(f"{what} is not valid Unicode in UTF-8: {problem}") from None
    except ValueError as problem:
        raise RequestError(f"{what} is not valid JSON: {problem}") from None
    if is_too_deep:
        raise RequestError(f"{what} is nested more than {MAX_DEPTH} levels deep")
    return value


def parse_body(value: Any, kind: type[_Body]) -> _Body:
    """A struct's `IDLE` maps fields that it lacks to the values at which they ask for nothing."""
    if not isinstance(value, dict):
        raise RequestError(f"the body must be a JSON object, not {type(value).__name__}")
    idle = getattr(kind, "IDLE", {})
    given = {
        name: each
        for name, each in value.items()
        if name not in idle or each not in (None, idle[name])
    }
    return parse_options(given, kind, "field", RequestError)


def like(annotation: Any) -> msgspec.Meta:
    """Describes a field in the OpenAPI spec, and leaves the checking to the engine."""
    return msgspec.Meta(extra_json_schema=schema_of(annotation))


def schema_of(annotation: Any) -> dict[str, Any]:
    """With each reference replaced by what it refers to."""
    (schema,), parts = msgspec.json.schema_components([annotation], ref_template="{name}")

    def inline(node: Any) -> Any:
        if isinstance(node, list):
            return [*map(inline, node)]
        if not isinstance(node, dict):
            return node
        if "$ref" in node:
            return inline(parts[node["$ref"]])
        return {key: inline(each) for key, each in node.items() if key != "discriminator"}

    return inline(schema)
