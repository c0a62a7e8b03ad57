"""The text, bytes and offsets of single tokens, for the entries of logprobs."""

import re
from collections.abc import Sequence
from functools import cache, cached_property, partial

from transformers.convert_slow_tokenizer import bytes_to_unicode

from sidecar.text.detokenizer import UNFINISHED, Detokenizer
from sidecar.text.tokenizer import Tokenizer

_FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")
_BYTE_OF = {letter: byte for byte, letter in bytes_to_unicode().items()}  # in byte-level BPE


class Spellings:
    """Looks up each token's bytes, also when they are only part of a character."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer
        self.bytes_of = cache(self._look_up)

    def label(self, token: int, as_id: bool) -> str:
        if as_id or self._tokenizer is None:
            return f"token_id:{token}"
        spelled = self.bytes_of(token)
        try:
            return spelled.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelled)

    @cached_property
    def _letter(self) -> list[int]:
        assert self._tokenizer is not None
        return self._tokenizer.encode(["a"], None, adds_special_tokens=False)[0].ids

    def _look_up(self, token: int) -> bytes:
        if self._tokenizer is None:
            return b""
        # After a letter, since SentencePiece drops the space of a text's first token.
        decode = partial(self._tokenizer.decode, skip_special=False, space_special=False)
        text = decode([*self._letter, token]).removeprefix(decode(self._letter))
        if UNFINISHED in text:
            piece = self._tokenizer.for_callers.convert_ids_to_tokens(token)
            if fallback := _FALLBACK_BYTE.fullmatch(piece):
                return bytes.fromhex(fallback[1])
            if all(each in _BYTE_OF for each in piece):
                return bytes(map(_BYTE_OF.__getitem__, piece))
        return text.encode()


class Offsets:
    """Where each token starts in a text. The tokens of one character share its offset."""

    def __init__(
        self, tokenizer: Tokenizer, before: Sequence[int], skip_special: bool, start: int = 0
    ) -> None:
        decode = partial(tokenizer.decode, skip_special=skip_special, space_special=False)
        self._text, self._start = Detokenizer(decode, before), start

    def extend(self, tokens: Sequence[int]) -> list[int]:
        offsets = []
        for token in tokens:
            whole = self._text.pending.rstrip(UNFINISHED)
            offsets.append(self._start + len(self._text.text) + len(whole))
            self._text.extend([token])
        return offsets
