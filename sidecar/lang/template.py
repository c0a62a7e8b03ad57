"""What a chat template puts around each turn, found by rendering it with markers for the turns."""

import functools
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from sidecar.errors import RequestError

_IMAGE_MARKS = ("<image>\n", "<start_of_image>", "<|image|>")  # LLaVA, Gemma 3, Gemma 4 and Llama
_MARKER = "sidecar-turn-{}-here"

Roles = tuple[str, ...]


class Template:
    """The text between turns. This plain form only makes a hosted backend's state readable."""

    image = "<image>"
    stops: tuple[str, ...] = ()  # they end a turn, beside the model's EOS

    def with_stops(self, params: dict[str, Any]) -> dict[str, Any]:
        """A copy of a `gen`'s parameters, with which it also stops at a turn's end."""
        given = params.get("stop") or []
        given = [given] if isinstance(given, str) else given
        is_added = self.stops and isinstance(given, Sequence)  # the backend refuses any other
        return params | ({"stop": [*given, *self.stops]} if is_added else {})

    def between(self, roles: Roles, role: str, is_given: bool) -> str:
        """From the end of the last turn's content, or from the start, to the new turn's content."""
        return f"{self.closing(roles) if roles else ''}{role.upper()}:"

    def closing(self, roles: Roles) -> str:
        """What follows the last turn's content, if no other turn does."""
        return "\n"


class TokenizerTemplate(Template):
    """The text between turns, as a tokenizer's Jinja template writes it."""

    def __init__(self, tokenizer: Any, source: str | None, variables: Mapping[str, Any]) -> None:
        self._tokenizer, self._source, self._variables = tokenizer, source, variables
        self._render = functools.lru_cache(1024)(self._render_uncached)
        added = tokenizer.get_added_vocab()
        marks = (each for each in _IMAGE_MARKS if each.strip() in added)
        self.image = next(marks, "<|vision_start|><|image_pad|><|vision_end|>")

    def between(self, roles: Roles, role: str, is_given: bool) -> str:
        if role == "assistant" and not is_given:
            text = self._render(roles, True)
        else:  # some templates show a system or an assistant's turn otherwise when it is the last
            later = ("user",) if role in ("system", "assistant") else ()
            text, found, _ = self._render((*roles, role, *later), False).partition(
                _MARKER.format(len(roles))
            )
            if not found:
                raise RequestError(f"the chat template leaves out a turn of the role {role!r}")
        return self._after(text, roles)

    def closing(self, roles: Roles) -> str:
        try:
            ending = self._after(self._render(roles, False), roles)
        except RequestError:
            return ""  # a conversation cannot end so, and the next turn will bring what is due
        # Some templates end the whole conversation with an EOS, which is no part of the turn.
        eos = self._variables.get("eos_token", self._tokenizer.eos_token) or ""
        with suppress(RequestError):
            following = self.between(roles, "assistant" if roles[-1] == "user" else "user", False)
            if not following.startswith(ending):
                return ending.removesuffix(eos) or ending
        return ending

    def _after(self, text: str, roles: Roles) -> str:
        _, found, rest = text.rpartition(_MARKER.format(len(roles) - 1))
        if (roles and not found) or _MARKER[:13] in rest:
            raise RequestError(
                "the chat template moves or drops earlier turns, so nothing can be added to them; "
                "give the backend another chat_template"
            )
        return rest

    def _render_uncached(self, roles: Roles, is_prompt: bool) -> str:
        """A vision model's template may read only content that is a list of parts."""
        if not (self._source or self._tokenizer.chat_template):
            raise RequestError(
                "the tokenizer has no chat template; give the backend a chat_template"
            )
        texts, text, problem = [_MARKER.format(index) for index in range(len(roles))], None, None
        for contents in (texts, [[{"type": "text", "text": each}] for each in texts]):
            turns = [{"role": role, "content": contents[i]} for i, role in enumerate(roles)]
            try:
                text = self._tokenizer.apply_chat_template(
                    turns, chat_template=self._source, add_generation_prompt=is_prompt,
                    tokenize=False, **self._variables,
                )  # fmt: skip
            except Exception as raised:  # a template is a program, and may raise anything
                problem = problem or raised
            if text and texts[-1] in text:
                return text
        if text is None:
            raise RequestError(f"the chat template refuses the turns {', '.join(roles)}: {problem}")
        return text
