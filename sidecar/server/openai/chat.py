"""`/v1/chat/completions`: renders the messages, generates, and parses reasoning and tool calls."""

import asyncio
from array import array
from bisect import bisect_left
from collections.abc import Awaitable, Callable
from typing import Any, Protocol

from sidecar.frontend.scoring import require_task
from sidecar.protocol.generate import Generate
from sidecar.protocol.replies import Reply
from sidecar.server.openai.chat_body import ChatBody
from sidecar.server.openai.chat_plan import ChatPlan
from sidecar.server.openai.choices import Choices, Kind, Shape, Shaped, scored_tokens
from sidecar.server.openai.fields import naming_fields, refusal
from sidecar.server.openai.messages import image_urls, new_call_id
from sidecar.server.openai.template import ChatTemplate
from sidecar.server.openai.tokens import Spellings
from sidecar.server.responses import EventStream
from sidecar.server.service import Service
from sidecar.text.answers import AnswerForm
from sidecar.text.length_check import MAX_WHOLE_CHARACTERS

_KIND = Kind("chatcmpl-", "chat.completion", "chat.completion.chunk")

Chat = Callable[[ChatBody], Awaitable[dict[str, Any] | EventStream]]


class Recorder(Protocol):
    """Follows one request of an episode."""

    def carried_ids(self, plan: ChatPlan) -> array | None:
        """The prompt, if it goes on from an earlier sample. This runs on a thread."""

    def watch(self, shaped: list[Shaped]) -> None:
        """Takes the replies and their choices, just before those are sent."""


class Chats:
    """The one path of all conversations, whichever API they came by."""

    def __init__(self, service: Service, spellings: Spellings, template: ChatTemplate) -> None:
        self._service, self._spellings, self._template = service, spellings, template

    async def answer(
        self, body: ChatBody, recorder: Recorder | None = None
    ) -> dict[str, Any] | EventStream:
        def new_shape(_: int) -> Shape:
            return _Answer(body, self._spellings, plan.answer).add

        plan, ids, images = await asyncio.to_thread(self._prepare, body, recorder)
        given = Generate(
            None, plan.params, ids, return_logprob=body.has_logprobs or recorder is not None,
            top_logprobs_num=body.top_logprobs, image_data=images or None,
            verbatim=True,  # the ids are the template's
        )  # fmt: skip
        opening = {"delta": {"role": "assistant", "content": None if plan.answer.functions else ""}}
        watch = recorder.watch if recorder else None
        choices = Choices(self._service, body, _KIND, new_shape, watch)
        with naming_fields(plan.renamed):
            return await choices.answer(given, opening, body.has_logprobs)

    def prompt_ids(self, body: ChatBody) -> array:
        """What the model would read, even if that is too long. Call it off the event loop."""
        frontend, (plan, images) = self._service.frontend, self._plan(body)
        if not images and len(text := plan.prompt.text) <= MAX_WHOLE_CHARACTERS:
            (encoded,) = frontend.require_tokenizer().encode([text], None, self._adds_bos(text))
            return array("i", encoded.ids)
        with naming_fields(plan.renamed):
            ids = self._tokenize(plan.prompt.text, len(images))
            return frontend.reader.attach([ids], images, None, False)[0][0]

    def _plan(self, body: ChatBody) -> tuple[ChatPlan, list[str]]:
        require_task(self._service.files.spec.task, "chat", "generate")
        images = image_urls(body.messages, self._service.files.vision)
        return ChatPlan(self._template, body), images

    def _prepare(
        self, body: ChatBody, recorder: Recorder | None
    ) -> tuple[ChatPlan, array, list[str]]:
        plan, images = self._plan(body)
        with naming_fields(plan.renamed):
            carried = recorder and recorder.carried_ids(plan)
            return plan, carried or self._tokenize(plan.prompt.text, len(images)), images

    def _adds_bos(self, text: str) -> bool:
        """A vision model's processor adds one to a rendered chat that has none."""
        files = self._service.files
        bos = files.tokenizer and files.tokenizer.for_callers.bos_token
        return bool(files.vision) and not (bos and text.startswith(bos))

    def _tokenize(self, text: str, num_images: int) -> array:
        (ids,) = self._service.frontend.reader.texts("messages", [text], self._adds_bos(text))
        # The engine allows more than one placeholder an image, but here a user typed those.
        vision = self._service.files.vision
        count = ids.count(vision.image_mark) if vision and num_images else 0
        if count != num_images:
            raise refusal(
                "messages",
                f"they have {num_images} images, and their prompt has {count} placeholders; a text "
                "spells one out, or the chat template leaves an image out",
            )
        return ids


class _Answer:
    """Turns the replies of one sample into a chat choice: its message, and its logprobs."""

    def __init__(self, body: ChatBody, spellings: Spellings, form: AnswerForm) -> None:
        self._body, self._spellings, self._parser = body, spellings, form.parser()
        self._ids: list[int] = []
        self._unsent_reasoning = ""
        self._has_content = self._has_reasoning = False

    def add(self, reply: Reply) -> dict[str, Any]:
        body, reason = self._body, reply["meta_info"]["finish_reason"]
        self._ids += reply["output_ids"]
        message = self._message(reply["text"], bool(reason))
        choice: dict[str, Any] = (
            {"delta": message} if body.stream else {"message": {"role": "assistant"} | message}
        )
        if self._parser.num_calls and reason and reason["type"] == "stop":
            choice["finish_reason"] = "tool_calls"
        if reason and self._has_reasoning:
            choice["reasoning_tokens"] = self._count_through(self._parser.closer)
        if body.has_logprobs:
            entries = [
                self._entry(token, logprob) | {"top_logprobs": [self._entry(*each) for each in top]}
                for token, logprob, top in scored_tokens(reply, "output")
            ]
            choice["logprobs"] = {"content": entries}
        return choice

    def _message(self, text: str, is_last: bool) -> dict[str, Any]:
        reasoning, content, calls = self._parser.feed(text, is_last)
        num_calls = self._parser.num_calls
        is_empty = is_last and not (num_calls or self._has_content)
        self._has_content |= bool(content)
        self._has_reasoning |= bool(reasoning)
        message: dict[str, Any] = {"content": content if content or is_empty else None}
        self._unsent_reasoning += reasoning
        if self._unsent_reasoning and (self._body.stream_reasoning or content or calls or is_last):
            message["reasoning_content"], self._unsent_reasoning = self._unsent_reasoning, ""
        if calls:
            message["tool_calls"] = [
                {"id": new_call_id(), "type": "function", "function": call._asdict()}
                | ({"index": index} if self._body.stream else {})
                for index, call in enumerate(calls, num_calls - len(calls))
            ]
        return message

    def _count_through(self, closer: str) -> int:
        """How many tokens it takes to spell the first `closer`, or all of them."""
        pieces, end = [*map(self._spellings.bytes_of, self._ids)], closer.encode()
        return bisect_left(range(len(pieces)), True, key=lambda n: end in b"".join(pieces[:n]))

    def _entry(self, token: int, logprob: float | None) -> dict[str, Any]:
        label = self._spellings.label(token, self._body.return_tokens_as_token_ids)
        return {"token": label, "logprob": logprob, "bytes": [*self._spellings.bytes_of(token)]}
