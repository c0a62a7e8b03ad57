"""What the core reports about a request, for the frontend to make replies of."""

from collections.abc import Callable
from typing import NamedTuple

import msgspec

from sidecar.protocol.replies import FinishReason, PrecisionInfo


class Alternatives(NamedTuple):
    """What is asked of one position beside its token's logprob. Pairs are `(logprob, token)`."""

    top: list[tuple[float, int]]
    named: list[tuple[float, int]]
    entropy: float | None = None
    hidden_state: bytes | None = None  # of fp32


class DraftCounts(NamedTuple):
    """How a request's speculative drafts have fared."""

    steps: int = 0  # that verified a draft of this request
    proposed: int = 0
    accepted: int = 0  # and followed by a token, so none past the request's end

    def after_step(self, proposed: int) -> "DraftCounts":
        return DraftCounts(self.steps + 1, self.proposed + proposed, self.accepted)

    def after_acceptance(self) -> "DraftCounts":
        return DraftCounts(self.steps, self.proposed, self.accepted + 1)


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
    forced: tuple[int, ...] = ()  # the places in the whole output where a budget ended a thought
    precision: PrecisionInfo | None = None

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
