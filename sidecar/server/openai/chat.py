"""`/v1/chat/completions`: renders the messages, generates, and parses tool calls."""

import asyncio
from array import array
from typing import Annotated, Any, ClassVar

import msgspec

from sidecar.frontend.scoring import require_task
from sidecar.notices import warn
from sidecar.protocol.call import like
from sidecar.protocol.generate import Generate
from sidecar.protocol.replies import Reply
from sidecar.server.openai.choices import Choices, Kind, Shape, scored_tokens
from sidecar.server.openai.fields import Count, SamplingBody, naming_fields, refusal
from sidecar.server.openai.messages import Message, TextPart, image_urls, new_call_id
from sidecar.server.openai.template import ChatTemplate
from sidecar.server.openai.tokens import Spellings
from sidecar.server.openai.tools import (
    Function,
    Tool,
    ToolChoice,
    callable_functions,
    schema_of_calls,
)
from sidecar.server.service import Service
from sidecar.text.tool_calls import LLAMA3, REASONING, ToolCallParser, ToolFormat

_KIND = Kind("chatcmpl-", "chat.completion", "chat.completion.chunk")
_RENAMED = dict.fromkeys(("input_ids", "prompt", "image_data"), "messages")
_RENAMED |= {"top_logprobs_num": "top_logprobs"}
_FORCED = LLAMA3  # a schema gives bare JSON, which this format takes


class ChatBody(SamplingBody, kw_only=True):
    """The body of `/v1/chat/completions`."""

    IDLE: ClassVar = {
        "best_of": 1, "store": False, "modalities": ["text"], "service_tier": "auto", "audio": None,
        "functions": [], "function_call": "none", "prediction": None, "reasoning_effort": None,
        "verbosity": None, "web_search_options": None, "moderation": None,
        "prompt_cache_options": None, "prompt_cache_retention": None,
    }  # fmt: skip

    messages: Annotated[list[Message], msgspec.Meta(min_length=1)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Count = 0
    tools: Annotated[Any, like(list[Tool])] = None  # as given, since templates print them
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool = False
    separate_reasoning: bool | None = None
    stream_reasoning: bool = True
    metadata: dict[str, str] | None = None
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None


async def chat(
    service: Service, spellings: Spellings, template: ChatTemplate, body: ChatBody
) -> Any:
    require_task(service.files.spec.task, "chat", "generate")
    functions, schema = callable_functions(body.tools, body.tool_choice), None
    if functions and body.tool_choice != "auto":
        allows_several = body.tool_choice == "required" and body.parallel_tool_calls
        schema = schema_of_calls(functions, allows_several)
    params, renamed = body.sampling_params(_max_tokens(body), tools=schema)
    images = image_urls(body.messages, service.files.vision)

    def prepare() -> tuple[Any, ToolFormat | None, str]:
        form = _FORCED if schema else _format_to_parse(template, body, functions, params)
        text = _render(template, body, len(functions))
        return _tokenize(service, text, len(images)), form, "" if schema else _begun(body, text)

    def new_shape(_: int) -> Shape:
        parser = form and ToolCallParser(form, functions, body.parallel_tool_calls, begun)
        return _Answer(body, spellings, parser).add

    with naming_fields(renamed | _RENAMED):
        ids, form, begun = await asyncio.to_thread(prepare)
        has_logprobs = body.logprobs or body.top_logprobs > 0
        given = Generate(
            None, params, ids, return_logprob=has_logprobs, top_logprobs_num=body.top_logprobs,
            image_data=images or None, verbatim=True,  # the ids are the template's
        )  # fmt: skip
        opening = {"delta": {"role": "assistant", "content": None if form else ""}}
        return await Choices(service, body, _KIND, new_shape).answer(given, opening)


def _tokenize(service: Service, text: str, num_images: int) -> array:
    """Tokenize a rendered chat. A vision model's processor adds a BOS if the text has none."""
    files, reader = service.files, service.frontend.reader
    bos = files.tokenizer and files.tokenizer.for_callers.bos_token
    adds_bos = bool(files.vision) and not (bos and text.startswith(bos))
    (ids,) = reader.texts("messages", [text], adds_bos)
    # The engine allows more than one placeholder an image, but here a user typed those.
    count = ids.count(files.vision.placeholder_ids["image"]) if files.vision and num_images else 0
    if count != num_images:
        raise refusal(
            "messages",
            f"they have {num_images} images, and their prompt has {count} placeholders; a text "
            "spells one out, or the chat template leaves an image out",
        )
    return ids


def _begun(body: ChatBody, prompt: str) -> str:
    """The start of the answer that the prompt holds: a continued message, or a `<think>`."""
    if body.continue_final_message:
        return "".join(each.text for each in body.messages[-1].parts if isinstance(each, TextPart))
    return next((each for each in REASONING if prompt.rstrip().endswith(each)), "")


def _max_tokens(body: ChatBody) -> int | None:
    given = {body.max_tokens, body.max_completion_tokens} - {None}
    if len(given) > 1:
        raise refusal("max_completion_tokens", "it differs from max_tokens")
    return given.pop() if given else None


def _format_to_parse(
    template: ChatTemplate, body: ChatBody, functions: dict[str, Function], params: dict[str, Any]
) -> ToolFormat | None:
    """The format in which the model may call tools. It changes `params` to keep its markers."""
    if not functions:
        return None
    if (form := template.tool_format()) is None:
        raise refusal(
            "tools",
            "the model's format for calls is not known; pass a tool_choice that is 'required' or "
            "names a function, or start the server with tool_call_parser",
        )
    if body.response_schema is not None:
        raise refusal("response_format", "it leaves no way to call tools; set tool_choice 'none'")
    if special := {*form.markers, *REASONING, *REASONING.values()} & template.special_tokens:
        if body.skip_special_tokens:
            raise refusal("skip_special_tokens", f"tool calls are found by {min(special)}")
        params["skip_special_tokens"] = False
    return form


def _render(template: ChatTemplate, body: ChatBody, num_functions: int) -> str:
    def render(tools: list[Any] | None) -> str:
        variables = body.chat_template_kwargs
        return template.render(body.messages, tools, body.continue_final_message, variables)

    tools = body.tools if num_functions else None
    template.check_history(body.messages, tools)
    text = render(tools)
    if tools and text == render(None):
        if body.tool_choice == "auto" or num_functions > 1:
            raise refusal(
                "tools",
                "the chat template does not show them to the model, so it cannot choose; name one "
                "function in tool_choice",
            )
        warn("the chat template does not show tools to the model; they only constrain its output")
    return text


class _Answer:
    """Turns the replies of one sample into a chat choice, with its tool calls and logprobs."""

    def __init__(self, body: ChatBody, spellings: Spellings, parser: ToolCallParser | None) -> None:
        self._body, self._spellings, self._parser = body, spellings, parser
        self._has_content = False

    def add(self, reply: Reply) -> dict[str, Any]:
        reason, parser = reply["meta_info"]["finish_reason"], self._parser
        content, calls = parser.feed(reply["text"], bool(reason)) if parser else (reply["text"], [])
        num_calls = parser.num_calls if parser else 0
        is_empty = bool(reason) and not (num_calls or self._has_content)
        self._has_content |= bool(content)
        message: dict[str, Any] = {"content": content if content or is_empty else None}
        if calls:
            message["tool_calls"] = [
                {"id": new_call_id(), "type": "function", "function": call._asdict()}
                | ({"index": index} if self._body.stream else {})
                for index, call in enumerate(calls, num_calls - len(calls))
            ]
        choice: dict[str, Any] = (
            {"delta": message}
            if self._body.stream
            else {"message": {"role": "assistant"} | message}
        )
        if num_calls and reason and reason["type"] == "stop":
            choice["finish_reason"] = "tool_calls"
        if "output_token_logprobs" in reply["meta_info"]:
            entries = [
                self._entry(token, logprob) | {"top_logprobs": [self._entry(*each) for each in top]}
                for token, logprob, top in scored_tokens(reply, "output")
            ]
            choice["logprobs"] = {"content": entries}
        return choice

    def _entry(self, token: int, logprob: float | None) -> dict[str, Any]:
        label = self._spellings.label(token, self._body.return_tokens_as_token_ids)
        return {"token": label, "logprob": logprob, "bytes": [*self._spellings.bytes_of(token)]}
