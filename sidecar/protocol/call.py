"""The base of all calls: a public method's arguments as a value, and its form in HTTP."""

import re
from typing import Annotated, Any, ClassVar, Generic, TypeVar, get_args, get_origin

import msgspec

from sidecar.errors import RequestError, SidecarError

Result = TypeVar("Result")


def _snake_case(name: str) -> str:
    return re.sub(r"\B([A-Z])", r"_\1", name).lower()


class Call(msgspec.Struct, Generic[Result], tag=_snake_case):
    """A call whose result is a `Result`. Its class names its method, and its route.

    A caller in Python may put anything into a field, so whoever reads one checks it.
    """

    METHOD: ClassVar[str] = "POST"
    ERROR: ClassVar[type[SidecarError]] = RequestError  # for a body with a bad field
    ALIASES: ClassVar[dict[str, str]] = {}  # other names that a body may have for a field
    # Fields that we lack, at values that ask for nothing. A subclass adds its own. See `idle.py`.
    IDLE: ClassVar[dict[str, Any]] = {"rid": None, "http_worker_ipc": None}
    REPLY: ClassVar[dict[str, Any]] = {}  # the constant part of a reply that wraps its result
    RESULT_KEY: ClassVar[str | None] = None  # under which such a reply has the result

    @classmethod
    def path(cls) -> str:
        return f"/{cls.__struct_config__.tag}"

    @classmethod
    def to_body(cls, result: Result) -> Any:
        """The route's reply, as SGLang shapes it."""
        return cls.REPLY | {cls.RESULT_KEY: result} if cls.RESULT_KEY else cls.REPLY or result

    @classmethod
    def from_body(cls, body: Any) -> Result:
        return body[cls.RESULT_KEY] if cls.RESULT_KEY else body


def fields_of(options: type, base: type) -> type:
    """A subclass of `base` with each key of a TypedDict as a field, which is None by default."""

    def checked(hint: Any) -> Any:
        return Annotated[Any, get_args(hint)[1]] if get_origin(hint) is Annotated else hint | None

    fields = [(name, checked(hint), None) for name, hint in options.__annotations__.items()]
    return msgspec.defstruct(options.__name__, fields, bases=(base,), kw_only=True)


def like(annotation: Any) -> msgspec.Meta:
    """Describes a field in the OpenAPI spec, and leaves the checking to the engine."""
    return msgspec.Meta(extra_json_schema=schema_of(annotation))


def schema_of(annotation: Any) -> dict[str, Any]:
    """A JSON schema, with each reference replaced by what it refers to."""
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
