"""A conversation as OpenAI's clients send it, and as chat templates read it."""

import hashlib
import json
import re
import secrets
import string
from itertools import pairwise
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from sidecar.errors import RequestError
from sidecar.models.vision import VisionSpec
from sidecar.server.bodies import parse_json
from sidecar.server.openai.fields import Part, refusal

_ID_LENGTH = 9  # Mistral's templates take no other


class TextPart(Part, tag="text"):
    """A text in a message's content."""

    text: str


class ImageUrl(Part):
    """An image as a `data:` URL."""

    url: str
    detail: Literal["auto", "high"] | None = None  # the model's processor sets the size


class ImagePart(Part, tag="image_url"):
    """An image in a message's content."""

    image_url: ImageUrl


class CalledFunction(Part):
    """The function and the arguments of an earlier tool call."""

    name: str
    arguments: str | dict[str, Any]
    parsed_arguments: Any = None  # the official client's copy of `arguments`


class EarlierCall(Part):
    """A tool call in the history of a chat."""

    function: CalledFunction
    id: str | None = None
    type: Literal["function"] = "function"
    index: int | None = None  # left over from a stream


class Message(Part):
    """One turn of a chat."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart | ImagePart] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[EarlierCall] | None = None
    tool_call_id: str | None = None
    # The official client has these in a reply that it sends back.
    refusal: None = None
    audio: None = None
    function_call: None = None
    annotations: Annotated[list[Any], msgspec.Meta(max_length=0)] | None = None
    parsed: Any = None
    # SGLang's.
    phase: None = None
    prefix: None = None
    tools: None = None

    def __post_init__(self) -> None:
        if self.tool_calls and self.role != "assistant":
            raise ValueError("only an assistant's message has tool_calls")
        if self.content is None and self.role != "assistant":
            raise ValueError("the message has no content")

    @property
    def parts(self) -> list[TextPart | ImagePart]:
        if not isinstance(self.content, list):
            return [TextPart(self.content or "")]
        if self.role != "tool":
            return self.content
        # An MCP tool gives each entry of a list as a text of its own, and 1, 2 must not read as 12.
        return [
            TextPart(f"\n{each.text}")
            if isinstance(each, TextPart) and isinstance(before, TextPart)
            else each
            for before, each in pairwise([None, *self.content])
            if each
        ]

    @property
    def text(self) -> str:
        return "".join(each.text for each in self.parts if isinstance(each, TextPart))


class Dialect(NamedTuple):
    """What a chat template needs of its messages, where templates differ."""

    has_short_ids: bool
    has_parts: bool  # even for a plain text
    has_text_arguments: bool  # and no content beside calls, where there is no text
    has_thinking: bool  # as the name of `reasoning_content`, and beside calls no content


def image_urls(messages: list[Message], vision: VisionSpec | None) -> list[str]:
    urls = [
        part.image_url.url
        for message in messages
        for part in message.parts
        if isinstance(part, ImagePart)
    ]
    if urls and vision is None:
        raise refusal("messages", "they have an image_url, and the model takes no images")
    for url in urls:
        if not re.match(r"data:[^,]{0,200};base64,", url):
            raise refusal(
                "messages",
                f"the image_url {url!r:.80} is no data: URL in base64, and nothing is fetched",
            )
    return urls


def new_call_id() -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(_ID_LENGTH))


def for_template(message: Message, dialect: Dialect) -> dict[str, Any]:
    def call_id(given: str | None) -> str | None:
        is_short = re.fullmatch(f"[a-zA-Z0-9]{{{_ID_LENGTH}}}", given or "")
        if not (given and dialect.has_short_ids) or is_short:
            return given
        return hashlib.sha256(given.encode()).hexdigest()[:_ID_LENGTH]

    def function(called: CalledFunction) -> dict[str, Any]:
        arguments: Any = _arguments(called)
        if dialect.has_text_arguments:
            arguments = json.dumps(arguments, ensure_ascii=False)
        return {"name": called.name, "arguments": arguments}

    calls = [
        _present(id=call_id(call.id), type="function", function=function(call.function))
        for call in message.tool_calls or ()
    ]
    shown = _present(
        role="system" if message.role == "developer" else message.role,
        content=_content(message.parts, dialect.has_parts),
        name=message.name,
        reasoning_content=message.reasoning_content,
        tool_calls=calls or None,
        tool_call_id=call_id(message.tool_call_id),
    )
    if dialect.has_text_arguments and calls and not shown["content"]:
        shown["content"] = None
    if dialect.has_thinking and (thinking := message.reasoning_content):
        if calls and message.text:
            thinking, shown["content"] = f"{thinking}\n\n{message.text}", ""
        shown["thinking"] = thinking
    return shown


def _content(parts: list[TextPart | ImagePart], needs_parts: bool) -> str | list[dict[str, str]]:
    texts = [part.text for part in parts if isinstance(part, TextPart)]
    if len(texts) == len(parts) and not needs_parts:
        return "".join(texts)
    return [
        {"type": "text", "text": part.text} if isinstance(part, TextPart) else {"type": "image"}
        for part in parts
    ]


def _present(**values: Any) -> dict[str, Any]:
    """Drop the values that are None, since templates only ask whether a key is there."""
    return {key: value for key, value in values.items() if value is not None}


def _arguments(function: CalledFunction) -> dict[str, Any]:
    if isinstance(function.arguments, dict):
        return function.arguments
    what = f"the arguments string of a call of {function.name!r:.80}"
    try:
        arguments = parse_json(function.arguments.encode() or b"{}", what)
    except RequestError as problem:
        raise refusal("messages", str(problem)) from None
    if not isinstance(arguments, dict):
        raise refusal("messages", f"{what} is not a JSON object")
    return arguments
