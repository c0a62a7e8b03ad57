"""The engine's record of one sample: its tokens so far, and when it stops."""

from array import array
from collections.abc import Callable, Hashable
from typing import Any

import msgspec
import numpy as np

from sidecar.config import PAGE_SIZE
from sidecar.protocol.generate import EngineRequest
from sidecar.protocol.outputs import Alternatives, DraftCounts, EngineOutput, FinishReason, Sink
from sidecar.protocol.replies import PrecisionInfo

NO_REQ_SLOT = NO_SLOT = -1


class Request:
    """One sample or one sequence to score, from its submission to its last report."""

    def __init__(
        self,
        engine_request: EngineRequest,
        sink: Sink,
        find_stop_string: Callable[[int], str | None] | None = None,
        matcher: Any = None,
        processor: Callable[..., Any] | None = None,
        thinking: Any = None,
    ) -> None:
        self.rid = engine_request.rid
        self.parent_rids = engine_request.parent_rids
        self.segments = engine_request.segments
        self.embeds = engine_request.embeds
        self.adapter, self.adapter_slot = engine_request.adapter, NO_SLOT
        self.images = engine_request.images
        self.routes_start = engine_request.routes_start
        self.params = engine_request.params
        self.noise_key = engine_request.noise_key
        self.logprob_options = engine_request.computed_logprobs
        self.stream = engine_request.stream
        self.sink = sink
        self._find_stop_string = find_stop_string
        self.matcher = matcher  # where the output stands in its grammar
        self.processor = processor
        self.thinking = thinking  # what is left of its budget
        self.is_guided = self._needs_last_token()
        self.returns_top_p_sets = self.params.returns_top_p_sets

        self.tokens = engine_request.prompt[:]  # the prompt, and then the output
        self.prompt_len = len(self.tokens)
        self.logprobs: list[float] = []
        self.alternatives: list[Alternatives] = []
        self.top_p_sets: list[bytes] = []  # not yet reported
        self.top_p_bytes = 0
        self.forced: tuple[int, ...] = ()
        self.prompt_logprobs: list[float] = []
        self.prompt_alternatives: list[Alternatives] = []
        self.scores: list[float] | None = None
        self.routes: list[np.ndarray] = []  # [token, layer, choice], one for each time it has run
        self.version_starts: list[tuple[str, int]] = []
        self.finish_reason: FinishReason | None = None
        self.num_reported = 0
        self.cached_tokens = 0
        self.num_retractions = 0
        self.draft_counts = DraftCounts()
        self.has_started = False

        # Set by the scheduler while the request runs.
        self.req_slot = NO_REQ_SLOT
        self.max_len = 0  # of prompt and output together
        self.num_published = 0  # leading pages that are in the radix tree
        self.is_cacheable = True

        # What decides a page's KV beside its tokens. The tree hands it down to later pages.
        self.salts: dict[int, tuple[Hashable, ...]] = {0: (self.adapter,)} if self.adapter else {}
        for first, image in self.images.placed if self.images else ():
            page = first // PAGE_SIZE
            self.salts[page] = (*self.salts.get(page, ()), (first, image.digest))

    def page_key(self, index: int) -> Hashable:
        tokens = self.tokens[index * PAGE_SIZE : (index + 1) * PAGE_SIZE].tobytes()
        return (tokens, self.salts[index]) if index in self.salts else tokens

    def image_around(self, place: int) -> tuple[int, int]:
        """The start and end of the image that a cut at `place` would part, or `place` twice."""
        for first, image in self.images.placed if self.images else ():
            if first < place < first + image.num_tokens:
                return first, first + image.num_tokens
        return place, place

    @property
    def num_generated(self) -> int:
        return len(self.tokens) - self.prompt_len

    @property
    def known_tokens(self) -> array:
        """Without the placeholders of a prompt that came as embeddings."""
        return self.tokens if self.embeds is None else self.tokens[self.prompt_len :]

    @property
    def first_unscored(self) -> int | None:
        """The first prompt position whose logits are still wanted, to score the token after it."""
        start = self.logprob_options.prompt_start
        if start is None or start + len(self.prompt_logprobs) >= self.prompt_len - 1:
            return None
        return start + len(self.prompt_logprobs)

    def add_eos_ids(self, ids: frozenset[int]) -> bool:
        """Return whether any is new. A grammar keeps the ends that it was compiled with."""
        params = self.params
        if params.ignore_eos or self.matcher or ids <= params.stop_token_ids:
            return False
        self.params = msgspec.structs.replace(params, stop_token_ids=params.stop_token_ids | ids)
        return True

    def forget_partial_prompt_scores(self) -> None:
        """The rest would come from other weights."""
        if self.first_unscored is not None:
            self.prompt_logprobs, self.prompt_alternatives = [], []

    def append(self, token: int, logprob: float, weight_version: str) -> FinishReason | None:
        """Take a sampled token, and say why the request ends with it, if it does."""
        if len(self.tokens) >= self.max_len:  # no new tokens were asked for
            return self.length_reason()
        if not self.version_starts or self.version_starts[-1][0] != weight_version:
            self.version_starts.append((weight_version, self.num_generated))
        if self.thinking:
            self.forced += () if self.thinking.free_tokens else (self.num_generated,)
            self.thinking.advance(token)
            self.is_guided = self._needs_last_token()
        self.tokens.append(token)
        self.logprobs.append(logprob)
        if token in self.params.stop_token_ids:
            return {"type": "stop", "matched": token}
        if self.matcher:
            self.matcher.advance(token)
        if self._find_stop_string:
            stop = self._find_stop_string(token)
            if stop and self.num_generated > self.params.min_new_tokens:
                return {"type": "stop", "matched": stop}
        return self.length_reason() if len(self.tokens) == self.max_len else None

    def _needs_last_token(self) -> bool:
        """Whether a draw may depend on the token before, which the host then has to wait for."""
        is_due = self.thinking is not None and self.thinking.free_tokens <= 1
        return is_due or self.matcher is not None or self.processor is not None

    def length_reason(self) -> FinishReason:
        return {"type": "length", "length": self.num_generated}

    def report(self, weight_version: str, precision: PrecisionInfo | None = None) -> None:
        start, self.num_reported = self.num_reported, self.num_generated
        top_p_sets, self.top_p_sets = self.top_p_sets[: self.num_generated - start], []
        has_routes = self.finish_reason and self.routes_start is not None
        self.sink(
            EngineOutput(
                rid=self.rid,
                tokens=self.tokens[self.prompt_len + start :].tolist(),
                logprobs=self.logprobs[start:],
                # Without new tokens, the one is that of the prompt's last position.
                alternatives=self.alternatives[start : self.num_generated or 1],
                top_p_sets=top_p_sets,
                prompt_logprobs=[] if start else self.prompt_logprobs,
                prompt_alternatives=[] if start else self.prompt_alternatives,
                cached_tokens=self.cached_tokens,
                num_retractions=self.num_retractions,
                version_starts=list(self.version_starts),
                weight_version=weight_version,
                finish_reason=self.finish_reason,
                scores=self.scores,
                routes=b"".join(map(bytes, self.routes)) if has_routes else None,
                draft_counts=self.draft_counts if self.draft_counts.steps else None,
                forced=self.forced,
                precision=precision,
            )
        )
