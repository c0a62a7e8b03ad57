"""Encodes text that is added to token ids, which must stay as they are."""

import os
from collections.abc import Sequence
from typing import Any

_CONTEXT_TOKENS = 16


class Continuation:
    """Gives added text the tokens that it has within the whole text.

    Encoded alone, it would get a space in front from SentencePiece, and start a word in WordPiece.
    Where a token of the whole text would span the joint, the new text gets the rest of that token.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._added = tokenizer.added_tokens_decoder
        self._size = len(tokenizer)
        self._model = getattr(getattr(tokenizer, "backend_tokenizer", None), "model", None)
        self._inner_mark = getattr(self._model, "continuing_subword_prefix", None) or ""
        self.special = {token: each.content for token, each in self._added.items() if each.special}
        special = [*self.special.values()]
        self._stand_ins = ["\n", *special[:1]]  # for a context that the text would merge with
        self._line_break = self.plain("\n")
        whole, bare = tokenizer.encode("a"), self.plain("a")
        # What the tokenizer puts before a text, such as a BOS.
        self.opening: list[int] = whole[: whole.index(bare[0])] if bare else []

    def encode(self, before: Sequence[int], text: str, gap: str = "") -> list[int]:
        """`gap` is the white space that ended the text of `before`, which its ids may lack."""
        if len(before) <= len(self.opening) and [*before] == self.opening[: len(before)]:
            return self.plain(text)
        tail = [each for each in before[-_CONTEXT_TOKENS:] if each < self._size]
        context = self.decode([*self._line_break, *tail])  # which keeps a leading space
        contexts = [context + gap * (not context[-1:].isspace()), *self._stand_ins]
        # Ordinary tokens may spell a special one, and are not read as that.
        if self._added.keys() & {*self.plain(context)[-1:]} - {*tail[-1:]}:
            del contexts[0]
        for each in contexts:
            if (ids := self._after(each, text)) is not None:
                return ids
        return self.plain(text)

    def plain(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def _after(self, context: str, text: str) -> list[int] | None:
        """None if the whole text's tokens cannot be cut where the context ends."""
        head, whole = self.plain(context), self.plain(context + text)
        end = len(os.path.commonprefix([head, whole]))
        if end == len(head):
            return whole[end:]
        owed, spelled = "".join(map(self._piece, head[end:])), ""
        while len(spelled) < len(owed) and end < len(whole) and whole[end] not in self._added:
            spelled, end = spelled + self._piece(whole[end]), end + 1
        if self._model is None or not spelled.startswith(owed):
            return None
        # The vocabulary's own model takes a piece as it is, and adds no space to it.
        rest = spelled[len(owed) :]
        pieces = self._model.tokenize(self._inner_mark + rest) if rest else []
        ids = [each.id for each in pieces] + whole[end:]
        return ids if self.decode(head + ids) == self.decode(whole) else None

    def _piece(self, token: int) -> str:
        return self._tokenizer.convert_ids_to_tokens(token).removeprefix(self._inner_mark)


def trailing_space(text: str) -> str:
    return text[-1:] if text[-1:].isspace() else ""
