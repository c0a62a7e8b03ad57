"""A caller's JSON schema, as text from which the grammar compiler makes only valid output."""

import json
from collections.abc import Mapping
from typing import Any

from sidecar.errors import RequestError

MAX_SCHEMA_DEPTH = 64
_EXACT = 2**53  # the compiler holds numbers as floats, which skip integers from here on
_SIGNS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_MAPS_OF_NAMES = ("properties", "patternProperties", "$defs", "definitions")
_ANNOTATIONS = ("default", "examples")


def schema_text(given: Any) -> str:
    try:
        schema = json.loads(
            given.removeprefix("\ufeff")
            if isinstance(given, str)
            else json.dumps(given, default=_builtin)
        )
        if _depth(schema) <= MAX_SCHEMA_DEPTH:
            return json.dumps(_enforceable(schema), allow_nan=False)
    except RecursionError:
        pass
    except RequestError:
        raise
    except (TypeError, ValueError, OverflowError) as problem:
        raise RequestError(f"json_schema is not JSON: {problem}") from None
    raise RequestError(f"json_schema is nested more than {MAX_SCHEMA_DEPTH} levels deep")


def _builtin(value: Any) -> Any:
    """For other containers than dict and list, such as OmegaConf's."""
    return dict(value) if isinstance(value, Mapping) else list(value)


def _depth(node: Any) -> int:
    if not isinstance(node, dict | list):
        return 0
    return 1 + max(map(_depth, node.values() if isinstance(node, dict) else node), default=0)


def _enforceable(node: Any) -> Any:
    if isinstance(node, list):
        return [*map(_enforceable, node)]
    if not isinstance(node, dict):
        if isinstance(node, int) and abs(node) > _EXACT:
            raise RequestError(
                f"json_schema has the integer {node}, beyond 2**53; make it a string"
            )
        return node
    _check_key_count(node)
    return {key: _keyword(key, value) for key, value in node.items()}


def _keyword(key: str, value: Any) -> Any:
    if key in _ANNOTATIONS:
        return value
    if key in _MAPS_OF_NAMES and isinstance(value, dict):
        return {name: _enforceable(each) for name, each in value.items()}
    if key in _SIGNS and isinstance(value, int | float) and abs(value) > _EXACT:
        # A bound that is wider than needed, such as an int64's, is drawn in.
        return _SIGNS[key] * _EXACT if _SIGNS[key] * value > 0 else _enforceable(int(value))
    return _enforceable(value)


def _check_key_count(node: dict[str, Any]) -> None:
    """A grammar cannot keep the model from repeating a key of its own choice."""
    least, required = node.get("minProperties"), node.get("required")
    has_free_keys = node.get("additionalProperties") is not False or "patternProperties" in node
    num_required = len(required) if isinstance(required, list) else 0
    if has_free_keys and isinstance(least, int | float) and least > num_required + 1:
        raise RequestError("json_schema has a minProperties that a repeated key would meet")
