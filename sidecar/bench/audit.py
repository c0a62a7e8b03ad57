"""Checks that a timed run did its work. A fast engine that is wrong gets no figure."""

from collections.abc import Sequence
from typing import Any

import torch

from sidecar.bench.adapters import use_adapter
from sidecar.bench.workloads import Request
from sidecar.errors import SidecarError

_NUM_RESCORED = 8
_BLOCK_ROWS = 256
_OPENING_TOKENS = 16
# Any other parameter may reshape the distribution, and then only the logprobs are compared.
_MODELLED_PARAMS = {
    "max_new_tokens", "ignore_eos", "stop_token_ids", "temperature", "top_k", "top_p", "min_p",
}  # fmt: skip


def require(holds: Any, otherwise: str) -> None:
    if not holds:
        raise SidecarError(f"the run does not count: {otherwise}")


def tokens_of(reply: Any) -> list[int]:
    return [row[1] for row in reply["meta_info"]["output_token_logprobs"]]


def check_endings(requests: Sequence[Request], replies: Sequence[Any], eos_ids: set[int]) -> None:
    require(len(replies) == len(requests), f"{len(requests)} requests got {len(replies)} replies")
    for index, ((_, params, _), reply) in enumerate(zip(requests, replies, strict=True)):
        tokens, stops = tokens_of(reply), set(params.get("stop_token_ids") or ())
        stops |= set() if params.get("ignore_eos") else eos_ids
        # A server may know of stops that the config lacks.
        reason = reply["meta_info"].get("finish_reason") or {}
        has_stopped = reason.get("type") == "stop" and not params.get("ignore_eos")
        has_stopped |= bool(params.get("stop")) or not stops.isdisjoint(tokens[-1:])
        require(
            (len(tokens) == params["max_new_tokens"] or has_stopped)
            and stops.isdisjoint(tokens[:-1]),
            f"answer {index} ends in the wrong place, after {len(tokens)} tokens",
        )


def logprob_gap(
    trainer: Any, requests: Sequence[Request], replies: Sequence[Any], is_quantized: bool
) -> float:
    """Return the mean distance from the trainer's logprobs. Raise unless they are its samples."""
    params, answers = requests[0].params, [tokens_of(reply) for reply in replies]
    longest = max(range(len(answers)), key=lambda index: len(answers[index]))
    picked = sorted({longest, *range(0, len(answers), max(len(answers) // _NUM_RESCORED, 1))})
    temperature, top_p = params.get("temperature", 1), params.get("top_p", 1)
    top_k = params.get("top_k", -1) if temperature >= 1e-6 else 1
    scale = temperature if temperature >= 1e-6 else 1

    rows = [row for i in picked for row in replies[i]["meta_info"]["output_token_logprobs"]]
    scores = []
    for i in picked:
        use_adapter(trainer, requests[i].adapter)
        scores.append(_rescore(trainer, requests[i].prompt, answers[i], scale, top_k, top_p))
    chosen, entropy, cutoff = torch.cat(scores, dim=1)
    claimed = torch.tensor([row[0] for row in rows])
    gap = (chosen - claimed).abs().mean().item()
    is_near = gap < (0.05 if trainer.dtype == torch.float32 else 0.5) / min(scale, 1)
    # Random layers magnify rounding, so no distance tells few bits from other weights.
    is_related = is_quantized and torch.stack([chosen, claimed]).corrcoef()[0, 1] > 0.3
    require(is_near or is_related, f"its logprobs are {gap:.3g} nats from the trainer's")
    if not params.keys() <= _MODELLED_PARAMS:
        return gap

    # Rounding moves tokens across the cutoff by about the gap.
    num_outside = (chosen < cutoff - 4 * gap - 1e-4).sum()
    require(num_outside <= 2 + 0.005 * len(rows), "its tokens lie outside top-k or top-p")
    if top_k < 1 and top_p == 1 and not params.get("min_p") and len(rows) >= 64:
        excess = chosen + entropy  # its mean is zero for true samples
        noise = excess.std() / len(excess) ** 0.5
        require(excess.mean().abs() <= 5 * noise + gap, "its tokens follow another distribution")
        openings = [tuple(a[:_OPENING_TOKENS]) for a in answers if len(a) >= _OPENING_TOKENS]
        are_distinct = len(set(openings)) >= 0.95 * len(openings)
        require(are_distinct or entropy.mean() < 3, "its samples repeat each other")
    return gap


@torch.no_grad()
def _rescore(
    trainer: Any, prompt: list[int], answer: list[int], temperature: float, top_k: int, top_p: float
) -> torch.Tensor:
    """For each token: its logprob, the entropy, and the least logprob that truncation keeps."""
    ids = torch.tensor(prompt + answer, device=trainer.device)
    logits = trainer(ids[None, :-1], logits_to_keep=len(answer), use_cache=False).logits[0]
    scores, targets = [], ids[len(prompt) :, None]
    for block, tokens in zip(logits.split(_BLOCK_ROWS), targets.split(_BLOCK_ROWS), strict=True):
        logprobs = (block.float() / temperature).log_softmax(1)
        ranked = logprobs.sort(1, descending=True).values
        probs = ranked.exp()
        last = (probs.cumsum(1)[:, :-1] < top_p).sum(1, keepdim=True)
        last = last.clamp(max=top_k - 1) if top_k > 0 else last
        entropy = -(probs * ranked).sum(1, keepdim=True)
        scores.append(torch.cat([logprobs.gather(1, tokens), entropy, ranked.gather(1, last)], 1))
    return torch.cat(scores).T.cpu()
