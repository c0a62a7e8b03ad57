"""Decides a chat's prompt, which parts its answer may have, and the grammar that holds it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from sidecar.errors import RequestError
from sidecar.notices import warn
from sidecar.protocol.sampling_params import GRAMMAR_KINDS
from sidecar.server.openai.chat_body import ChatBody
from sidecar.server.openai.fields import refusal
from sidecar.server.openai.messages import Message
from sidecar.server.openai.template import ChatTemplate
from sidecar.server.openai.tools import Function, callable_functions, schema_of_calls, signature_of
from sidecar.text.answer_grammar import AnswerGrammar
from sidecar.text.answers import AnswerForm
from sidecar.text.reasoning import REASONING
from sidecar.text.tool_formats import HARMONY, LLAMA3

_RENAMED = dict.fromkeys(("input_ids", "prompt", "image_data"), "messages")
_RENAMED |= {"top_logprobs_num": "top_logprobs"}


class Prompt(NamedTuple):
    """A request's text, and the means to render other messages in the same way."""

    text: str
    tools: list[Any] | None  # that the model sees
    variables: dict[str, Any]
    render: Callable[[list[Message], bool], str]  # with or without the start of an answer
    render_request: Callable[[list[Message]], str]  # as `text` is, so it may go on with the last


class ChatPlan:
    """All that follows from a chat's body, short of its ids. Making one renders the template."""

    def __init__(self, template: ChatTemplate, body: ChatBody) -> None:
        self._template, self._body = template, body
        functions = callable_functions(body.tools, body.tool_choice)
        self._must_call = bool(functions) and body.tool_choice != "auto"
        self.params, self.renamed = body.sampling_params(body.max_new_tokens)
        self.renamed |= _RENAMED
        self.answer = self._answer_form(functions)
        self.prompt = self._prompt(len(functions))
        if self.prompt.text.rstrip().endswith(tuple(REASONING.values())):  # thinking is off
            self.answer = self.answer._replace(opener="")
        if not (self.answer.opener or template.tool_format() is HARMONY):
            self.params["thinking_budget"] = None  # a model that does not think keeps to any
        if not (body.regex or body.ebnf or body.json_schema):  # which bind from the first token
            self.answer = self.answer._replace(begun=_begun(body, self.prompt.text))
        elif body.continue_final_message:
            self.answer = self.answer._replace(begun=_begun(body, ""))
        self._constrain(functions)
        self._keep_markers()

    @property
    def is_guided(self) -> bool:
        return any(self.params[kind] is not None for kind in GRAMMAR_KINDS)

    def _answer_form(self, functions: dict[str, Function]) -> AnswerForm:
        template, body = self._template, self._body
        form, splits = template.tool_format(), body.separate_reasoning
        if splits is None:
            splits = template.splits_reasoning
        if form is HARMONY and functions and not splits:
            raise refusal("separate_reasoning", "gpt-oss's calls cannot be read without it")
        if form is None and functions and not self._must_call:
            raise refusal(
                "tools",
                "the model's format for calls is not known; pass a tool_choice that is 'required' "
                "or names a function, or start the server with tool_call_parser",
            )
        return AnswerForm(
            form if functions or (form is HARMONY and splits) else None,
            {name: signature_of(each, self._must_call) for name, each in functions.items()},
            body.parallel_tool_calls and isinstance(body.tool_choice, str),
            template.reasoning_opener(),
            splits,
        )

    def _prompt(self, num_functions: int) -> Prompt:
        template, body = self._template, self._body
        tools = body.tools if num_functions else None
        variables = template.variables_for(body.reasoning_effort, tools) | body.chat_template_kwargs

        def render_request(messages: list[Message], tools: list[Any] | None = tools) -> str:
            return template.render(messages, tools, body.continue_final_message, variables)

        def render(messages: list[Message], opens_answer: bool) -> str:
            return template.render(messages, tools, False, variables, opens_answer)

        template.check_history(body.messages, tools)
        text = render_request(body.messages)
        if tools and text == render_request(body.messages, None):
            if not self._must_call or num_functions > 1:
                raise refusal(
                    "tools",
                    "the chat template does not show them to the model, so it cannot choose; name "
                    "one function in tool_choice",
                )
            warn(
                "the chat template does not show tools to the model; they only constrain its output"
            )
        return Prompt(text, tools, variables, render, render_request)

    def _constrain(self, functions: dict[str, Function]) -> None:
        """Put strict arguments, forced calls and the `response_format` into one grammar."""
        body, answer, schema = self._body, self.answer, self._body.response_schema
        if not answer.splits and (self._must_call or schema is not None):
            # Such content has no room for a thought.
            answer = self.answer = answer._replace(opener="", begun="")
        is_strict = any(each.is_strict for each in answer.functions.values())
        if not (is_strict or (schema is not None and (answer.form or answer.opener))):
            return
        field = "tools" if is_strict else "response_format"
        if own := [kind for kind in GRAMMAR_KINDS if getattr(body, kind) is not None]:
            raise refusal(field, f"it constrains the output, and so does {own[0]}")
        try:
            grammar = self._grammar()
        except RequestError as problem:
            if not self._must_call:
                raise refusal(field, str(problem)) from None
            # Any model can be made to write bare JSON, which Llama's format reads.
            self.answer = AnswerForm(LLAMA3, answer.functions, answer.is_parallel)
            self.params["json_schema"] = schema_of_calls(functions, answer.is_parallel)
        else:
            self.params |= {"json_schema": None, "ebnf": grammar}
        self.renamed |= {"json_schema": field, "ebnf": field}

    def _grammar(self) -> str:
        if self._must_call and self.answer.form is None:
            raise RequestError("the model's format for calls is not known")
        schema = None if self._must_call else self._body.response_schema
        return AnswerGrammar(self.answer, self._template.named_tokens).text(self._must_call, schema)

    def _keep_markers(self) -> None:
        """The parser reads text, so that must have the special tokens that it looks for."""
        form, special = self.answer.form, self._template.special_tokens
        if form or (self.answer.splits and self.answer.opener):
            spelling = "".join((form.spelling if form else "", *REASONING, *REASONING.values()))
            if markers := [each for each in special if each in spelling]:
                if self._body.skip_special_tokens:
                    raise refusal("skip_special_tokens", f"the answer is parsed by {min(markers)}")
                self.params["skip_special_tokens"] = False
        if form is HARMONY and form.closer in special:  # some checkpoints do not list it as an EOS
            self.params["stop_token_ids"] = [
                *(self._body.stop_token_ids or ()),
                special[form.closer],
            ]


def _begun(body: ChatBody, prompt: str) -> str:
    """The start of the answer that the prompt holds: a continued message, or a `<think>`."""
    if body.continue_final_message:
        return body.messages[-1].text
    return next((each for each in REASONING if prompt.rstrip().endswith(each)), "")
