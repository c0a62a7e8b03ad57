"""`/v1/embeddings`: the engine's `encode`, in OpenAI's format."""

import asyncio
import base64
from typing import Annotated, Any, ClassVar, Literal

import msgspec
import numpy as np

from sidecar.frontend.scoring import require_task
from sidecar.protocol.openai_extensions import IDLE_IN_EMBEDDINGS
from sidecar.protocol.scoring import Encode
from sidecar.server.openai.fields import Prompts, naming_fields, refusal, texts_or_ids
from sidecar.server.service import Service


class EmbeddingBody(msgspec.Struct):
    """The body of `/v1/embeddings`."""

    IDLE: ClassVar = IDLE_IN_EMBEDDINGS

    input: Prompts
    model: str | None = None
    user: str | None = None
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, msgspec.Meta(ge=1)] | None = None
    verbatim: bool = False


async def embed(service: Service, body: EmbeddingBody) -> dict[str, Any]:
    spec = service.files.spec
    require_task(spec.task, "/v1/embeddings", "embed")
    service.models.require_base(body.model)
    size = spec.hf_config.hidden_size * len(spec.task.pooling)
    size = min(size, spec.task.max_width or size)
    if (body.dimensions or 0) > size:
        raise refusal("dimensions", f"the model's embeddings have only {size}")
    texts, ids = texts_or_ids("input", body.input)
    with naming_fields(dict.fromkeys(("input_ids", "prompt", "n"), "input")):
        result = await service.call(Encode(texts, ids, body.verbatim))
    replies = result if isinstance(result, list) else [result]

    def entry(index: int, reply: dict[str, Any]) -> dict[str, Any]:
        vector = np.array(reply["embedding"][: body.dimensions], "<f4")
        if len(vector) < size and spec.task.normalizes:
            vector /= np.linalg.norm(vector) or 1
        is_packed = body.encoding_format == "base64"
        embedding = base64.b64encode(vector.tobytes()).decode() if is_packed else vector.tolist()
        return {"object": "embedding", "index": index, "embedding": embedding}

    count = sum(reply["meta_info"]["prompt_tokens"] for reply in replies)
    return {
        "object": "list",
        "data": await asyncio.to_thread(lambda: [entry(*each) for each in enumerate(replies)]),
        "model": service.model_name,
        "usage": {"prompt_tokens": count, "total_tokens": count},
        "metadata": {"weight_version": replies[-1]["meta_info"]["weight_version"]},
    }
