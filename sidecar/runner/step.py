"""A launched batch, and how its results reach its requests."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from sidecar.errors import RequestError
from sidecar.protocol.outputs import FinishReason
from sidecar.runner.logprobs import Block, PromptScores
from sidecar.runner.top_p_sets import TopPSets, keep_top_p_set
from sidecar.scheduler.request import Request

Outcomes = Iterator[tuple[Request, FinishReason | None]]


class Step:
    """A batch in flight. Make it last, on the stream that copies its results to the host."""

    def __init__(self, device: torch.device, deliver: Callable[[str], Outcomes]) -> None:
        self._deliver, is_cuda = deliver, device.type == "cuda"
        self._done = torch.cuda.current_stream(device).record_event() if is_cuda else None

    def collect(self, weight_version: str) -> Outcomes:
        """Wait for the device. Yield each request that has news, and why it ends, if it does."""
        if self._done:
            self._done.synchronize()
        return self._deliver(weight_version)


class Draws(NamedTuple):
    """The tokens of one call of the sampler, with the logprobs that were asked for."""

    requests: list[Request]  # each row's
    samples: torch.Tensor  # for each row, a token and its logprob
    alternatives: dict[tuple[int, ...], Block]  # by their rows
    top_p_sets: TopPSets | None

    def deliver(self, weight_version: str, depths: Sequence[int] | None = None) -> Outcomes:
        """`depths` say how many drafted tokens each row drew after, or -1 if one was wrong."""
        samples = self.samples.tolist()
        alternatives = {
            row: each
            for rows, block in self.alternatives.items()
            for row, each in zip(rows, block.read(), strict=True)
        }
        sets = self.top_p_sets.read(samples) if self.top_p_sets else {}
        for row, (request, (token, logprob)) in enumerate(zip(self.requests, samples, strict=True)):
            if request.finish_reason or (depths and depths[row] < 0):
                continue  # it may have met a stop token while this row was already on its way
            if depths and depths[row]:
                request.draft_counts = request.draft_counts.after_acceptance()
            if row in alternatives:
                request.alternatives.append(alternatives[row])
            if row in sets:
                keep_top_p_set(request, sets[row])
            if not math.isfinite(logprob):
                yield request, _fail_as_not_finite(request)
            elif reason := request.append(int(token), logprob, weight_version):
                yield request, reason
            elif request.stream and request.num_generated % request.params.stream_interval == 0:
                yield request, None


def deliver_tokens(draws: Draws, prompts: list[PromptScores], weight_version: str) -> Outcomes:
    """Give requests their prompts' logprobs, and one token each."""
    _deliver_prompt_scores(prompts)
    return draws.deliver(weight_version)


def deliver_scores(
    requests: list[Request], rows: torch.Tensor, prompts: list[PromptScores], weight_version: str
) -> Outcomes:
    """End each request with its row: a classifier's logits, or an embedding."""
    _deliver_prompt_scores(prompts)
    for request, scores in zip(requests, rows.tolist(), strict=True):
        request.scores = scores
        is_finite = math.isfinite(sum(scores))
        yield request, request.length_reason() if is_finite else _fail_as_not_finite(request)


def _deliver_prompt_scores(prompts: list[PromptScores]) -> None:
    for scores in prompts:
        logprobs = scores.logprobs.tolist()
        alternatives = scores.block.read() if scores.block else []
        for request in scores.requests:
            request.prompt_logprobs += logprobs
            request.prompt_alternatives += alternatives
            if not math.isfinite(sum(logprobs)):
                _fail_as_not_finite(request)


def _fail_as_not_finite(request: Request) -> FinishReason:
    problem = (
        f"the model's logits for request {request.rid!r} are NaN or infinite; "
        "its weights have diverged, or its activations overflow this dtype"
    )
    if request.is_guided:
        problem = (
            f"request {request.rid!r} has no token to sample: its grammar, logit processor, "
            "logit_bias and min_new_tokens together allow none, or its logits are NaN or infinite"
        )
    request.sink(RequestError(problem))
    return {"type": "abort", "message": "the logits were not finite"}
