"""A request's tools: which the model sees, and the schema that forces a call of them."""

from typing import Annotated, Any, Literal

import msgspec

from sidecar.server.openai.fields import Part, refusal
from sidecar.text.tool_formats import Signature

_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}


class Function(Part):
    """A function that the model may call, with the schema of its arguments."""

    name: Annotated[str, msgspec.Meta(min_length=1, max_length=256)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    defer_loading: Literal[False] | None = None


class Tool(Part):
    """An entry of a request's `tools`."""

    function: Function
    type: Literal["function"] = "function"
    defer_loading: Literal[False] | None = None


class FunctionName(Part):
    """The function that a `tool_choice` names."""

    name: str


class NamedTool(Part):
    """A `tool_choice` that forces a call of one function."""

    function: FunctionName
    type: Literal["function"] = "function"


ToolChoice = Literal["none", "auto", "required"] | NamedTool


def callable_functions(tools: Any, choice: ToolChoice) -> dict[str, Function]:
    """Check `tools`, and return the functions that `choice` lets the model call, by name."""
    try:
        listed = [] if tools is None else msgspec.convert(tools, list[Tool])
    except msgspec.ValidationError as problem:
        raise refusal("tools", str(problem).replace("`$", "`tools")) from None
    functions = {tool.function.name: tool.function for tool in listed}
    if len(functions) < len(listed):
        raise refusal("tools", "two functions have the same name")
    if isinstance(choice, NamedTool):
        if (name := choice.function.name) not in functions:
            raise refusal("tool_choice", f"tools has no function {name!r:.80}")
        return {name: functions[name]}
    if choice == "required" and not functions:
        raise refusal("tool_choice", "a call is required, and there are no tools")
    return {} if choice == "none" else functions


def signature_of(function: Function, must_call: bool) -> Signature:
    """A call that is forced is also held to its schema."""
    schema, is_strict = function.parameters or _NO_PARAMETERS, must_call or bool(function.strict)
    if is_strict and schema.get("type", "object") != "object":
        raise refusal("tools", f"the parameters of {function.name!r} must have the type object")
    return Signature(schema, is_strict)


def schema_of_calls(functions: dict[str, Function], allows_several: bool) -> dict[str, Any]:
    call = {"anyOf": [_schema_of_call(*each) for each in enumerate(functions.values())]}
    return {"type": "array", "items": call, "minItems": 1} if allows_several else call


def _schema_of_call(index: int, function: Function) -> dict[str, Any]:
    # With an id of its own, a schema stays the root that its references start from.
    arguments: dict[str, Any] = {"$id": f"urn:tool:{index}", "type": "object"}
    arguments |= function.parameters or _NO_PARAMETERS
    arguments.pop("$schema", None)  # older drafts overlook an id that stands beside a reference
    return {
        "type": "object",
        "properties": {"name": {"const": function.name}, "arguments": arguments},
        "required": ["name", "arguments"],
        "additionalProperties": False,
    }
