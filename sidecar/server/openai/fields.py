"""The fields that several of OpenAI's requests share, and refusals that name a field."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, ClassVar, Literal

import msgspec

from sidecar.errors import RequestError
from sidecar.protocol.call import like
from sidecar.protocol.openai_extensions import IDLE_EXTENSIONS
from sidecar.protocol.sampling_params import GRAMMAR_KINDS, SamplingParams

Count = Annotated[int, msgspec.Meta(ge=0)]
Prompts = Annotated[Any, like(str | list[str | int | list[int]])]


class Part(msgspec.Struct, forbid_unknown_fields=True):
    """The base of objects nested in a request, which refuse unknown keys."""


class StreamOptions(Part):
    """What a stream sends beside its choices."""

    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None
    continuous_usage_stats: Literal[False] | None = None
    include_internal_content: Literal[False] | None = None


class NamedSchema(Part):
    """The JSON schema of a `response_format`."""

    schema: dict[str, Any]
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # a schema always binds


class ResponseFormat(Part):
    """Whether the output must be JSON, and by which schema."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def __post_init__(self) -> None:
        if (self.type == "json_schema") != bool(self.json_schema):
            raise ValueError("the type json_schema and the key json_schema go together")


class SamplingBody(msgspec.Struct, kw_only=True):
    """The fields of both completion and chat requests. The engine checks its own for range."""

    IDLE: ClassVar[dict[str, Any]] = IDLE_EXTENSIONS

    model: str | None = None
    lora_path: str | list[str | None] | None = None
    user: str | None = None
    rid: str | list[str] | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    max_tokens: Count | None = None
    min_tokens: Count = 0
    seed: int | None = None
    n: int = 1
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    no_stop_trim: bool | None = None
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool | None = None

    response_format: ResponseFormat | None = None
    json_schema: str | dict[str, Any] | None = None
    regex: str | None = None
    ebnf: str | None = None

    @property
    def response_schema(self) -> dict[str, Any] | None:
        wanted = self.response_format
        if wanted is None or wanted.type == "text":
            return None
        return wanted.json_schema.schema if wanted.json_schema else {"type": "object"}

    def sampling_params(self, max_tokens: int | None) -> tuple[dict[str, Any], dict[str, str]]:
        """Return the engine's sampling parameters, and our field for each that it renames."""
        shared = (name for name in SamplingParams.__struct_fields__ if hasattr(self, name))
        params = {name: getattr(self, name) for name in shared}
        params.update(
            max_new_tokens=max_tokens, min_new_tokens=self.min_tokens, sampling_seed=self.seed
        )
        renamed = {"min_new_tokens": "min_tokens", "n": "n"}
        renamed["lora_path"] = "model" if self.lora_path is None else "lora_path"
        if (schema := self.response_schema) is not None:
            if taken := [name for name in GRAMMAR_KINDS if params[name] is not None]:
                raise refusal(
                    "response_format", f"it constrains the output, and so does {taken[0]}"
                )
            params["json_schema"], renamed["json_schema"] = schema, "response_format"
        return params, renamed


def texts_or_ids(field: str, given: Any) -> tuple[Any, Any]:
    """Sort a prompt field into `(texts, None)` or `(None, ids)`."""
    kinds = {*map(type, given)} if isinstance(given, list) else set()
    if isinstance(given, str) or kinds == {str}:
        return given, None
    if kinds == {int} or (kinds == {list} and all({*map(type, row)} == {int} for row in given)):
        return None, given
    raise refusal(field, "pass a string, a non-empty list of token ids, or a list of either")


def refusal(field: str, reason: str) -> RequestError:
    return RequestError(f"bad field {field}: {reason}", field)


@contextmanager
def naming_fields(renamed: Mapping[str, str]) -> Iterator[None]:
    """`renamed` maps the engine's arguments to the fields that they were made from."""
    try:
        yield
    except RequestError as problem:
        if problem.field is None or problem.field not in renamed:
            raise
        reason = str(problem).removeprefix(str(refusal(problem.field, "")))
        raise refusal(renamed[problem.field], reason) from None
