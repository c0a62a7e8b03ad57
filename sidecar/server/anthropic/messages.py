"""`/v1/messages`: a chat's answer as content blocks, and as the events that announce them."""

import asyncio
import secrets
from collections.abc import Iterator
from typing import Any

import msgspec
from starlette.responses import Response

from sidecar.server.anthropic.body import RENAMED, CountBody, MessagesBody
from sidecar.server.openai.chat import Chat, Chats
from sidecar.server.openai.fields import naming_fields
from sidecar.server.openai.translation import Event, translated
from sidecar.server.responses import anthropic_error_reply, json_response

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


async def create_message(chat: Chat, body: MessagesBody) -> Response:
    with naming_fields(RENAMED):
        return await translated(chat, await asyncio.to_thread(body.as_chat), _Writer())


async def count_tokens(chats: Chats, body: CountBody) -> Response:
    with naming_fields(RENAMED):
        count = await asyncio.to_thread(lambda: len(chats.prompt_ids(body.as_chat())))
    return json_response({"input_tokens": count})


class _Writer:
    """Builds one message."""

    def __init__(self) -> None:
        self._blocks: list[dict[str, Any]] = []
        self.reply: dict[str, Any] = {
            "id": f"msg_{secrets.token_hex(16)}", "type": "message", "role": "assistant",
            "content": self._blocks, "stop_reason": None, "stop_sequence": None,
        }  # fmt: skip
        self._pieces: list[str] = []  # of the last block's text, while that is open

    def start(self, model: str, num_prompt_tokens: int) -> Iterator[Event]:
        usage = {"input_tokens": num_prompt_tokens, "output_tokens": 0}
        self.reply |= {"model": model, "usage": usage}
        yield {"type": "message_start", "message": self.reply}

    def text(self, text: str, is_reasoning: bool) -> Iterator[Event]:
        kind = "thinking" if is_reasoning else "text"
        if not (self._pieces and self._blocks[-1]["type"] == kind):
            signature = {"signature": ""} if is_reasoning else {}
            yield from self._open({"type": kind, kind: "", **signature})
        self._pieces.append(text)
        yield self._event("delta", delta={"type": f"{kind}_delta", kind: text})

    def call(self, call_id: str, name: str, arguments: str) -> Iterator[Event]:
        yield from self._open({"type": "tool_use", "id": call_id, "name": name, "input": {}})
        self._blocks[-1]["input"] = msgspec.Raw(arguments)
        yield self._event("delta", delta={"type": "input_json_delta", "partial_json": arguments})
        yield self._event("stop")

    def finish(self, choice: dict[str, Any], usage: dict[str, Any]) -> Iterator[Event]:
        yield from self._close_text()
        delta = {"stop_reason": _STOP_REASONS[choice["finish_reason"]], "stop_sequence": None}
        if choice["finish_reason"] == "stop" and isinstance(choice["matched_stop"], str):
            delta = {"stop_reason": "stop_sequence", "stop_sequence": choice["matched_stop"]}
        self.reply |= delta
        self.reply["usage"]["output_tokens"] = usage["completion_tokens"]
        yield {"type": "message_delta", "delta": delta, "usage": self.reply["usage"]}
        yield {"type": "message_stop"}

    def failure(self, problem: Exception) -> Event:
        return anthropic_error_reply(problem)[1]

    def _open(self, block: dict[str, Any]) -> Iterator[Event]:
        yield from self._close_text()
        self._blocks.append(block)
        yield self._event("start", content_block=block)

    def _close_text(self) -> Iterator[Event]:
        if self._pieces:
            block = self._blocks[-1]
            block[block["type"]], self._pieces = "".join(self._pieces), []
            if "signature" in block:  # LiteLLM sends no thought back that lacks one
                block["signature"] = signature = secrets.token_hex(16)
                yield self._event(
                    "delta", delta={"type": "signature_delta", "signature": signature}
                )
            yield self._event("stop")

    def _event(self, step: str, **fields: Any) -> Event:
        return {"type": f"content_block_{step}", "index": len(self._blocks) - 1, **fields}
