"""Finds tool calls in a model's text, with the same result however the text is split."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec


class ToolFormat(NamedTuple):
    """The markers with which one family of models writes its tool calls."""

    opener: str
    closer: str = ""
    may_be_bare: bool = False  # whether calls that start the text need no opener
    name_end: str = ""  # if a name may also stand before the JSON, what follows it

    @property
    def markers(self) -> set[str]:
        return {self.opener, self.closer, self.name_end} - {""}


QWEN = ToolFormat("<tool_call>", "</tool_call>")
LLAMA3 = ToolFormat("<|python_tag|>", may_be_bare=True)
MISTRAL = ToolFormat("[TOOL_CALLS]", name_end="[ARGS]")
FORMATS = {"qwen": QWEN, "qwen25": QWEN, "llama3": LLAMA3, "mistral": MISTRAL}
REASONING = {"<think>": "</think>", "[THINK]": "[/THINK]"}  # each opener, and its closer

_SPACE, _SEPARATOR = re.compile(r"\s*"), re.compile(r"[\s;]*")
_WORD = re.compile(r"[^\s\[{]*")
_CALL_ID = "[CALL_ID]"
_MARKER_START = re.compile(r"[<\[]")


def format_of_template(source: str) -> ToolFormat | None:
    if MISTRAL.opener in source:
        return MISTRAL
    if QWEN.opener in source:  # some models put XML between the same tags
        return None if "<function=" in source or "<arg_key>" in source else QWEN
    return LLAMA3 if "<|start_header_id|>" in source and "ipython" in source else None


class ToolCall(NamedTuple):
    """A function that the model asks to call."""

    name: str
    arguments: str  # a JSON object, as the model wrote it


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
        self, form: ToolFormat, names: Collection[str], is_parallel: bool = True, begun: str = ""
    ) -> None:
        self._form, self._names, self._is_parallel = form, names, is_parallel
        self.num_calls = 0
        self._held = ""
        self._follows_content = False
        still_open = (
            end for start, end in REASONING.items() if begun.rfind(start) > begun.rfind(end)
        )
        self._reasoning_end = next(still_open, "")

    def feed(self, text: str, is_last: bool) -> tuple[str, list[ToolCall]]:
        """The content and the calls that `text` makes certain."""
        self._held += text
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
        name = held[at : _skip(_WORD, held, at)] if form.name_end else ""
        if name:
            at += len(name)
            if held.startswith(_CALL_ID[:2], at):
                at = _skip(_WORD, held, _after(_CALL_ID, held, at))
            at = _skip(_SPACE, held, _after(form.name_end, held, at))
        end = _end_of_json(held, at)
        calls = [ToolCall(name, held[at:end])] if name else _decode(held[at:end])
        if not calls or not all(
            call.name in self._names and call.arguments.startswith("{") for call in calls
        ):
            raise _NoCall
        if self.num_calls + len(calls) > 1 and not self._is_parallel:
            raise _NoCall
        if form.closer:
            end = _after(form.closer, held, _skip(_SPACE, held, end))
        self._held, self._follows_content = held[end:], False
        self.num_calls += len(calls)
        return calls


def _skip(pattern: re.Pattern[str], text: str, start: int) -> int:
    found = pattern.match(text, start)
    return found.end() if found else start


def _after(marker: str, text: str, start: int) -> int:
    if text.startswith(marker, start):
        return start + len(marker)
    raise _Unfinished if marker.startswith(text[start : start + len(marker)]) else _NoCall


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
