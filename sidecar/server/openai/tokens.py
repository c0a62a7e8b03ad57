"""The text, bytes and offsets of single tokens, for the entries of logprobs."""

import re
from collections.abc import Sequence
from functools import cached_property, partial

from sidecar.text.detokenizer import UNFINISHED, Detokenizer
from sidecar.text.tokenizer import Tokenizer

_FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")
# Byte-level BPE spells a visible Latin-1 byte as itself, and numbers the others from U+0100.
_INVISIBLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTE_OF = {chr(byte): byte for byte in range(256) if byte not in _INVISIBLE} | {
    chr(256 + index): byte for index, byte in enumerate(_INVISIBLE)
}


class Spellings:
    """Looks up each token's bytes, also when they are only part of a character."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer
        self._known: dict[int, bytes] = {}

    def bytes_of(self, token: int) -> bytes:
        if token not in self._known:
            self._known[token] = self._look_up(token)
        return self._known[token]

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
