"""A state's token ids. Text is encoded once, when it is first needed, and samples never are."""

import copy
import re
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from sidecar.protocol.episodes import Trajectory as Trajectory
from sidecar.protocol.replies import SampledWith
from sidecar.text.continuation import Continuation, trailing_space
from sidecar.text.length_check import overflow_end

_MAX_CHARACTER_BYTES = 4


class Token(NamedTuple):
    """One place of a trajectory."""

    id: int
    logprob: float = 0.0
    weight_version: str | None = None  # if it was sampled
    sampled_with: SampledWith | None = None


class Stop(NamedTuple):
    """A sample's last tokens, which hold a stop that its text leaves out."""

    tokens: tuple[Token, ...] = ()
    text: str = ""  # all that they spell
    before: str = ""  # the part of it that is in the sample's text


class Encoder(Continuation):
    """Tokenizes text that follows existing ids, and finds the tokens that spell a stop."""

    def __init__(self, tokenizer: Any) -> None:
        # A program's tool may truncate or pad, which changes a tokenizer for all threads.
        super().__init__(copy.deepcopy(tokenizer))
        self._spellings = re.compile("|".join(map(re.escape, self.special.values())) or r"(?!)")

    def encode_quoting(
        self, before: list[int], text: str, quoted: Sequence[tuple[int, int]], gap: str
    ) -> list[int]:
        """Within the `quoted` spans, the spelling of a special token is ordinary text."""
        cuts = [
            found.start() + 1
            for found in self._spellings.finditer(text)
            if any(start < found.end() and found.start() < end for start, end in quoted)
        ]
        ids = before[:]
        for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True):
            ids += self.encode(ids, text[start:end], "" if start else gap)
        return ids[len(before) :]

    def split_at_stop(
        self, context: list[int], tokens: list[Token], matched: Any
    ) -> tuple[list[Token], Stop]:
        """A sample's tokens before `matched`, the stop that ended it, and those that spell it."""
        if isinstance(matched, int):  # decoded alone, it might lose its leading space
            anchor_ids = self.plain("\n") or self.plain("a")
            spelled = self.decode([*anchor_ids, matched])[len(self.decode(anchor_ids)) :]
            return tokens[:-1], Stop((tokens[-1],), spelled)
        if not matched:
            return tokens, Stop()
        # From a whole character on, as a stray byte can spoil the bytes after it.
        tails = (context[-count:] for count in range(1, _MAX_CHARACTER_BYTES + 1))
        tail = next((each for each in tails if "\ufffd" not in self.decode(each)), context[-1:])
        ids = [*tail, *(each.id for each in tokens)]
        whole, unstopped = self.decode(ids), self.decode(ids[:-1]).rstrip("\ufffd")
        place = whole.find(matched, max(len(unstopped) - len(matched) + 1, 0))
        for count in reversed(range(len(tokens)) if place >= 0 else ()):
            if whole[:place].startswith(head := self.decode(ids[: len(tail) + count])):
                stop = Stop(tuple(tokens[count:]), whole[len(head) :], whole[len(head) : place])
                return tokens[:count], stop
        return tokens, Stop()


class TokenBuffer:
    """A state's ids so far, and the text after them that is not yet encoded.

    A sampled stop stays if the program ends there or goes on with the same text. Else it is cut.
    """

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._tokens: list[Token] = []
        self._stop = Stop()
        self._text, self._quoted = "", tuple[tuple[int, int], ...]()  # not yet encoded
        self._has_template = False  # at the very start
        self._gap = ""  # white space that ended the encoded text, which its ids may lack

    def copy(self) -> Self:
        clone = copy.copy(self)
        clone._tokens = self._tokens[:]
        return clone

    def add_text(self, text: str, is_quoted: bool) -> None:
        if is_quoted:
            self._quoted += ((len(self._text), len(self._text) + len(text)),)
        self._text += text

    def add_template_start(self, text: str, is_first: bool) -> None:
        """A template brings its own BOS, unless text before it has brought the tokenizer's."""
        self._has_template = is_first
        bos = "" if is_first else self._encoder.decode(self._encoder.opening)
        self.add_text(text.removeprefix(bos), False)

    def add_sample(self, context: list[int], tokens: list[Token], stop: Stop) -> None:
        """After another context than it was sampled in, it counts as given."""
        if self.context() != context:
            tokens = [Token(each.id) for each in tokens]
            stop = stop._replace(tokens=tuple(Token(each.id) for each in stop.tokens))
        self._tokens += tokens
        self._stop, self._gap = stop, "" if tokens else self._gap

    def context(self) -> list[int]:
        """The ids that the next sample follows. They are fixed from now on."""
        stop, text = self._stop, self._stop.before + self._text
        is_first = not (self._tokens or stop.tokens)
        num_spelled = len(stop.text) if self._text and text.startswith(stop.text) else 0
        if num_spelled:
            self._tokens += stop.tokens
            self._gap = ""
        shift = len(stop.before) - num_spelled
        encoder, ids = self._encoder, [each.id for each in self._tokens]
        if text := text[num_spelled:]:
            quoted = [(start + shift, end + shift) for start, end in self._quoted]
            ids += encoder.encode_quoting(ids, text, quoted, self._gap)
            self._gap = trailing_space(text)
        if is_first and not self._has_template and ids[: len(encoder.opening)] != encoder.opening:
            ids[:0] = encoder.opening
        self._tokens += map(Token, ids[len(self._tokens) :])
        self._stop, self._text, self._quoted = Stop(), "", ()
        return ids

    def overflows(self, max_tokens: int) -> bool:
        """Whether the text that is not yet encoded is so long that encoding it would be a waste."""
        return overflow_end(self._text, max_tokens, self._encoder.plain) is not None

    def so_far(self) -> list[Token]:
        if self._stop.tokens and not self._text:
            return [*self._tokens, *self._stop.tokens]
        (clone := self.copy()).context()
        return clone._tokens
