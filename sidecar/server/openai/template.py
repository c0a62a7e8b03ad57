"""The server's chat template. It comes from the model or from a file, never from a request."""

import inspect
import re
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, TemplateSyntaxError

from sidecar.errors import ConfigError, RequestError, suggest
from sidecar.notices import warn
from sidecar.server.openai.fields import refusal
from sidecar.server.openai.messages import Dialect, Message, for_template
from sidecar.text.encodings import wrong_encoding
from sidecar.text.grammar import named_tokens
from sidecar.text.reasoning import REASONING, ReasoningParserName
from sidecar.text.tokenizer import Tokenizer
from sidecar.text.tool_formats import (
    FORMATS,
    HARMONY,
    MISTRAL,
    MISTRAL_LIST,
    ToolCallParserName,
    ToolFormat,
    format_of_template,
)

_PROBE = "A plain text."
_EFFORT_OF_NONE = re.compile(r"""reasoning_effort.*['"]none['"]""")
_THINKING_SWITCH = re.compile(r"(?<![\w.])thinking is defined")  # DeepSeek's
_JOINS_ARGUMENTS = re.compile(r"\['arguments'\] \+ '(<｜tool▁call▁end｜>|\n|\\n)")  # DeepSeek's


class ChatTemplate:
    """Renders messages as a prompt. That is slow, so call it off the event loop."""

    def __init__(
        self,
        tokenizer: Tokenizer | None,
        path: str | None,
        parser: ToolCallParserName | None,
        of_processor: str | None = None,
        reasoning_parser: ReasoningParserName | None = None,
    ) -> None:
        self._reasoning_parser = reasoning_parser
        self._optional_tokenizer, self._parser = tokenizer, parser
        self._names_in = lru_cache(_names_in)
        self._given = of_processor if path is None else self._read(path)

    def tool_format(self) -> ToolFormat | None:
        found = format_of_template(self._source([]))
        if self._parser == "mistral" and found is MISTRAL_LIST:  # one name for both of its formats
            return found
        if self._parser:
            return FORMATS[self._parser]
        return HARMONY if self._reasoning_parser == "gpt-oss" else found

    def reasoning_opener(self) -> str:
        """The marker with which the model starts to reason, if it does."""
        source = "</think>" if self._reasoning_parser else self._source([])
        return next((start for start, end in REASONING.items() if end in source), "")

    @property
    def splits_reasoning(self) -> bool:
        """Whether a chat does so unasked."""
        return bool(self._reasoning_parser) or self.tool_format() is HARMONY

    def variables_for(self, effort: str | None, tools: list[Any] | None) -> dict[str, Any]:
        """The variables that ask for this `reasoning_effort`. "default" only turns thinking on."""
        if effort is None:
            return {}
        source = self._source(tools)
        names = self._names_in(source)
        switches = ["enable_thinking"] if "enable_thinking" in names else []
        if not switches and _THINKING_SWITCH.search(source):
            switches = ["thinking"]
        variables: dict[str, Any] = dict.fromkeys(switches, effort != "none")
        if "reasoning_effort" in names:
            if effort not in ("none", "default"):
                variables["reasoning_effort"] = effort
            elif not switches and _EFFORT_OF_NONE.search(source):  # the effort is the switch
                variables["reasoning_effort"] = "none" if effort == "none" else "high"
            elif not switches and effort == "none":
                variables["reasoning_effort"] = "low"
        elif not switches and (effort != "none" or self.reasoning_opener()):
            warn(f"the chat template has no setting for a reasoning effort of {effort!r}")
        return variables

    @cached_property
    def special_tokens(self) -> dict[str, int]:
        added = self._tokenizer.added_tokens_decoder
        return {each.content: token for token, each in added.items() if each.special}

    @cached_property
    def named_tokens(self) -> dict[str, int]:
        try:
            return named_tokens(self._tokenizer)
        except ValueError as problem:
            raise RequestError(f"the tokenizer takes no grammar: {problem}") from None

    def render(
        self,
        messages: list[Message],
        tools: list[Any] | None,
        continues: bool,
        variables: dict[str, Any],
        opens_answer: bool = True,
    ) -> str:
        source = self._source(tools)
        self._check_variables(source, variables)
        dialect = Dialect(
            has_short_ids=MISTRAL.opener in source,
            has_parts=self._needs_parts,
            has_text_arguments=bool(_JOINS_ARGUMENTS.search(source)),
            has_thinking=format_of_template(source) is HARMONY,
        )
        conversation = [for_template(each, dialect) for each in messages]
        try:
            return self._tokenizer.apply_chat_template(
                conversation, tools=tools, chat_template=source, tokenize=False,
                add_generation_prompt=opens_answer and not continues,
                continue_final_message=continues, **variables,
            )  # fmt: skip
        except Exception as problem:
            raise refusal("messages", f"the chat template fails on them: {problem}") from None

    def check_history(self, messages: list[Message], tools: list[Any] | None) -> None:
        source, most = self._source(tools), max(len(each.tool_calls or ()) for each in messages)
        if most and "tool_calls" not in source:
            raise refusal("messages", "the chat template would leave their tool_calls out")
        if most > 1 and format_of_template(source) is HARMONY:
            raise refusal("messages", "the chat template shows only one call in each")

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
            if cause := wrong_encoding(data := Path(path).expanduser().read_bytes()):
                raise ValueError(f"it {cause}")
            source = data.decode("utf-8-sig")  # Jinja reads any line end as "\n"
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
