"""Finds tool calls in a model's text, with the same result however the text is split."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from sidecar.text.reasoning import REASONING, open_reasoning
from sidecar.text.tagged_values import value_of
from sidecar.text.tool_formats import MISTRAL, Signature, Tags, ToolFormat

_SPACE, _SEPARATOR = re.compile(r"\s*"), re.compile(r"[\s;]*")
_WORD = re.compile(r"[^\s\[{]*")
_NAME, _KEY = re.compile(r'[^\s<>"]*'), re.compile(r'[^\n<>"]*')
_CALL_ID = "[CALL_ID]"
_MARKER_START = re.compile(r"[<\[]")
_LONG_CALL = 1024  # characters, from which an open call is read again only once it has grown by 1/8


class ToolCall(NamedTuple):
    """A function that the model asks to call."""

    name: str
    arguments: str  # a JSON object, as the model wrote it if it wrote JSON


class Parsed(NamedTuple):
    """What a piece of an answer's text has made certain."""

    reasoning: str
    content: str
    calls: list[ToolCall]


class _CallJson(msgspec.Struct, forbid_unknown_fields=True):
    """A call's JSON. An unknown key is refused, since it might hold the arguments."""

    name: str
    arguments: msgspec.Raw = msgspec.Raw()
    parameters: msgspec.Raw = msgspec.Raw()
    id: Any = None
    type: Any = None


class _NoCall(Exception):
    """No text that follows can make a call of this."""


class _Unfinished(Exception):
    """More text may make a call of this."""


class ToolCallParser:
    """Splits a stream of text into content and tool calls, each call whole once it is certain.

    Whitespace before a call and after the last is dropped. A call within reasoning is content.
    `begun` is what the prompt already has of the answer, which may have opened its reasoning.
    """

    def __init__(
        self,
        form: ToolFormat,
        functions: Mapping[str, Signature],
        is_parallel: bool = True,
        begun: str = "",
    ) -> None:
        self._form, self._functions, self._is_parallel = form, functions, is_parallel
        self.num_calls = 0
        self._held = ""
        self._awaited_length = 0
        self._follows_content = False
        self._reasoning_end = REASONING.get(open_reasoning(begun), "")

    def feed(self, text: str, is_last: bool) -> tuple[str, list[ToolCall]]:
        """The content and the calls that `text` makes certain."""
        self._held += text
        if len(self._held) < self._awaited_length and not is_last:
            return "", []
        content, calls = "", []
        while self._held:
            if self._reasoning_end:
                if not (thought := self._take_reasoning(is_last)):
                    break
                content += thought
                continue
            try:
                if not self._opens_reasoning():
                    calls += self._take_calls()
            except (_NoCall, _Unfinished) as reason:
                if isinstance(reason, _Unfinished) and not is_last:
                    break
                content += self._take_content()
        self._awaited_length = awaited_length(self._held)
        return content, calls

    def _opens_reasoning(self) -> bool:
        at = _skip(_SPACE, self._held, 0)
        for start, end in REASONING.items():
            with suppress(_NoCall):
                _after(start, self._held, at)
                if self._follows_content and end not in self._held:
                    raise _Unfinished  # an answer may merely mention the opener
                self._reasoning_end = end
        return bool(self._reasoning_end)

    def _take_reasoning(self, is_last: bool) -> str:
        """Through its closer, or else up to what may be the start of that."""
        held, closer = self._held, self._reasoning_end
        if closer in held:
            end = held.index(closer) + len(closer)
            self._reasoning_end, self._follows_content = "", False
        else:
            end = held.rfind(closer[0])
            if is_last or end < 0 or not closer.startswith(held[end:]):
                end = len(held)
        self._held = held[end:]
        return held[:end]

    def _take_content(self) -> str:
        """Up to where the next call, or reasoning, could start."""
        held = self._held
        if held.isspace():
            self._held = ""
            return held if self._follows_content or not self.num_calls else ""
        marker = _MARKER_START.search(held, _skip(_SPACE, held, 0) + 1)
        content = held[: marker.start() if marker else None].rstrip()
        self._held, self._follows_content = held[len(content) :], True
        return content

    def _take_calls(self) -> list[ToolCall]:
        held, form = self._held, self._form
        may_be_bare = form.may_be_bare and not self._follows_content
        at = _skip(_SEPARATOR if may_be_bare and self.num_calls else _SPACE, held, 0)
        if not (may_be_bare and held.startswith(("{", "["), at)):
            at = _skip(_SPACE, held, _after(form.opener, held, at))
        calls, end = (self._read_json if form.is_json else self._read_spelled)(held, at)
        if not calls or not all(
            call.name in self._functions and call.arguments.startswith("{") for call in calls
        ):
            raise _NoCall
        if self.num_calls + len(calls) > 1 and not self._is_parallel:
            raise _NoCall
        end = _after_words(form.closer, held, end)
        self._held, self._follows_content = held[end:], False
        self.num_calls += len(calls)
        return calls

    def _read_json(self, text: str, at: int) -> tuple[list[ToolCall], int]:
        """A call's JSON or a list of such. Mistral's may also have the name before the JSON."""
        name = text[at : _skip(_WORD, text, at)] if self._form.opener == MISTRAL.opener else ""
        if name:
            at += len(name)
            if text.startswith(_CALL_ID[:2], at):
                at = _skip(_WORD, text, _after(_CALL_ID, text, at))
            at = _skip(_SPACE, text, _after(MISTRAL.after_name, text, at))
        end = _end_of_json(text, at)
        return [ToolCall(name, text[at:end])] if name else _decode(text[at:end]), end

    def _read_spelled(self, text: str, at: int) -> tuple[list[ToolCall], int]:
        """The calls up to the closer, each with the format's markers around its parts."""
        form, calls = self._form, list[ToolCall]()
        while not calls or (form.before_name and not _comes(form.closer, text, at)):
            at = _after_words(form.before_name, text, at)
            name = text[at : _skip(_NAME, text, at)]
            at = _after_words(form.after_name, text, at + len(name))
            if name not in self._functions:
                raise _Unfinished if at == len(text) else _NoCall
            if form.tags:
                arguments, at = _read_tags(form.tags, self._functions[name], text, at)
            else:
                start = _skip(_SPACE, text, at)
                arguments = text[start : (at := _end_of_json(text, start))]
            calls.append(ToolCall(name, arguments))
            at = _after_words(form.after_arguments, text, at)
        return calls, at


def _read_tags(tags: Tags, signature: Signature, text: str, at: int) -> tuple[str, int]:
    """A call's arguments as JSON, and where they end."""
    arguments, closer = {}, tags.after_value.strip()
    while _comes(tags.before_key, text, at):
        at = _after_words(tags.before_key, text, at)
        key = text[at : (at := _skip(_KEY, text, at))]
        is_json = bool(tags.after_json_key) and _comes(tags.after_json_key, text, at)
        at = _after_words(tags.after_json_key if is_json else tags.after_key, text, at)
        if (end := text.find(closer, at)) < 0:
            raise _Unfinished
        value: Any = text[at:end]
        if tags.after_key.endswith("\n"):
            value = value.removeprefix("\n").removesuffix("\n")
        try:
            if is_json:
                value = msgspec.json.decode(value)
            elif not tags.after_json_key:
                value = value_of(key, signature.schema).read(value, signature.is_strict)
        except (ValueError, RecursionError):
            raise _NoCall from None
        if key in arguments:
            raise _NoCall
        arguments[key], at = value, end + len(closer)
    return json.dumps(arguments, ensure_ascii=False), at


def awaited_length(held: str) -> int:
    """A long unfinished call is read again only once it has grown by a part, to stay linear."""
    return len(held) * 9 // 8 if len(held) > _LONG_CALL else 0


def after_json_object(text: str) -> int | None:
    """Where the text goes on, if it starts with an object. White space around that is skipped."""
    with suppress(_NoCall, _Unfinished):
        if text.startswith("{", start := _skip(_SPACE, text, 0)):
            return _skip(_SPACE, text, _end_of_json(text, start))
    return None


def _skip(pattern: re.Pattern[str], text: str, start: int) -> int:
    found = pattern.match(text, start)
    return found.end() if found else start


def _after(marker: str, text: str, start: int) -> int:
    if text.startswith(marker, start):
        return start + len(marker)
    raise _Unfinished if marker.startswith(text[start : start + len(marker)]) else _NoCall


def _after_words(marker: str, text: str, start: int) -> int:
    """As `_after`, with any white space before each of the marker's words."""
    for word in marker.split():
        start = _after(word, text, _skip(_SPACE, text, start))
    return start


def _comes(marker: str, text: str, start: int) -> bool:
    with suppress(_NoCall):
        _after_words(marker, text, start)
        return True
    return False


def _end_of_json(text: str, start: int) -> int:
    if text[start : start + 1] not in ("{", "[", ""):
        raise _NoCall
    try:
        end = json.JSONDecoder().raw_decode(text, start)[1]
        msgspec.json.decode(text[start:end], type=msgspec.Raw)  # Python's own reader takes NaN
    except (ValueError, RecursionError):
        raise _Unfinished from None
    return end


def _decode(text: str) -> list[ToolCall]:
    try:
        written = msgspec.json.decode(text if text[0] == "[" else f"[{text}]", type=list[_CallJson])
    except (ValueError, RecursionError):
        raise _NoCall from None
    if any(each.arguments and each.parameters for each in written):
        raise _NoCall
    return [
        ToolCall(each.name, bytes(each.arguments or each.parameters).decode() or "{}")
        for each in written
    ]
