"""Programs on hosted models, for judges and teachers. These take and give text, never ids."""

import base64
import io
import json
import os
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from sidecar.errors import ConfigError, EngineStateError, RequestError, require_extra
from sidecar.lang.choices import token_length_normalized
from sidecar.lang.expressions import Select
from sidecar.lang.named_templates import named_template
from sidecar.lang.template import Template
from sidecar.lang.tokens import Trajectory
from sidecar.lang.transcript import Message, OnText, Output, Transcript
from sidecar.media.decoding import open_image

_DEFAULT_MAX_TOKENS = 128
_CHOICE_TOKENS = 1024
_REFUSALS = ("refusal", "content_filter")  # as reasons why an answer ends
_FAILURES = (None, "schema_enforcement_failed")
_OUT_OF_TOKENS = ("length", "max_tokens", "model_context_window_exceeded")
_COMPLETION_MODELS = ("gpt-3.5-turbo-instruct", "davinci-002", "babbage-002")  # as names start


class _Hosted:
    """What the backends for hosted APIs share. Each supplies `_NAMES` and `_complete`."""

    _NAMES: Mapping[str, str]  # the parameters that it takes, and the API's names for them
    _template = Template()

    def new_transcript(self) -> Transcript:
        return Transcript(self._template, None)

    def generate(
        self, transcript: Transcript, params: dict[str, Any], on_text: OnText | None
    ) -> Output:
        params = {"max_new_tokens": _DEFAULT_MAX_TOKENS} | self._template.with_stops(params)
        params.pop("sampling_seed", None)
        for key in params.keys() - self._NAMES.keys():
            raise RequestError(f"{type(self).__name__} does not take {key}")
        if isinstance(params.get("stop"), str):
            params["stop"] = [params["stop"]]
        return self._complete(transcript, {self._NAMES[k]: v for k, v in params.items()}, on_text)

    def select(self, transcript: Transcript, request: Select) -> Output:
        """Without logprobs to rank by, the model is asked for JSON that holds one choice."""
        if request.method is not token_length_normalized:
            raise RequestError(f"{type(self).__name__} takes no choices_method")
        choice = {"type": "string", "enum": request.choices}
        schema = {
            "type": "object", "properties": {"choice": choice}, "required": ["choice"],
            "additionalProperties": False,
        }  # fmt: skip
        params = {"json_schema": json.dumps(schema), "max_new_tokens": _CHOICE_TOKENS}
        output = self.generate(transcript, params, None)
        try:
            return output._replace(
                text=request.choices[request.choices.index(json.loads(output.text)["choice"])]
            )
        except (ValueError, TypeError, KeyError):
            raise RequestError(
                f"the model gave none of the choices: {output.text!r:.200}"
            ) from None

    def trajectory(self, transcript: Transcript) -> Trajectory:
        raise RequestError(f"{type(self).__name__} gives no token ids, and so no trajectory")

    def cache_prefix(self, prefix_str: str) -> None:
        """The host decides what it caches."""

    def _complete(
        self, transcript: Transcript, params: dict[str, Any], on_text: OnText | None
    ) -> Output:
        raise NotImplementedError


class OpenAI(_Hosted):
    """A chat model, or a completion model, which continues a program's text.

    `client_arguments` go to `openai.OpenAI` or `AzureOpenAI`.
    """

    _NAMES = {
        "max_new_tokens": "max_completion_tokens", "temperature": "temperature", "top_p": "top_p",
        "stop": "stop", "frequency_penalty": "frequency_penalty",
        "presence_penalty": "presence_penalty", "json_schema": "response_format",
    }  # fmt: skip

    def __init__(
        self,
        model_name: str,
        is_chat_model: bool | None = None,
        *,
        chat_template_name: str | None = None,
        is_azure: bool = False,
        **client_arguments: Any,
    ) -> None:
        require_extra("hosted", "openai")
        import openai

        self._client: Any = (openai.AzureOpenAI if is_azure else openai.OpenAI)(**client_arguments)
        if is_chat_model is None:
            is_chat_model = not model_name.startswith(_COMPLETION_MODELS)
        self._model, self.is_chat_model = model_name, is_chat_model
        if not is_chat_model:
            self._template = named_template(chat_template_name or "default")
            self._NAMES = self._NAMES | {"max_new_tokens": "max_tokens"}
            del self._NAMES["json_schema"]
        elif chat_template_name:
            raise ConfigError("a chat model's host has its template; pass is_chat_model=False")

    def select(self, transcript: Transcript, request: Select) -> Output:
        """A completion model scores each choice, from where its tokens differ from the text's."""
        if self.is_chat_model:
            return super().select(transcript, request)
        text = _plain_text(transcript)
        echoes = self._echoes([text + each for each in ("", *request.choices)])
        shared = os.path.commonprefix([each.tokens for each in echoes])
        start = min(len(shared), *(len(each.tokens) - 1 for each in echoes[1:]))
        if start < 1:
            raise RequestError("select needs more text before it")
        given = [each.token_logprobs[start:] for each in echoes[1:]]

        def alone() -> list[list[float]]:
            return [[0.0, *each.token_logprobs[1:]] for each in self._echoes(request.choices)]

        ranks = request.method(given, alone)
        best = request.choices[max(range(len(ranks)), key=ranks.__getitem__)]
        return Output(best, {"normalized_prompt_logprobs": [*map(fmean, given)]})

    def _echoes(self, texts: Sequence[str]) -> list[Any]:
        """Each text's tokens and their logprobs."""
        answer = self._client.completions.create(
            model=self._model, prompt=[*texts], max_tokens=0, echo=True, logprobs=1
        )
        echoes = [each.logprobs for each in sorted(answer.choices, key=lambda each: each.index)]
        if not all(each and each.tokens for each in echoes):
            raise RequestError("select needs the logprobs of a prompt, and the host gave none")
        return echoes

    def _complete(
        self, transcript: Transcript, params: dict[str, Any], on_text: OnText | None
    ) -> Output:
        return (self._chat if self.is_chat_model else self._continue)(transcript, params, on_text)

    def _continue(
        self, transcript: Transcript, params: dict[str, Any], on_text: OnText | None
    ) -> Output:
        answer = self._client.completions.create(
            model=self._model, prompt=_plain_text(transcript), stream=bool(on_text), **params
        )
        if not on_text:
            (choice,) = answer.choices
            return _output(choice.text, choice.finish_reason, None)
        text, ending = "", None
        with answer:
            for choice in (choice for chunk in answer for choice in chunk.choices):
                on_text(text := text + (choice.text or ""))
                ending = choice.finish_reason or ending
        return _output(text, ending, None)

    def _chat(
        self, transcript: Transcript, params: dict[str, Any], on_text: OnText | None
    ) -> Output:
        *messages, open_turn = _conversation(transcript)
        if open_turn.parts:
            raise RequestError("with OpenAI, gen or select must be the first thing in its turn")
        if schema := params.get("response_format"):
            described = {"name": "output", "schema": json.loads(schema), "strict": True}
            params["response_format"] = {"type": "json_schema", "json_schema": described}

        def show(data: Any) -> dict[str, Any]:
            url = f"data:image/png;base64,{_png(data)}"
            return {"type": "image_url", "image_url": {"url": url}}

        answer = self._client.chat.completions.create(
            model=self._model, messages=[each.as_dict(show) for each in messages],
            stream=bool(on_text), **params,
        )  # fmt: skip
        if not on_text:
            (choice,) = answer.choices
            message = choice.message
            return _output(message.content or "", choice.finish_reason, message.refusal)
        text, refusal, ending = "", "", None
        with answer:
            for choice in (choice for chunk in answer for choice in chunk.choices):
                if choice.delta:  # Azure's content filter sends chunks without
                    on_text(text := text + (choice.delta.content or ""))
                    refusal += choice.delta.refusal or ""
                ending = choice.finish_reason or ending
        return _output(text, ending, refusal)


class Anthropic(_Hosted):
    """A backend on Anthropic's Messages API. `client_arguments` go to `anthropic.Anthropic`."""

    _NAMES = {
        "max_new_tokens": "max_tokens", "temperature": "temperature", "top_p": "top_p",
        "top_k": "top_k", "stop": "stop_sequences", "json_schema": "output_config",
    }  # fmt: skip

    def __init__(self, model_name: str, **client_arguments: Any) -> None:
        require_extra("hosted", "anthropic")
        import anthropic

        self._client: Any = anthropic.Anthropic(**client_arguments)
        self._model = model_name

    def _complete(
        self, transcript: Transcript, params: dict[str, Any], on_text: OnText | None
    ) -> Output:
        def show(data: Any) -> dict[str, Any]:
            source = {"type": "base64", "media_type": "image/png", "data": _png(data)}
            return {"type": "image", "source": source}

        *earlier, open_turn = _conversation(transcript)
        messages = [each.as_dict(show) for each in (*earlier, *[open_turn] * bool(open_turn.parts))]
        if messages and messages[0]["role"] == "system":
            params["system"] = messages.pop(0)["content"]
        if schema := params.get("output_config"):
            params["output_config"] = {
                "format": {"type": "json_schema", "schema": json.loads(schema)}
            }
        # Which of these the client names depends on its version, and the model decides on them.
        call = {
            "model": self._model, "messages": messages, "max_tokens": params.pop("max_tokens"),
            "extra_body": params,
        }  # fmt: skip
        if on_text:
            with self._client.messages.stream(**call) as stream:
                text = ""
                for piece in stream.text_stream:
                    on_text(text := text + piece)
                answer = stream.get_final_message()
        else:
            answer = self._client.messages.create(**call)
        text = "".join(each.text for each in answer.content if each.type == "text")
        return _output(text, answer.stop_reason, None)


def _output(text: str, ending: str | None, refusal: str | None) -> Output:
    """A refusal or a broken answer raises, or a program would take it for a verdict."""
    if refusal or ending in _REFUSALS:
        raise RequestError(f"the model refused ({ending}): {refusal or text!r:.500}")
    if ending in _FAILURES:
        raise EngineStateError(f"the model's answer broke off ({ending}) after {text!r:.200}")
    if ending in _OUT_OF_TOKENS and not text:
        raise RequestError(
            "the model ran out of tokens before it answered, as when it reasons; raise max_tokens"
        )
    return Output(text, {"finish_reason": ending})


def _conversation(transcript: Transcript) -> list[Message]:
    if transcript.has_loose_pieces or transcript.role != "assistant":
        raise RequestError(
            "a hosted model takes only turns: put text in system or user, and gen in assistant"
        )
    return transcript.messages


def _plain_text(transcript: Transcript) -> str:
    if transcript.images or not transcript.text:
        raise RequestError("a completion model needs text before gen or select, and no image")
    return transcript.text


def _png(data: Any) -> str:
    open_image(data, allows_paths=True).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()
