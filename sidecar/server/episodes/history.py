"""Tells which earlier sample a request goes on from, and what text its prompt adds to that."""

import hashlib
import json
import os
import secrets
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from sidecar.errors import RequestError
from sidecar.server.openai.chat_plan import Prompt
from sidecar.server.openai.messages import CalledFunction, EarlierCall, Message
from sidecar.text.reasoning import REASONING


def history_keys(prompt: Prompt, messages: list[Message]) -> Iterator[bytes]:
    """A key for each prefix of a conversation, from the empty one on."""
    yield (key := _digest(b"", [prompt.tools, prompt.variables]))
    for message in messages:
        yield (key := key_after(key, message))


def key_after(key: bytes, message: Message) -> bytes:
    """It overlooks what a client's round trip changes in an answer: ids, spacing, keys' order."""
    if message.role != "assistant":
        return _digest(key, [message.role, message.name, message.text])
    calls = [(each.function.name, _arguments(each.function)) for each in message.tool_calls or ()]
    thought, text = message.reasoning_content or "", message.text
    for opener, closer in REASONING.items():  # LiteLLM moves a thought out of the content
        if not thought and closer in text:
            thought, _, text = text.lstrip().removeprefix(opener).partition(closer)
    return _digest(key, [thought.strip(), text.strip(), calls])


def text_after(prompt: Prompt, messages: list[Message], index: int, stop: str) -> str | None:
    """What the prompt has behind the sample that gave message `index`, and ended with `stop`.

    None if the template no longer shows the model that sample, or what came before it, as it did.
    """
    before, answer, later = messages[:index], messages[index], messages[index + 1 :]
    mark = secrets.token_hex(16)
    probe = _ending_with(answer, mark)
    try:
        _, found, tail = prompt.render_request([*before, probe, *later]).rpartition(mark)
        # Between the mark and the stop, only the markers that close a call were sampled.
        closers = (
            prompt.render([*before, probe], False).rpartition(mark)[2] if probe.tool_calls else ""
        )
        start = os.path.commonprefix([prompt.render(before, each) for each in (True, False)])
    except RequestError:
        return None
    if not found or (at := tail.find(stop)) < 0 or not closers.startswith(tail[:at].rstrip()):
        return None
    if not (prompt.text.startswith(start) and prompt.text.endswith(tail[at:])):
        return None
    shown = _squeezed(prompt.text[len(start) : len(prompt.text) - len(tail[at:])])
    if not all(_squeezed(each) in shown for each in (answer.reasoning_content or "", answer.text)):
        return None
    return tail[at + len(stop) :]


def _ending_with(answer: Message, mark: str) -> Message:
    """The answer, with `mark` as the last thing that the model chose in it."""
    if not answer.tool_calls:
        return replace(answer, content=mark)
    *calls, last = answer.tool_calls
    marked = EarlierCall(CalledFunction(last.function.name, {"key": mark}), last.id)
    return replace(answer, tool_calls=[*calls, marked])


def _arguments(function: CalledFunction) -> Any:
    with suppress(ValueError, RecursionError, TypeError):
        return json.loads(function.arguments or "{}")  # type: ignore[arg-type]
    return function.arguments


def _digest(key: bytes, value: Any) -> bytes:
    return hashlib.sha256(key + json.dumps(value, sort_keys=True).encode()).digest()


def _squeezed(text: str) -> str:
    return "".join(text.split())
