"""Tells that a text is too long without tokenizing it whole, which takes 200 times its size."""

from collections.abc import Callable, Sized

MAX_WHOLE_CHARACTERS = 2**21  # of a text that is tokenized whole, though too long, to count it
_CHUNK_CHARACTERS = 2**16
_TOKENS_PER_CUT = 128  # that cutting a word in two can add, at most
_USUAL_CHARACTERS_PER_TOKEN = 6  # a text below this much for each token is not worth two passes


def overflow_end(text: str, max_tokens: int, encode: Callable[[str], Sized]) -> int | None:
    """The length of a start of `text` that surely has more than `max_tokens`, if one is found."""
    if len(text) <= max(_CHUNK_CHARACTERS, _USUAL_CHARACTERS_PER_TOKEN * max_tokens):
        return None
    count = 0
    for end in range(_CHUNK_CHARACTERS, len(text), _CHUNK_CHARACTERS):
        count += len(encode(text[end - _CHUNK_CHARACTERS : end])) - _TOKENS_PER_CUT
        if count > max_tokens:
            return end
    return None
