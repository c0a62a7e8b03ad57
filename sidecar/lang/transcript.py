"""All that a state has been given or has generated: as text, as messages and as tokens."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self

from sidecar.errors import RequestError
from sidecar.lang.expressions import Begin, End, Image, Select
from sidecar.lang.template import Template
from sidecar.lang.tokens import Stop, Token, TokenBuffer, Trajectory


class Output(NamedTuple):
    """What a backend gives for a `gen` or a `select`."""

    text: str
    meta_info: dict[str, Any]
    sample: tuple[list[int], list[Token], Stop] | None = None  # for `TokenBuffer.add_sample`


Piece = str | Begin | End | Image | Output


class Message(NamedTuple):
    """The content of one turn."""

    role: str
    parts: tuple[str | Image, ...] = ()

    def plus(self, part: str | Image) -> "Message":
        if isinstance(part, str) and self.parts and isinstance(last := self.parts[-1], str):
            return Message(self.role, (*self.parts[:-1], last + part))
        return Message(self.role, (*self.parts, part))

    def as_dict(self, show: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
        """`show` makes a part of an image's data."""
        if all(isinstance(each, str) for each in self.parts):
            return {"role": self.role, "content": "".join(map(str, self.parts))}
        parts = [
            {"type": "text", "text": each} if isinstance(each, str) else show(each.data)
            for each in self.parts
        ]
        return {"role": self.role, "content": parts}


class Transcript:
    """A conversation, kept as text, messages and tokens, which agree as pieces are added."""

    def __init__(self, template: Template, tokens: TokenBuffer | None) -> None:
        self._template, self.tokens = template, tokens
        self.pieces: list[Piece] = []
        self.messages: list[Message] = []
        self.images: list[Any] = []
        self.text = ""
        self.closing = ""  # of the last turn. It is not yet in `text`, as the next turn decides it.
        self.role: str | None = None
        self.has_loose_pieces = False  # outside any turn
        self._written_closing = ""

    def copy(self) -> Self:
        clone = copy.copy(self)
        clone.pieces, clone.messages = self.pieces[:], self.messages[:]
        clone.images = self.images[:]
        clone.tokens = self.tokens and self.tokens.copy()
        return clone

    def add(self, piece: Piece) -> None:
        match piece:
            case "":
                return
            case Begin():
                self._begin(piece)
            case End(role):
                if role != self.role:
                    raise RequestError(f"there is no open turn of the role {role!r} to end")
                self.role, self.closing = None, self._template.closing(self._roles)
            case str():
                self._add_part(piece)
                self._write(piece, is_quoted=self.role is not None)
            case Image(data):
                self._add_part(piece)
                self._write(self._template.image)
                self.images.append(data)
            case Output(text, _, sample):
                self._add_part(text)
                self.text += text
                if self.tokens and sample:
                    self.tokens.add_sample(*sample)
        self.pieces.append(piece)

    def close_turn(self) -> None:
        """Before anything that follows a turn and is not another."""
        self._write(self.closing)
        self._written_closing, self.closing = self._written_closing or self.closing, ""

    @property
    def _roles(self) -> tuple[str, ...]:
        return tuple(each.role for each in self.messages)

    def _begin(self, turn: Begin) -> None:
        if self.role:
            raise RequestError(f"a turn of {turn.role!r} cannot begin within one of {self.role!r}")
        between = self._template.between(self._roles, *turn)
        if self.tokens and not self.messages:
            self.text += between
            self.tokens.add_template_start(between, is_first=not self.pieces)
        else:
            self._write(between.removeprefix(self._written_closing))
        self.role, self.closing, self._written_closing = turn.role, "", ""
        self.messages.append(Message(turn.role))

    def _add_part(self, part: str | Image) -> None:
        self.close_turn()
        if self.role:
            self.messages[-1] = self.messages[-1].plus(part)
        else:
            self.has_loose_pieces = True

    def _write(self, text: str, is_quoted: bool = False) -> None:
        self.text += text
        if self.tokens:
            self.tokens.add_text(text, is_quoted)


OnText = Callable[[str], None]  # takes all of a sample's text so far


class Backend(Protocol):
    """The model that a program runs on. Many threads call it, each with its own transcript."""

    def new_transcript(self) -> Transcript: ...

    def generate(
        self, transcript: Transcript, params: dict[str, Any], on_text: OnText | None
    ) -> Output: ...

    def select(self, transcript: Transcript, request: Select) -> Output: ...

    def trajectory(self, transcript: Transcript) -> Trajectory: ...
