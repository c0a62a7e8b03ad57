"""A request to `/v1/responses`, and the chat that it stands for."""

from typing import Annotated, Any, ClassVar, Literal

import msgspec

from sidecar.protocol.call import like
from sidecar.protocol.openai_extensions import IDLE_IN_RESPONSES
from sidecar.server.openai.chat_body import ChatBody, Effort, Verbosity
from sidecar.server.openai.fields import (
    Count,
    NamedSchema,
    Part,
    ResponseFormat,
    StreamOptions,
    refusal,
)
from sidecar.server.openai.messages import (
    CalledFunction,
    EarlierCall,
    ImagePart,
    ImageUrl,
    Message,
    TextPart,
)
from sidecar.server.openai.tools import FunctionName, NamedTool
from sidecar.server.openai.translation import chat_tool, read_part

RENAMED = {"messages": "input", "response_format": "text", "max_new_tokens": "max_output_tokens"}


class _InputText(Part, tag="input_text"):
    text: str
    prompt_cache_breakpoint: Any = None  # every prefix is cached


class _OutputText(Part, tag="output_text"):
    text: str
    annotations: Any = None
    logprobs: Any = None
    parsed: Any = None  # the official client's copy of `text`


class _InputImage(Part, tag="input_image"):
    image_url: str
    detail: Literal["auto", "high"] = "auto"


class _ReasoningText(Part):
    text: str
    type: Literal["reasoning_text", "summary_text"]


class _Item(Part, kw_only=True):
    """The base of the entries of `input`."""

    id: str | None = None
    status: str | None = None


class _MessageItem(_Item, tag="message"):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Any]
    phase: str | None = None


class _ReasoningItem(_Item, tag="reasoning"):
    content: list[_ReasoningText] = []
    summary: list[_ReasoningText] = []


class _CallItem(_Item, tag="function_call"):
    call_id: str
    name: str
    arguments: str
    parsed_arguments: Any = None


class _ResultItem(_Item, tag="function_call_output"):
    call_id: str
    output: str | list[Any]
    name: str | None = None


_AnyItem = _MessageItem | _ReasoningItem | _CallItem | _ResultItem
_Named = tuple[str, _AnyItem]  # with its place in the request


class FunctionTool(Part):
    """An entry of `tools`. The server runs no tools of its own."""

    type: Literal["function"]
    name: str
    description: str = ""
    parameters: dict[str, Any] | None = None
    strict: bool = False
    output_schema: Any = None
    defer_loading: Literal[False] = False


class NamedFunction(Part):
    """A `tool_choice` that forces a call of one function."""

    type: Literal["function"]
    name: str


class TextFormat(Part):
    """Whether the answer must be JSON, and by which schema."""

    type: Literal["text", "json_object", "json_schema"]
    schema: dict[str, Any] | None = None
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # a schema always binds

    def __post_init__(self) -> None:
        if (self.type == "json_schema") != (self.schema is not None):
            raise ValueError("the type json_schema and the key schema go together")


class TextOptions(Part):
    """The `text` of a request."""

    format: TextFormat | None = None
    verbosity: Verbosity | None = None


class ReasoningOptions(Part):
    """The `reasoning` of a request. All of it is returned, in place of a summary."""

    effort: Effort | None = None
    summary: Literal["auto", "concise", "detailed"] | None = None


class ResponseBody(msgspec.Struct, kw_only=True):
    """The body of `/v1/responses`."""

    IDLE: ClassVar[dict[str, Any]] = IDLE_IN_RESPONSES | {
        "background": False, "truncation": "disabled", "service_tier": "auto", "top_logprobs": 0,
        "conversation": None, "prompt": None, "max_tool_calls": None, "context_management": [],
        "moderation": None, "prompt_cache_options": None, "prompt_cache_retention": None,
    }  # fmt: skip

    input: Annotated[Any, like(str | list[_AnyItem])] = []
    model: str | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    stream: bool = False
    stream_options: StreamOptions | None = None
    include: list[Literal["reasoning.encrypted_content"]] = []  # reasoning comes in the clear
    max_output_tokens: Count | None = None
    temperature: float | None = None
    top_p: float | None = None
    tools: Annotated[Any, like(list[FunctionTool])] = []
    tool_choice: Literal["none", "auto", "required"] | NamedFunction = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    chat_template_kwargs: dict[str, Any] = {}
    metadata: dict[str, str] | None = None
    user: str | None = None
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None

    @property
    def items(self) -> list[Any]:
        if isinstance(self.input, str):
            return [{"role": "user", "content": self.input}]
        return read_part(self.input, list, "input")

    def as_chat(self, earlier_items: list[Any]) -> ChatBody:
        items: list[_Named] = (
            [("", _MessageItem("system", self.instructions))] if self.instructions else []
        )
        for index, item in enumerate([*earlier_items, *self.items], -len(earlier_items)):
            where = f"input[{index}]"
            items.append((where, read_part(item, _AnyItem, where, type="message")))
        messages = [*map(_message, _grouped(items))]
        if not messages:
            raise refusal("input", "it is empty")
        listed = enumerate(read_part(self.tools, list, "tools"))
        tools = [read_part(each, FunctionTool, f"tools[{index}]") for index, each in listed]
        choice, form = self.tool_choice, self.text and self.text.format
        return ChatBody(
            model=self.model,
            messages=messages,
            stream=self.stream,
            max_tokens=self.max_output_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            tools=[chat_tool(x.name, x.description, x.parameters, x.strict) for x in tools] or None,
            tool_choice=choice if isinstance(choice, str) else NamedTool(FunctionName(choice.name)),
            parallel_tool_calls=self.parallel_tool_calls,
            response_format=_response_format(form) if isinstance(form, TextFormat) else None,
            reasoning_effort=self.reasoning.effort if self.reasoning else None,
            chat_template_kwargs=self.chat_template_kwargs,
        )


def _response_format(form: TextFormat) -> ResponseFormat:
    return ResponseFormat(form.type, None if form.schema is None else NamedSchema(form.schema))


def _grouped(items: list[_Named]) -> list[list[_Named]]:
    """The items of one answer make one message. So do the instructions at the start."""
    groups: list[list[_Named]] = []
    for named in items:
        item, last = named[1], groups[-1][-1][1] if groups else None
        role = _role(item)
        is_second_text = isinstance(item, _MessageItem) and isinstance(last, _MessageItem)
        joins = not is_second_text if role == "assistant" else role == "system" and len(groups) == 1
        if last and _role(last) == role and joins:
            groups[-1].append(named)
        else:
            groups.append([named])
    return groups


def _role(item: _AnyItem) -> Any:
    if isinstance(item, _MessageItem):
        return "system" if item.role == "developer" else item.role
    return "tool" if isinstance(item, _ResultItem) else "assistant"


def _message(group: list[_Named]) -> Message:
    where, first = group[0]
    if isinstance(first, _ResultItem):
        return Message("tool", _parts(first.output, f"{where}.output"), tool_call_id=first.call_id)
    role, parts, thoughts, calls = _role(first), list[TextPart | ImagePart](), [], []
    for where, item in group:
        if isinstance(item, _MessageItem):
            parts += [TextPart("\n\n")] if parts and role == "system" else []
            parts += _parts(item.content, f"{where}.content")
        elif isinstance(item, _ReasoningItem):
            thoughts += [each.text for each in item.content or item.summary]
        elif isinstance(item, _CallItem):
            calls.append(EarlierCall(CalledFunction(item.name, item.arguments), item.call_id))
    thought = "".join(thoughts)
    return Message(role, parts, reasoning_content=thought or None, tool_calls=calls or None)


def _parts(content: str | list[Any], where: str) -> list[TextPart | ImagePart]:
    if isinstance(content, str):
        return [TextPart(content)]
    kind = _InputText | _OutputText | _InputImage
    parts = (read_part(each, kind, f"{where}[{index}]") for index, each in enumerate(content))
    return [
        ImagePart(ImageUrl(each.image_url))
        if isinstance(each, _InputImage)
        else TextPart(each.text)
        for each in parts
    ]
