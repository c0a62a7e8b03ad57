"""Answers another API's request by a chat. Its whole reply is built by the events of its stream."""

from collections.abc import AsyncIterator, Iterator
from typing import Any, Protocol

import msgspec
from msgspec.structs import replace
from starlette.responses import Response

from sidecar.errors import Unavailable
from sidecar.server.openai.chat import Chat
from sidecar.server.openai.chat_body import ChatBody
from sidecar.server.openai.fields import StreamOptions, refusal
from sidecar.server.responses import EventStream, json_response

Event = dict[str, Any]


class Writer(Protocol):
    """Builds one reply of an API, and yields the events that announce each step."""

    reply: dict[str, Any]

    def start(self, model: str, num_prompt_tokens: int) -> Iterator[Event]: ...

    def text(self, text: str, is_reasoning: bool) -> Iterator[Event]: ...

    def call(self, call_id: str, name: str, arguments: str) -> Iterator[Event]: ...

    def finish(self, choice: dict[str, Any], usage: dict[str, Any]) -> Iterator[Event]: ...

    def failure(self, problem: Exception) -> Event: ...


async def translated(chat: Chat, body: ChatBody, writer: Writer) -> Response:
    if body.stream:
        body = replace(body, stream_options=StreamOptions(True), return_token_ids=True)
    result = await chat(replace(body, separate_reasoning=True, rid=writer.reply["id"]))
    if isinstance(result, EventStream):
        return result.with_named_events(_events(result.events, writer))
    (choice,), usage = result["choices"], result["usage"]
    [*writer.start(result["model"], usage["prompt_tokens"])]
    [*_texts(choice, choice["message"], writer)]
    [*_end(choice, choice["message"].get("tool_calls", []), usage, writer)]
    return json_response(writer.reply)


async def _events(chunks: AsyncIterator[Any], writer: Writer) -> AsyncIterator[Event]:
    """Calls come last, as in a whole reply, though the model may write text behind one."""
    choice: dict[str, Any] = {}
    calls: list[Any] = []
    try:
        async for chunk in chunks:
            if chunk["choices"]:
                (choice,) = chunk["choices"]
                if "prompt_token_ids" in choice:
                    for event in writer.start(chunk["model"], len(choice["prompt_token_ids"])):
                        yield event
                calls += choice["delta"].get("tool_calls", ())
                events = _texts(choice, choice["delta"], writer)
            else:
                events = _end(choice, calls, chunk["usage"], writer)
            for event in events:
                yield event
    except Exception as problem:
        yield writer.failure(problem)


def _texts(choice: dict[str, Any], message: dict[str, Any], writer: Writer) -> Iterator[Event]:
    if choice["finish_reason"] == "abort":  # these APIs would show it as a finished answer
        raise aborted()
    for key in ("reasoning_content", "content"):
        if message.get(key):
            yield from writer.text(message[key], is_reasoning=key != "content")


def _end(choice: dict[str, Any], calls: list[Any], usage: Any, writer: Writer) -> Iterator[Event]:
    for call in calls:
        yield from writer.call(call["id"], **call["function"])
    yield from writer.finish(choice, usage)


def aborted() -> Unavailable:
    return Unavailable("the request was aborted before its answer was whole; send it again")


def read_part(value: Any, kind: Any, where: str, **defaults: Any) -> Any:
    """An object within a request. A null asks for nothing, as in a reply that is sent back."""
    if isinstance(value, dict):
        value = defaults | {key: each for key, each in value.items() if each is not None}
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as problem:
        reason, _, path = str(problem).partition(" - at `$")
        field = where.partition("[")[0].partition(".")[0]
        raise refusal(field, f"{reason}, at {where}{path.removesuffix('`')}") from None


def chat_tool(name: str, description: str, parameters: Any, is_strict: bool) -> dict[str, Any]:
    """A function as chat templates expect it."""
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function | ({"strict": True} if is_strict else {})}
