"""The tokens that a grammar is matched against."""

from functools import cached_property
from typing import Any


class GrammarVocabulary:
    """llguidance takes any added token in angle brackets for a special one, which no text matches.

    A grammar that spells one out, as in `<think>.*</think>`, needs it as the text that it is.
    """

    def __init__(self, tokenizer: Any, vocab_size: int, eos_ids: list[int]) -> None:
        from llguidance.hf import from_tokenizer

        self.size, self._eos_ids = max(vocab_size, len(tokenizer)), eos_ids
        self._usual = from_tokenizer(tokenizer, self.size, eos_ids)
        self._tags = {
            token: each.content
            for token, each in tokenizer.added_tokens_decoder.items()
            if self._usual.is_special_token(token) and not (each.special or token in eos_ids)
        }

    def for_grammar(self, text: str, is_lark: bool) -> Any:
        """Lark has a syntax of its own for such tokens."""
        unescaped = text.replace("\\", "")
        has_tags = not is_lark and any(tag in unescaped for tag in self._tags.values())
        return self._with_tags_as_text if has_tags else self._usual

    @cached_property
    def _with_tags_as_text(self) -> Any:
        """It is slower, as llguidance then calls back into Python."""
        from llguidance import LLTokenizer, TokenizerWrapper

        source = _Tokens(self._usual, self._tags, self._eos_ids[0])
        return LLTokenizer(TokenizerWrapper(source), eos_token=self._eos_ids)


class _Tokens:
    """A tokenizer as `TokenizerWrapper` takes it."""

    bos_token_id = None

    def __init__(self, usual: Any, tags: dict[int, str], eos_id: int) -> None:
        self._usual, self.eos_token_id, ids = usual, eos_id, range(usual.vocab_size)
        self.tokens = [tags[i].encode() if i in tags else usual.decode_bytes([i]) for i in ids]
        self.special_token_ids = [i for i in ids if usual.is_special_token(i) and i not in tags]

    def __call__(self, text: bytes) -> list[int]:
        return self._usual.tokenize_bytes(text)
