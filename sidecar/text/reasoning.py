"""Splits the reasoning off the start of a model's text, however that text is split."""

from collections.abc import Iterable
from typing import Literal

REASONING = {"<think>": "</think>", "[THINK]": "[/THINK]"}  # each opener, and its closer
# SGLang's names. All but gpt-oss's stand for `<think>`.
ReasoningParserName = Literal[
    "qwen3", "qwen3-thinking", "glm45", "deepseek-r1", "deepseek-v3", "gpt-oss"
]


class ReasoningSplitter:
    """Reasoning starts the text, or the prompt has opened it. White space around it is dropped."""

    def __init__(self, opener: str, is_open: bool) -> None:
        self._opener, self.closer = opener, REASONING[opener]
        self._step = self._within if is_open else self._before
        self._held = ""
        self._has_thought = False

    def feed(self, text: str, is_last: bool) -> tuple[str, str]:
        """The reasoning and the rest that `text` makes certain."""
        self._held += text
        return self._step(is_last)

    def _before(self, is_last: bool) -> tuple[str, str]:
        start = self._held.lstrip()
        if start.startswith(self._opener):
            self._held, self._step = start[len(self._opener) :], self._within
        elif self._opener.startswith(start) and not is_last:
            return "", ""
        else:
            self._step = self._answer
        return self._step(is_last)

    def _within(self, is_last: bool) -> tuple[str, str]:
        held = self._held if self._has_thought else self._held.lstrip()
        thought, closer, rest = held.partition(self.closer)
        if closer:
            self._held, self._step = rest, self._after
            return thought.rstrip(), self._after(is_last)[1]
        thought = (held if is_last else held[: certain_length(held, [self.closer])]).rstrip()
        self._held = held[len(thought) :]
        self._has_thought |= bool(thought)
        return thought, ""

    def _after(self, is_last: bool) -> tuple[str, str]:
        self._held = self._held.lstrip()
        if self._held:
            self._step = self._answer
        return self._answer(is_last)

    def _answer(self, is_last: bool) -> tuple[str, str]:
        text, self._held = self._held, ""
        return "", text


def open_reasoning(begun: str) -> str:
    """The opener of the reasoning that an answer's start leaves open, if it does."""
    return next(
        (start for start, end in REASONING.items() if begun.rfind(start) > begun.rfind(end)), ""
    )


def certain_length(text: str, markers: Iterable[str]) -> int:
    """The length of `text` without an end that may be the start of a marker."""
    starts = ((text.rfind(each[0], -len(each)), each) for each in markers)
    found = (at for at, marker in starts if at >= 0 and marker.startswith(text[at:]))
    return min(found, default=len(text))
