"""The server's chat template. It comes from the model or from a file, never from a request."""

import inspect
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, TemplateSyntaxError

from sidecar.errors import ConfigError, suggest
from sidecar.server.openai.fields import refusal
from sidecar.server.openai.messages import Message, for_template
from sidecar.text.tokenizer import Tokenizer
from sidecar.text.tool_calls import FORMATS, MISTRAL, ToolFormat, format_of_template

_PROBE = "A plain text."


class ChatTemplate:
    """Renders messages as a prompt. That is slow, so call it off the event loop."""

    def __init__(
        self,
        tokenizer: Tokenizer | None,
        path: str | None,
        parser: str | None,
        of_processor: str | None = None,
    ) -> None:
        self._optional_tokenizer, self._parser = tokenizer, parser
        self._names_in = lru_cache(_names_in)
        self._given = of_processor if path is None else self._read(path)

    def tool_format(self) -> ToolFormat | None:
        return FORMATS[self._parser] if self._parser else format_of_template(self._source([]))

    @cached_property
    def special_tokens(self) -> set[str]:
        added = self._tokenizer.added_tokens_decoder.values()
        return {each.content for each in added if each.special}

    def render(
        self,
        messages: list[Message],
        tools: list[Any] | None,
        continues: bool,
        variables: dict[str, Any],
    ) -> str:
        source = self._source(tools)
        self._check_variables(source, variables)
        needs_short_ids = format_of_template(source) is MISTRAL
        conversation = [for_template(each, needs_short_ids, self._needs_parts) for each in messages]
        try:
            return self._tokenizer.apply_chat_template(
                conversation, tools=tools, chat_template=source, tokenize=False,
                add_generation_prompt=not continues, continue_final_message=continues, **variables,
            )  # fmt: skip
        except Exception as problem:
            raise refusal("messages", f"the chat template fails on them: {problem}") from None

    def check_history(self, messages: list[Message], tools: list[Any] | None) -> None:
        if any(each.tool_calls for each in messages) and "tool_calls" not in self._source(tools):
            raise refusal("messages", "the chat template would leave their tool_calls out")

    @cached_property
    def _needs_parts(self) -> bool:
        """Whether the template ignores a content that is a plain string, as LLaVA's does."""

        def shows(content: Any) -> bool:
            try:
                return _PROBE in self._tokenizer.apply_chat_template(
                    [{"role": "user", "content": content}],
                    chat_template=self._source(None), tokenize=False,
                )  # fmt: skip
            except Exception:
                return False

        return not shows(_PROBE) and shows([{"type": "text", "text": _PROBE}])

    @property
    def _tokenizer(self) -> Any:
        if self._optional_tokenizer is None:
            raise refusal("messages", "the server has no tokenizer (skip_tokenizer_init)")
        return self._optional_tokenizer.for_callers

    def _source(self, tools: list[Any] | None) -> str:
        """The template's Jinja text. A tokenizer may have a separate one for tools."""
        tokenizer = self._tokenizer
        try:
            return self._given or tokenizer.get_chat_template(None, tools)
        except ValueError:
            problem = "the model has no chat template; start the server with chat_template"
            raise refusal("messages", problem) from None

    def _check_variables(self, source: str, variables: dict[str, Any]) -> None:
        """Refuse variables that go unread, or would set `apply_chat_template`'s arguments."""
        own = inspect.signature(self._tokenizer.apply_chat_template).parameters if variables else ()
        for name, value in variables.items():
            if name in ("messages", *own) and name != "documents":
                raise refusal("chat_template_kwargs", f"{name!r} is not a variable to set")
            # Many clients send this to every model, and one that never thinks obeys it.
            is_idle = (name, value) == ("enable_thinking", False) and "think" not in source.lower()
            if name not in (names := self._names_in(source)) and not is_idle:
                problem = f"the chat template does not read {name!r:.80}{suggest(name, names)}"
                raise refusal("chat_template_kwargs", problem)

    def _read(self, path: str) -> str:
        if self._optional_tokenizer is None:
            raise ConfigError("chat_template needs a tokenizer, which skip_tokenizer_init omits")
        try:
            source = Path(path).expanduser().read_text(encoding="utf-8-sig")
            if "messages" not in source:
                raise ValueError("it does not read the variable messages")
            self._compile(source)
        except (OSError, ValueError, RuntimeError, TemplateSyntaxError) as problem:
            raise ConfigError(f"cannot use the chat_template file {path!r}: {problem}") from None
        return source

    def _compile(self, source: str) -> None:
        """Raise on bad syntax, by rendering a message that a sound template may refuse."""
        try:
            self._tokenizer.apply_chat_template(
                [{"role": "user", "content": "Hello"}], chat_template=source, tokenize=False
            )
        except TemplateSyntaxError:
            raise
        except Exception:
            pass


def _names_in(source: str) -> set[str]:
    return {text for _, kind, text in Environment().lex(source) if kind == "name"}
