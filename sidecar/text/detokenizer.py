"""Turns a growing list of tokens into text, without decoding it all again."""

import os
from collections.abc import Callable, Sequence

Decode = Callable[[list[int]], str]

_CONTEXT_TOKENS = 5
UNFINISHED = "\ufffd"  # what the first bytes of a character decode to
_MAX_PENDING_TOKENS = 32


class Detokenizer:
    """Decodes new tokens after the few before them, which decide on spaces and characters.

    `text` only ever grows. `pending` follows it, and may still change.
    """

    def __init__(self, decode: Decode, prompt: Sequence[int]) -> None:
        self.text = ""
        self.pending = ""
        self._decode = decode
        self._context = list(prompt[-_CONTEXT_TOKENS:])
        self._context_text = decode(self._context)
        self._pending_ids: list[int] = []

    @property
    def whole(self) -> str:
        return self.text + self.pending

    def extend(self, tokens: Sequence[int]) -> None:
        self._pending_ids += tokens
        whole = self._decode(self._context + self._pending_ids)
        if whole.startswith(self._context_text):
            self.pending = whole[len(self._context_text) :]
        elif self._context_text.endswith(UNFINISHED):  # the prompt ends within a character
            self.pending = whole[len(os.path.commonprefix([whole, self._context_text])) :]
        else:  # byte fallback lets a stray byte spoil the characters before it
            self.pending = self._decode(self._pending_ids)
        if not self.pending:  # skipped tokens make no context
            return
        if not self.pending.endswith(UNFINISHED):
            self._commit(len(self._pending_ids), self.pending)
        elif len(self._pending_ids) > _MAX_PENDING_TOKENS:
            self._commit_garbage(whole)

    def _commit(self, count: int, text: str) -> None:
        self.text += text
        self.pending = self.pending[len(text) :]
        self._context, self._pending_ids = self._pending_ids[:count], self._pending_ids[count:]
        self._context_text = self._decode(self._context)

    def _commit_garbage(self, whole: str) -> None:
        """Give up on invalid bytes: they never become a character, and are slow to decode again."""
        count = len(self._pending_ids) - _CONTEXT_TOKENS
        older = self._decode(self._context + self._pending_ids[:count])
        if whole.startswith(older):
            self._commit(count, self.pending[: len(self.pending) - len(whole) + len(older)])
