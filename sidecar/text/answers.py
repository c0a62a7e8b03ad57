"""What a request expects of the model's text, and the parser that follows from that."""

from collections.abc import Mapping
from typing import NamedTuple

from sidecar.text.harmony import HarmonyParser
from sidecar.text.reasoning import ReasoningSplitter, open_reasoning
from sidecar.text.tool_calls import Parsed, ToolCallParser
from sidecar.text.tool_formats import HARMONY, Signature, ToolFormat


class AnswerForm(NamedTuple):
    """The parts that an answer may have."""

    form: ToolFormat | None  # of its calls
    functions: Mapping[str, Signature]
    is_parallel: bool = True
    opener: str = ""  # of its reasoning, if it may start with that
    splits: bool = False  # whether reasoning is split off, or stays in the content
    begun: str = ""  # what the prompt already has of the answer

    def parser(self) -> "AnswerParser | HarmonyParser":
        if self.form is HARMONY:
            return HarmonyParser(self.functions, self.is_parallel)
        return AnswerParser(self)


class AnswerParser:
    """Splits a stream of text into reasoning, content and tool calls."""

    def __init__(self, answer: AnswerForm) -> None:
        form, functions, is_parallel, opener, splits, begun = answer
        is_open = splits and bool(opener) and open_reasoning(begun) == opener
        self._reasoning = ReasoningSplitter(opener, is_open) if splits and opener else None
        self.closer = self._reasoning.closer if self._reasoning else ""
        self._calls = form and ToolCallParser(form, functions, is_parallel, begun * (not is_open))

    @property
    def num_calls(self) -> int:
        return self._calls.num_calls if self._calls else 0

    def feed(self, text: str, is_last: bool) -> Parsed:
        thought, text = self._reasoning.feed(text, is_last) if self._reasoning else ("", text)
        content, calls = self._calls.feed(text, is_last) if self._calls else (text, [])
        return Parsed(thought, content, calls)
