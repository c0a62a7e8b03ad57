"""A request to `/v1/messages`, and the chat that it stands for."""

from typing import Annotated, Any, ClassVar, Literal

import msgspec

from sidecar.protocol.call import like
from sidecar.server.openai.chat_body import ChatBody, Effort
from sidecar.server.openai.fields import Count, NamedSchema, Part, ResponseFormat, refusal
from sidecar.server.openai.messages import (
    CalledFunction,
    EarlierCall,
    ImagePart,
    ImageUrl,
    Message,
    TextPart,
)
from sidecar.server.openai.tools import FunctionName, NamedTool, ToolChoice
from sidecar.server.openai.translation import chat_tool, read_part

RENAMED = {
    "stop": "stop_sequences", "response_format": "output_config", "thinking_budget": "thinking",
}  # fmt: skip


class _Cached(Part, kw_only=True):
    """The base of what may ask to be cached, as every prefix is."""

    cache_control: Any = None


class _Text(_Cached, tag="text"):
    text: str
    citations: Annotated[list[Any], msgspec.Meta(max_length=0)] = []
    parsed_output: Any = None  # the official client's copy of `text`


class _Base64(Part):
    type: Literal["base64"]
    media_type: Annotated[str, msgspec.Meta(pattern=r"^image/\w{1,20}$")]
    data: str


class _Image(_Cached, tag="image"):
    source: _Base64


class _Thinking(_Cached, tag="thinking"):
    thinking: str
    signature: str = ""


class _ToolUse(_Cached, tag="tool_use"):
    id: str
    name: str
    input: dict[str, Any]
    caller: Any = None


class _ToolResult(_Cached, tag="tool_result"):
    tool_use_id: str
    content: str | list[Any] = ""
    is_error: bool = False


_BLOCKS = {
    "system": _Text,
    "user": _Text | _Image | _ToolResult,
    "assistant": _Text | _Thinking | _ToolUse,
}


class Turn(Part):
    """An entry of `messages`."""

    role: Literal["system", "user", "assistant"]
    content: str | list[Any]


class Tool(_Cached):
    """An entry of `tools`. The server runs no tools of its own."""

    name: str
    input_schema: dict[str, Any]
    description: str = ""
    strict: bool = False
    type: Literal["custom"] = "custom"
    defer_loading: Literal[False] = False
    eager_input_streaming: Literal[False] = False


class Choice(Part):
    """A `tool_choice`."""

    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def __post_init__(self) -> None:
        if (self.type == "tool") != (self.name is not None):
            raise ValueError("the type tool and the key name go together")

    @property
    def for_chat(self) -> ToolChoice:
        if self.type == "tool":
            return NamedTool(FunctionName(self.name or ""))
        return "required" if self.type == "any" else self.type


class Thinking(Part):
    """Whether the model thinks, and for how long."""

    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = None
    display: Literal["summarized"] | None = None  # all of it is shown


class OutputFormat(Part):
    """The JSON schema of an answer."""

    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(Part):
    """The `output_config` of a request."""

    effort: Effort | None = None
    format: OutputFormat | None = None


class CountBody(msgspec.Struct, kw_only=True):
    """The body of `/v1/messages/count_tokens`: all that makes a prompt."""

    IDLE: ClassVar[dict[str, Any]] = {
        "service_tier": "auto", "speed": "standard", "container": None, "inference_geo": None,
        "diagnostics": None, "mcp_servers": [], "context_management": None,
    }  # fmt: skip

    messages: Annotated[list[Turn], msgspec.Meta(min_length=1)]
    model: str | None = None
    system: str | list[Any] | None = None
    tools: Annotated[Any, like(list[Tool])] = []
    tool_choice: Choice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    cache_control: Any = None
    chat_template_kwargs: dict[str, Any] = {}

    def as_chat(self) -> ChatBody:
        messages = _messages(Turn("system", self.system), "system") if self.system else []
        for index, turn in enumerate(self.messages):
            messages += _messages(turn, f"messages[{index}].content")
        if messages[-1].tool_calls:
            raise refusal("messages", "the last has a tool_use, and no tool_result follows")
        listed = enumerate(read_part(self.tools, list, "tools"))
        tools = [read_part(each, Tool, f"tools[{index}]") for index, each in listed]
        choice, config = self.tool_choice or Choice("auto"), self.output_config or OutputConfig()
        schema = NamedSchema(config.format.schema) if config.format else None
        effort, budget = config.effort, None
        if self.thinking and self.thinking.type == "disabled":
            effort = "none"
        elif self.thinking:
            effort, budget = effort or "default", self.thinking.budget_tokens
        return ChatBody(
            model=self.model,
            messages=messages,
            continue_final_message=messages[-1].role == "assistant",
            tools=[chat_tool(x.name, x.description, x.input_schema, x.strict) for x in tools]
            or None,
            tool_choice=choice.for_chat,
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            response_format=ResponseFormat("json_schema", schema) if schema else None,
            reasoning_effort=effort,
            thinking_budget=budget,
            chat_template_kwargs=self.chat_template_kwargs,
        )


class MessagesBody(CountBody, kw_only=True):
    """The body of `/v1/messages`."""

    max_tokens: Count
    stream: bool = False
    stop_sequences: list[str] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    metadata: dict[str, str | None] | None = None

    def as_chat(self) -> ChatBody:
        return msgspec.structs.replace(
            super().as_chat(), max_tokens=self.max_tokens, stream=self.stream,
            stop=self.stop_sequences, temperature=self.temperature, top_p=self.top_p,
            top_k=self.top_k,
        )  # fmt: skip


def _messages(turn: Turn, where: str) -> list[Message]:
    """Each tool result is a message, before that with the turn's other blocks."""
    blocks = _blocks(turn.content, _BLOCKS[turn.role], where)
    results = [_result(each, where) for each in blocks if isinstance(each, _ToolResult)]
    # The blocks of a system prompt are written apart, and would run together.
    parts = _parts(blocks, "\n\n" if turn.role == "system" else "")
    thought = "".join(each.thinking for each in blocks if isinstance(each, _Thinking))
    calls = [
        EarlierCall(CalledFunction(each.name, each.input), each.id)
        for each in blocks
        if isinstance(each, _ToolUse)
    ]
    rest = Message(turn.role, parts, reasoning_content=thought or None, tool_calls=calls or None)
    return results if results and not parts else [*results, rest]


def _result(block: _ToolResult, where: str) -> Message:
    parts = _parts(_blocks(block.content, _Text | _Image, f"{where}.content"))
    if block.is_error:  # templates have no place for that
        first = parts.pop(0) if parts and isinstance(parts[0], TextPart) else None
        parts.insert(0, TextPart(f"Error: {first.text if isinstance(first, TextPart) else ''}"))
    return Message("tool", parts, tool_call_id=block.tool_use_id)


def _blocks(content: str | list[Any], kind: Any, where: str) -> list[Any]:
    if isinstance(content, str):
        return [_Text(content)]
    return [read_part(each, kind, f"{where}[{index}]") for index, each in enumerate(content)]


def _parts(blocks: list[Any], separator: str = "") -> list[TextPart | ImagePart]:
    parts: list[TextPart | ImagePart] = []
    for each in blocks:
        if isinstance(each, _Text):
            parts.append(TextPart(separator * bool(parts) + each.text))
        elif isinstance(each, _Image):
            url = f"data:{each.source.media_type};base64,{each.source.data}"
            parts.append(ImagePart(ImageUrl(url)))
    return parts
