"""What is asked beyond the sampled token's logprob: other logprobs, entropies, hidden states."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from sidecar.protocol.generate import LogprobOptions
from sidecar.protocol.outputs import Alternatives
from sidecar.runner.transfer import to_device, to_host
from sidecar.scheduler.batch import PromptSpan
from sidecar.scheduler.request import Request

BLOCK_ROWS = 256  # so that no `tokens x vocabulary` matrix is built for a whole prompt


class Block(NamedTuple):
    """Some rows' alternatives, on their way to the host."""

    top_logprobs: torch.Tensor
    top_ids: torch.Tensor
    named_logprobs: torch.Tensor
    named_ids: tuple[int, ...]
    entropies: torch.Tensor | None
    hidden_states: torch.Tensor | None

    def read(self) -> list[Alternatives]:
        nothing, hidden = [None] * len(self.top_ids), self.hidden_states
        entropies = nothing if self.entropies is None else self.entropies.tolist()
        states = nothing if hidden is None else [row.tobytes() for row in hidden.numpy()]
        rows = zip(*(tensor.tolist() for tensor in self[:3]), entropies, states, strict=True)
        return [
            Alternatives(
                [*zip(top, ids, strict=True)], [*zip(named, self.named_ids, strict=True)], *rest
            )
            for top, ids, named, *rest in rows
        ]


class PromptScores(NamedTuple):
    """The logprobs of a run of prompt tokens, on their way to the host."""

    requests: list[Request]  # all get all the rows
    logprobs: torch.Tensor
    block: Block | None


def score_outputs(
    logits: torch.Tensor, hidden: torch.Tensor | None, samplers: list[Request]
) -> dict[tuple[int, ...], Block]:
    """The alternatives, by the rows of the step that asked for the same ones."""
    blocks, rows_by_options = {}, defaultdict(list)
    for row, request in enumerate(samplers):
        if request.logprob_options.wants_alternatives:
            rows_by_options[request.logprob_options._replace(prompt_start=None)].append(row)
    for options, all_rows in rows_by_options.items():
        for start in range(0, len(all_rows), BLOCK_ROWS):
            rows = all_rows[start : start + BLOCK_ROWS]
            requests = [samplers[row] for row in rows]
            scaled = logits[picked := to_device(np.array(rows), logits.device)].float()
            scaled /= temperatures(requests, logits.device)
            states = hidden[picked] if hidden is not None and options.has_states else None
            blocks[tuple(rows)] = _alternatives(scaled.log_softmax(1), states, options)
    return blocks


def temperatures(requests: list[Request], device: torch.device) -> torch.Tensor:
    """A column of what each request's logits are divided by, for its logprobs."""
    scales = np.array([[each.params.temperature or 1.0] for each in requests], np.float32)
    return to_device(scales, device)


def score_prompts(
    hidden: torch.Tensor,
    spans: list[PromptSpan],
    head: Callable[[torch.Tensor], torch.Tensor],
    exact_score: Callable[..., torch.Tensor] | None,
) -> Iterator[PromptScores]:
    """`exact_score` is what scores sampled tokens too, in the deterministic mode."""
    for span in spans:
        options = span.requests[0].logprob_options
        states = hidden[span.first_token :][: len(span.targets)]
        targets = to_device(np.array(span.targets), hidden.device)
        for rows, ids in zip(states.split(BLOCK_ROWS), targets.split(BLOCK_ROWS), strict=True):
            logits, temperature, block = head(rows), options.prompt_temperature, None
            if exact_score:
                scales = logits.new_full([len(ids)], temperature, dtype=torch.float32)
                scores = exact_score(logits, scales, ids)
            if options.wants_alternatives or not exact_score:
                if temperature != 1:
                    logits = logits.float().div_(temperature)
                logprobs = logits.log_softmax(1, dtype=torch.float32)
            if options.wants_alternatives:
                block = _alternatives(logprobs, rows if options.has_states else None, options)
            if not exact_score:
                scores = logprobs.gather(1, ids[:, None])[:, 0]
            yield PromptScores(span.requests, to_host(scores), block)


def _alternatives(
    logprobs: torch.Tensor, hidden: torch.Tensor | None, options: LogprobOptions
) -> Block:
    top = logprobs.topk(options.top_k)
    named = logprobs[:, to_device(np.array(options.token_ids, np.int64), logprobs.device)]
    entropies = torch.special.entr(logprobs.exp()).sum(1) if options.has_entropy else None
    rest = (None if each is None else to_host(each.float()) for each in (entropies, hidden))
    return Block(
        to_host(top.values), to_host(top.indices), to_host(named), options.token_ids, *rest
    )
