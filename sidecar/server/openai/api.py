"""Builds the state that the OpenAI routes share."""

import os
import time
from collections.abc import Awaitable, Callable
from typing import Annotated, Any

from fastapi import Depends, Request

from sidecar.media.processing import processor_template
from sidecar.protocol.control import GetState
from sidecar.server.openai.batches import Batches, Endpoint
from sidecar.server.openai.chat import Chats
from sidecar.server.openai.chat_body import ChatBody
from sidecar.server.openai.completions import CompletionBody, complete
from sidecar.server.openai.embeddings import EmbeddingBody, embed
from sidecar.server.openai.files import FileStore, storage_folder
from sidecar.server.openai.response_store import ResponseStore
from sidecar.server.openai.template import ChatTemplate
from sidecar.server.openai.tokens import Spellings
from sidecar.server.service import Service


class Api:
    """The OpenAI API of one server: its endpoints, models, responses, files and batches."""

    def __init__(self, service: Service) -> None:
        tokenizer, options = service.files.tokenizer, service.options
        config, own = service.config, None
        if service.files.vision and tokenizer and options.chat_template is None:
            own = processor_template(os.path.expanduser(config.model_path), config.revision)
        template = ChatTemplate(
            tokenizer,
            options.chat_template,
            options.tool_call_parser,
            own,
            options.reasoning_parser,
        )
        spellings = Spellings(tokenizer)
        self.chats = Chats(service, spellings, template)
        self._service = service
        self._model = {
            "id": service.model_name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "sidecar",
            "max_model_len": service.frontend.reader.context_length,
        }

        def endpoint(kind: Any, handler: Callable[..., Awaitable[Any]], *parts: Any) -> Endpoint:
            async def answer(body: Any) -> Any:
                async with service.models.finding(body.model):
                    return await handler(*parts, body)

            return Endpoint(kind, answer)

        self.endpoints = {
            "/v1/completions": endpoint(CompletionBody, complete, service, spellings),
            "/v1/chat/completions": endpoint(ChatBody, self.chats.answer),
            "/v1/embeddings": endpoint(EmbeddingBody, embed, service),
        }
        self.chat = self.endpoints["/v1/chat/completions"].answer
        self.responses = ResponseStore()
        self.files = FileStore(storage_folder(options))
        self.batches = Batches(
            self.files, self.endpoints, lambda: service.has_stopped or bool(service.worker.death)
        )

    async def models(self) -> dict[str, dict[str, Any]]:
        """The base model and each loaded adapter, by id."""
        service, base = self._service, self._service.model_name
        loaded = (
            (await service.call(GetState()))["lora_adapters"] if service.config.serves_lora else {}
        )
        return {base: self._model} | {
            name: self._model | {"id": name, "root": source, "parent": base}
            for name, source in loaded.items()
        }


async def _api(request: Request) -> Api:
    return request.app.state.openai


TheApi = Annotated[Api, Depends(_api)]
