"""`/v1/completions`: continues texts or token ids."""

from typing import Any, ClassVar

from sidecar.protocol.generate import Generate
from sidecar.protocol.replies import Reply
from sidecar.server.openai.choices import Choices, Kind, Scored, Shape, scored_tokens
from sidecar.server.openai.fields import (
    Count,
    Prompts,
    SamplingBody,
    naming_fields,
    refusal,
    texts_or_ids,
)
from sidecar.server.openai.prompt_logprobs import prompt_logprobs
from sidecar.server.openai.tokens import Offsets, Spellings
from sidecar.server.service import Service
from sidecar.text.tokenizer import Tokenizer

_KIND = Kind("cmpl-", "text_completion", "text_completion")
_DEFAULT_MAX_TOKENS = 16
_RENAMED = {"input_ids": "prompt", "top_logprobs_num": "logprobs"}


class CompletionBody(SamplingBody, kw_only=True):
    """The body of `/v1/completions`."""

    IDLE: ClassVar = {"best_of": 1, "suffix": ""}

    prompt: Prompts
    echo: bool = False
    logprobs: Count | None = None
    prompt_logprobs: Count | None = None
    cache_salt: str | None = None  # vLLM's; KV of older weights is never hit, with or without it
    verbatim: bool = False


async def complete(service: Service, spellings: Spellings, body: CompletionBody) -> Any:
    tokenizer, has_logprobs = service.files.tokenizer, body.logprobs is not None
    texts, ids = texts_or_ids("prompt", body.prompt)
    if tokenizer is None and (texts is not None or not body.return_token_ids):
        field = "return_token_ids" if texts is None else "prompt"
        raise refusal(field, "without a tokenizer, pass token ids and set return_token_ids")
    max_tokens = _DEFAULT_MAX_TOKENS if body.max_tokens is None else body.max_tokens
    params, renamed = body.sampling_params(max_tokens)
    params["top_k"] = params["top_k"] or None  # vLLM's clients turn it off with 0
    given = Generate(
        texts, params, ids, return_logprob=has_logprobs, top_logprobs_num=body.logprobs,
        logprob_start_len=0 if body.echo and has_logprobs else None, verbatim=body.verbatim,
    )  # fmt: skip

    def new_shape(index: int) -> Shape:
        prompt = texts[index // body.n] if isinstance(texts, list) else texts
        add = _Completion(body, tokenizer, spellings, prompt).add
        return (lambda reply: add(reply) | scores[index // body.n]) if scores else add

    with naming_fields(renamed | _RENAMED):
        scores = await prompt_logprobs(service, body, given)
        return await Choices(service, body, _KIND, new_shape).answer(given)


class _Completion:
    """Turns the replies of one sample into a choice. `prompt` is None if it came as token ids."""

    def __init__(
        self,
        body: CompletionBody,
        tokenizer: Tokenizer | None,
        spellings: Spellings,
        prompt: str | None,
    ) -> None:
        self._body, self._tokenizer, self._spellings = body, tokenizer, spellings
        self._prompt, self._skips_special = prompt, body.skip_special_tokens is not False
        self._has_started = False
        self._offsets: Offsets | None = None

    def add(self, reply: Reply) -> dict[str, Any]:
        echoes = self._body.echo and not self._has_started
        echo = self._echo(reply["prompt_ids"]) if echoes else ""
        choice: dict[str, Any] = {"text": echo + reply.get("text", "")}
        if self._body.logprobs is not None:
            before = scored_tokens(reply, "input") if echoes else []
            scored = before + scored_tokens(reply, "output")
            choice["logprobs"] = {
                "tokens": [self._label(each.token) for each in scored],
                "token_logprobs": [each.logprob for each in scored],
                "top_logprobs": [*map(self._top, scored)],
                "text_offset": self._text_offsets(reply, echo, len(before)),
            }
        self._has_started = True
        return choice

    def _echo(self, ids: list[int]) -> str:
        if self._prompt is None and self._tokenizer:
            return self._tokenizer.decode(ids, self._skips_special, space_special=False)
        return self._prompt or ""

    def _text_offsets(self, reply: Reply, echo: str, num_echoed: int) -> list[int] | None:
        if (tokenizer := self._tokenizer) is None:
            return None
        ids = reply["prompt_ids"]
        if self._offsets:  # a stream's later chunk
            return self._offsets.extend(reply["output_ids"])
        self._offsets = Offsets(tokenizer, ids, self._skips_special, len(echo))
        # A caller's own text has its special tokens, but not the BOS that the tokenizer added.
        is_text, first = self._prompt is not None, self._spellings.label(ids[0], as_id=False)
        num_added = int(is_text and ids[0] == tokenizer.bos_id and not echo.startswith(first))
        within = Offsets(tokenizer, [], self._skips_special and not is_text)
        echoed = ([0] * num_added + within.extend(ids[num_added:num_echoed]))[:num_echoed]
        return [min(each, len(echo)) for each in echoed] + self._offsets.extend(reply["output_ids"])

    def _top(self, scored: Scored) -> dict[str, float] | None:
        """The top logprobs at one position. As at OpenAI, they include the token's own."""
        if scored.logprob is None:
            return None
        top: dict[str, float] = {}
        for token, logprob in (*scored.top, (scored.token, scored.logprob)):
            top.setdefault(self._label(token), logprob)
        return top

    def _label(self, token: int) -> str:
        return self._spellings.label(token, self._body.return_tokens_as_token_ids)
