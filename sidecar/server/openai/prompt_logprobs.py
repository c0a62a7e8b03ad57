"""`prompt_logprobs` on `/v1/completions`, by which TRL asks a teacher about a student's sample."""

from typing import Any

from sidecar.errors import EngineStateError
from sidecar.protocol.generate import Generate
from sidecar.protocol.scoring import Logprobs
from sidecar.server.openai.fields import naming_fields, refusal
from sidecar.server.service import Service

_Position = dict[str, dict[str, Any]] | None  # by token id; a prompt's first token has none


async def prompt_logprobs(service: Service, body: Any, given: Generate) -> list[dict[str, Any]]:
    """For each prompt of `given`, what its choices gain. Nothing, unless `body` asks for it."""
    if body.prompt_logprobs is None:
        return []
    if body.stream:
        raise refusal("prompt_logprobs", "it does not go with stream")
    adapter = service.models.adapter(body.model, body.lora_path)
    call = Generate(
        given.prompt, {"max_new_tokens": 0}, given.input_ids, lora_path=adapter,
        logprob_start_len=0, top_logprobs_num=body.prompt_logprobs, verbatim=given.verbatim,
    )  # fmt: skip
    with naming_fields({"top_logprobs_num": "prompt_logprobs"}):
        result = await service.call(call)
    replies = result if isinstance(result, list) else [result]
    if any(reply["meta_info"]["finish_reason"]["type"] == "abort" for reply in replies):
        raise EngineStateError("the prompt's scoring was aborted")
    temperature, tempered = body.temperature or 1.0, [None] * len(replies)
    if temperature != 1:
        rows = [reply["prompt_ids"] for reply in replies]
        tempered = await service.call(Logprobs(rows, 1, temperature, adapter, verbatim=True))
    return [
        {"prompt_logprobs": _positions(reply["meta_info"], own, temperature)}
        for reply, own in zip(replies, tempered, strict=True)
    ]


def _positions(info: Any, tempered: list[float] | None, temperature: float) -> list[_Position]:
    """Top logprobs of a prompt come unscaled. Its own token's two values give the normaliser."""
    rows = info["input_token_logprobs"][1:]
    tops = info.get("input_top_logprobs", [None] + [[]] * len(rows))[1:]
    positions: list[_Position] = [None]
    for index, ((own, token, _), top) in enumerate(zip(rows, tops, strict=True)):
        shift = tempered[index] - own / temperature if tempered else 0
        values = {each: value for value, each, _ in top}
        values.setdefault(token, own)
        positions.append({
            str(each): {"logprob": min(value / temperature + shift, 0), "rank": rank}
            for rank, (each, value) in enumerate(values.items(), 1)
        })  # fmt: skip
    return positions
