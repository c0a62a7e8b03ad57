"""What passes between the engine's facade and its core."""

from array import array
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import msgspec
import numpy as np

from sidecar.protocol.images import PromptImages
from sidecar.protocol.sampling_params import SamplingParams

FinishReason = dict[str, Any]  # as in a reply's `meta_info`


class LogprobOptions(NamedTuple):
    prompt_start: int | None = None  # score the prompt's tokens after this position
    top_k: int = 0
    token_ids: tuple[int, ...] = ()
    prompt_temperature: float = 1.0

    @property
    def wants_alternatives(self) -> bool:
        return bool(self.top_k or self.token_ids)


class Alternatives(NamedTuple):
    """Logprobs of other tokens at one position, as `(logprob, token)`."""

    top: list[tuple[float, int]]
    named: list[tuple[float, int]]


class DraftCounts(NamedTuple):
    steps: int = 0  # that verified a draft of this request
    proposed: int = 0
    accepted: int = 0

    def plus(self, proposed: int, accepted: int) -> "DraftCounts":
        return DraftCounts(self.steps + 1, self.proposed + proposed, self.accepted + accepted)


@dataclass(frozen=True, slots=True)
class EngineRequest:
    """One sample to generate, or one sequence to score, already checked."""

    rid: str
    prompt: array  # of int32; never changed, since samples share it
    params: SamplingParams
    noise_key: int
    logprobs: LogprobOptions | None = None
    stream: bool = False
    parent_rids: tuple[str, ...] = ()  # of its call and its prompt, which `rid` was made from
    segments: array | None = None  # an encoder's token types
    embeds: np.ndarray | None = None  # [token, hidden]; then `prompt` only counts them
    processor: Any = None  # a logit processor, or the name of one
    adapter: str | None = None
    images: PromptImages | None = None
    routes_start: int | None = None  # report the experts of the tokens from this position on

    @property
    def prompt_ids(self) -> array:
        return self.prompt if self.embeds is None else array("i")


class EngineOutput(msgspec.Struct, array_like=True):
    """What a request has produced since its last report."""

    rid: str
    tokens: list[int]
    logprobs: list[float]
    alternatives: list[Alternatives]
    top_p_sets: list[bytes]  # of int32 ids, for each token
    prompt_logprobs: list[float]
    prompt_alternatives: list[Alternatives]
    cached_tokens: int
    num_retractions: int
    version_starts: list[tuple[str, int]]  # each weight version, and its first output token
    weight_version: str
    finish_reason: FinishReason | None
    scores: list[float] | None  # a classifier's logits, or an embedding
    routes: bytes | None = None  # int32 [token, layer, choice], in the last report
    draft_counts: DraftCounts | None = None

    @staticmethod
    def joined(parts: "list[EngineOutput]") -> "EngineOutput":
        """One report in place of a request's consecutive ones."""
        names = (
            "tokens", "logprobs", "alternatives", "top_p_sets", "prompt_logprobs",
            "prompt_alternatives",
        )  # fmt: skip
        lists = {name: [each for part in parts for each in getattr(part, name)] for name in names}
        return msgspec.structs.replace(parts[-1], **lists)


# Takes a call's reports, or the error that ends the call. It runs on the core's thread.
Sink = Callable[[EngineOutput | Exception], None]


class Link(Protocol):
    """The way to a core, in this process or another."""

    def submit(self, engine_requests: list[EngineRequest], sink: Sink) -> Future[Any]:
        """Done once the core has taken them. In this process, its result is the core's thread."""
        ...

    def cancel(self, sink: Sink) -> None: ...
