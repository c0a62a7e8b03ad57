"""Tells when a model has thought for as long as its `thinking_budget` allows."""

from array import array
from collections.abc import Collection

from sidecar.errors import RequestError
from sidecar.text.tokenizer import Tokenizer


class ThinkingTags:
    """The ids of `<think>` and `</think>`. A special token, such as a turn's end, also closes."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        added = tokenizer.added_ids if tokenizer else {}
        if not (tokenizer and {"<think>", "</think>"} <= added.keys()):
            problem = "thinking_budget needs a tokenizer with the tokens <think> and </think>"
            raise RequestError(problem, "thinking_budget")
        self.start, self.end = added["<think>"], added["</think>"]
        self.marks: Collection[int] = {self.start, self.end, *tokenizer.special_ids}


class ThinkingBudget:
    """Follows one sample. What its prompt has of an open thought counts too."""

    def __init__(self, tags: ThinkingTags, budget: int, prompt: array) -> None:
        self.tags, self._budget = tags, budget
        self._used: int | None = None  # None outside a thought
        self._has_output = False
        for used, token in enumerate(reversed(prompt)):
            if token in tags.marks:
                self._used = used if token == tags.start else None
                break

    @property
    def free_tokens(self) -> int:
        """How many of the next tokens are sampled freely, whatever they are."""
        return self._budget + 1 if self._used is None else max(self._budget - self._used, 0)

    def advance(self, token: int) -> None:
        """A second `<think>` buys no more, unless the prompt may only have mentioned the first."""
        if token == self.tags.start:
            self._used = self._used + 1 if self._has_output and self._used is not None else 0
        elif token in self.tags.marks:
            self._used = None
        elif self._used is not None:
            self._used += 1
        self._has_output = True
