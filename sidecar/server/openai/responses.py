"""`/v1/responses`: a chat's answer as output items, and as the events that announce them."""

import asyncio
import json
import secrets
import time
from collections.abc import Iterator
from itertools import count
from typing import Any

from starlette.responses import Response

from sidecar.server.openai.chat import Chat
from sidecar.server.openai.chat_body import ChatBody
from sidecar.server.openai.fields import naming_fields
from sidecar.server.openai.response_body import RENAMED, ResponseBody
from sidecar.server.openai.response_store import ResponseStore
from sidecar.server.openai.translation import Event, translated
from sidecar.server.responses import error_reply

_ECHOED = (
    "instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "previous_response_id",
    "reasoning", "store", "temperature", "text", "tool_choice", "tools", "top_p",
)  # fmt: skip


async def create_response(chat: Chat, store: ResponseStore, body: ResponseBody) -> Response:
    def as_chat() -> ChatBody:
        return body.as_chat([item for items in history for item in json.loads(items)])

    history = store.history(body.previous_response_id)
    with naming_fields(RENAMED):
        return await translated(chat, await asyncio.to_thread(as_chat), _Writer(body, store))


class _Writer:
    """Builds one response, and stores it before its client learns that it is whole."""

    def __init__(self, body: ResponseBody, store: ResponseStore) -> None:
        self._body, self._store = body, store
        self.reply: dict[str, Any] = {
            "id": _new_id("resp"), "object": "response", "created_at": int(time.time()),
            "status": "in_progress", "error": None, "incomplete_details": None, "output": [],
            "usage": None, **{name: getattr(body, name) for name in _ECHOED},
        }  # fmt: skip
        self._numbers = count()
        self._pieces: list[str] = []  # of the last item's text, while that is open

    def start(self, model: str, num_prompt_tokens: int) -> Iterator[Event]:
        self.reply["model"] = model
        yield self._event("created", response=self.reply)
        yield self._event("in_progress", response=self.reply)

    def text(self, text: str, is_reasoning: bool) -> Iterator[Event]:
        kind = "reasoning" if is_reasoning else "message"
        if not (self._pieces and self._item["type"] == kind):
            item: dict[str, Any] = {"summary": []} if is_reasoning else {"role": "assistant"}
            yield from self._open(kind, "rs" if is_reasoning else "msg", content=[], **item)
            part: dict[str, Any] = {"type": "reasoning_text", "text": ""}
            if not is_reasoning:
                part |= {"type": "output_text", "annotations": [], "logprobs": []}
            self._item["content"].append(part)
            yield self._part_event("content_part.added", part=part)
        self._pieces.append(text)
        yield self._text_event("delta", delta=text)

    def call(self, call_id: str, name: str, arguments: str) -> Iterator[Event]:
        yield from self._open("function_call", "fc", call_id=call_id, name=name, arguments="")
        self._item["arguments"] = arguments
        yield self._item_event("function_call_arguments.delta", delta=arguments)
        yield self._item_event("function_call_arguments.done", name=name, arguments=arguments)
        yield self._done("completed")

    def finish(self, choice: dict[str, Any], usage: dict[str, Any]) -> Iterator[Event]:
        status = "incomplete" if choice["finish_reason"] == "length" else "completed"
        if status == "completed" and all(x["type"] == "reasoning" for x in self.reply["output"]):
            yield from self.text("", is_reasoning=False)
        yield from self._close_text(status)
        self.reply |= {
            "status": status,
            "incomplete_details": None
            if status == "completed"
            else {"reason": "max_output_tokens"},
            "usage": {
                "input_tokens": usage["prompt_tokens"],
                "input_tokens_details": usage["prompt_tokens_details"] | {"cache_write_tokens": 0},
                "output_tokens": usage["completion_tokens"],
                "output_tokens_details": usage["completion_tokens_details"],
                "total_tokens": usage["total_tokens"],
            },
        }
        if self._body.store:
            self._store.add(self.reply, self._body.items)
        yield self._event(status, response=self.reply)

    def failure(self, problem: Exception) -> Event:
        """The official client raises at an event with an `error`, and others read its top."""
        error = error_reply(problem)[1]["error"]
        fields = {"code": str(error["code"]), "message": error["message"], "param": error["param"]}
        return self._event("", error=error, **fields) | {"type": "error"}

    @property
    def _item(self) -> dict[str, Any]:
        return self.reply["output"][-1]

    def _open(self, kind: str, prefix: str, **fields: Any) -> Iterator[Event]:
        yield from self._close_text("completed")
        self.reply["output"].append(
            {"id": _new_id(prefix), "type": kind, "status": "in_progress", **fields}
        )
        yield self._event("output_item.added", output_index=self._index, item=self._item)

    def _close_text(self, status: str) -> Iterator[Event]:
        if self._pieces:
            (part,) = self._item["content"]
            part["text"], self._pieces = "".join(self._pieces), []
            yield self._text_event("done", text=part["text"])
            yield self._part_event("content_part.done", part=part)
            yield self._done(status)

    def _done(self, status: str) -> Event:
        self._item["status"] = status
        return self._event("output_item.done", output_index=self._index, item=self._item)

    @property
    def _index(self) -> int:
        return len(self.reply["output"]) - 1

    def _text_event(self, step: str, **fields: Any) -> Event:
        kind = self._item["content"][0]["type"]
        more = {"logprobs": []} if kind == "output_text" else dict[str, Any]()
        return self._part_event(f"{kind}.{step}", **fields, **more)

    def _part_event(self, kind: str, **fields: Any) -> Event:
        return self._item_event(kind, content_index=0, **fields)

    def _item_event(self, kind: str, **fields: Any) -> Event:
        return self._event(kind, item_id=self._item["id"], output_index=self._index, **fields)

    def _event(self, kind: str, **fields: Any) -> Event:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(16)}"
