"""`/inference/v1/generate`: from token ids to token ids, with the set that each was drawn from."""

import asyncio
import uuid
from typing import Annotated, Any, Literal

import msgspec

from sidecar.protocol.generate import Generate
from sidecar.protocol.kept_sets import kept_sets
from sidecar.protocol.replies import Reply
from sidecar.protocol.sampling_params import TOP_P_SETS
from sidecar.server.openai.fields import naming_fields
from sidecar.server.service import Service

_Count = Annotated[int, msgspec.Meta(ge=0)]
_MOST_RANKS_SEARCHED = 64  # for the sampled token, beyond the top logprobs that were asked for
_RENAMED = {
    "input_ids": "token_ids", "lora_path": "model", "rid": "request_id",
    "top_logprobs_num": "sampling_params.logprobs", "min_new_tokens": "sampling_params.min_tokens",
}  # fmt: skip


class Sampling(msgspec.Struct, forbid_unknown_fields=True):
    """vLLM's sampling parameters, with its defaults. The engine checks them for range."""

    max_tokens: _Count | None = 16
    min_tokens: _Count = 0
    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    logprobs: _Count | None = None
    output_kind: Literal[2] = 2  # one reply, at the end


class TokensBody(msgspec.Struct, kw_only=True):
    """The body of `/inference/v1/generate`."""

    token_ids: list[int]
    sampling_params: Sampling = msgspec.field(default_factory=Sampling)
    model: str | None = None
    request_id: str | None = None
    cache_salt: str | None = None  # KV of older weights is never hit, with or without it
    features: None = None


async def generate_tokens(service: Service, body: TokensBody) -> dict[str, Any]:
    """With top-k, top-p or min-p, all logprobs are normalised over `sampling_mask`."""
    given, rid = body.sampling_params, body.request_id or uuid.uuid4().hex
    same = ("n", "temperature", "top_p", "min_p", "repetition_penalty", "stop_token_ids")
    params = {name: getattr(given, name) for name in (*same, "ignore_eos")} | {
        "max_new_tokens": given.max_tokens, "min_new_tokens": given.min_tokens,
        "top_k": given.top_k or -1, "sampling_seed": given.seed,
        "custom_params": {TOP_P_SETS: True},
    }  # fmt: skip
    call = Generate(
        None, params, body.token_ids, rid=rid, lora_path=service.models.adapter(body.model),
        return_logprob=given.logprobs is not None,
        top_logprobs_num=_num_ranks(given, service.frontend.reader.vocab_size),
    )  # fmt: skip
    with naming_fields(_RENAMED):
        async with service.models.finding(body.model):
            result = await service.call(call)

    def choices() -> list[dict[str, Any]]:
        replies = result if isinstance(result, list) else [result]
        return [_choice(index, reply, given.logprobs) for index, reply in enumerate(replies)]

    return {"request_id": rid, "choices": await asyncio.to_thread(choices)}


def _num_ranks(given: Sampling, vocab_size: int) -> int:
    if not given.logprobs:
        return 0
    is_open = given.top_k < 1 and (given.top_p < 1 or given.min_p > 0)
    kept = vocab_size if is_open else min(given.top_k, vocab_size)
    return max(given.logprobs, min(kept, _MOST_RANKS_SEARCHED))


def _choice(index: int, reply: Reply, num_top: int | None) -> dict[str, Any]:
    info, sets = reply["meta_info"], kept_sets(reply)
    mask = None if sets is None else [each.tolist() for each in sets]
    logprobs = None
    if num_top is not None:
        rows = info["output_token_logprobs"]
        tops = info.get("output_top_logprobs") or [[]] * len(rows)
        columns = zip(rows, tops, mask or [None] * len(rows), strict=True)
        logprobs = {"content": [_position(*each, num_top) for each in columns]}
    return {
        "index": index, "token_ids": reply["output_ids"], "logprobs": logprobs,
        "sampling_mask": mask, "finish_reason": info["finish_reason"]["type"],
        "weight_versions": info["weight_versions"],
    }  # fmt: skip


def _position(row: Any, top: list[Any], kept: list[int] | None, num_top: int) -> dict[str, Any]:
    """The engine's top logprobs are over the whole vocabulary, and the sampled one over the set.

    The sampled token's two values give the shift between them. If it ranks too low to have both,
    it is the only one listed.
    """
    logprob, token, _ = row
    whole = {each: value for value, each, _ in top}
    listed = {}
    if kept is None:
        listed = whole
    elif token in whole:
        shift, members = logprob - whole[token], whole.keys() & kept
        listed = {each: min(value + shift, 0) for each, value in whole.items() if each in members}
    listed = dict([*listed.items()][:num_top]) | {token: logprob}
    return _entry(token, logprob) | {"top_logprobs": [_entry(*each) for each in listed.items()]}


def _entry(token: int, logprob: float) -> dict[str, Any]:
    return {"token": f"token_id:{token}", "token_id": token, "logprob": logprob}
