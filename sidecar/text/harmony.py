"""Reads gpt-oss's output: messages, each with a header that names a channel or a function."""

import re
from collections.abc import Collection

from sidecar.text.reasoning import certain_length
from sidecar.text.tool_calls import Parsed, ToolCall, after_json_object, awaited_length

START, CHANNEL, MESSAGE = "<|start|>", "<|channel|>", "<|message|>"
ENDS = ("<|end|>", "<|call|>", "<|return|>")
_HEADER_STARTS = (START, CHANNEL, "to=")
_END = re.compile("|".join(map(re.escape, ENDS)))
_RECIPIENT = re.compile(r"\bto=([^\s<]+)")
_ANALYSIS = re.compile(r"<\|channel\|>\s*analysis")


class HarmonyParser:
    """The analysis channel is reasoning, and a message to a function is a call.

    All else is content, as is a text that starts with no header. Headers are dropped, except that
    of a message to a recipient that is no call.
    """

    closer = ENDS[0]

    def __init__(self, names: Collection[str], is_parallel: bool = True) -> None:
        self._names, self._is_parallel = names, is_parallel
        self.num_calls = 0
        self._held, self._awaited_length = "", 0
        self._header: str | None = None  # of the message that is being read

    def feed(self, text: str, is_last: bool) -> Parsed:
        self._held += text
        if len(self._held) < self._awaited_length and not is_last:
            return Parsed("", "", [])
        reasoning, content, calls = "", "", []
        while self._read_header(is_last):
            header, held = self._header or "", self._held
            if recipient := _RECIPIENT.search(header):  # a string in its arguments may spell an end
                end = _END.match(held, after) if (after := after_json_object(held)) else None
            else:
                end = _END.search(held)
            if end or is_last:
                body = held[: end.start() if end else None]
                self._header, self._held = None, held[end.end() :] if end else ""
            elif recipient:
                break
            else:
                body = held[: certain_length(held, ENDS)]
                self._held = held[len(body) :]
            if recipient and (call := self._call(recipient[1], body.strip())):
                calls.append(call)
            elif recipient:
                content += header + MESSAGE + body
            elif _ANALYSIS.search(header):
                reasoning += body
            else:
                content += body
            if not end:
                break
        self._awaited_length = awaited_length(self._held)
        return Parsed(reasoning, content, calls)

    def _read_header(self, is_last: bool) -> bool:
        """Whether a message's body has begun."""
        if self._header is None:
            start = self._held.lstrip()
            if start.startswith(_HEADER_STARTS):
                if MESSAGE in start:
                    self._header, _, self._held = start.partition(MESSAGE)
            elif is_last or not any(each.startswith(start) for each in _HEADER_STARTS):
                self._header = ""
        return self._header is not None

    def _call(self, recipient: str, arguments: str) -> ToolCall | None:
        name = recipient.removeprefix("functions.")
        is_allowed = name in self._names and (self._is_parallel or not self.num_calls)
        if not (is_allowed and after_json_object(arguments) == len(arguments)):
            return None
        self.num_calls += 1
        return ToolCall(name, arguments)
