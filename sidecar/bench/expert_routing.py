"""Counts the experts that a run had to read, from the trainer's routing and not the engine's."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from sidecar.bench.audit import tokens_of
from sidecar.bench.harness import Harness
from sidecar.bench.workloads import Request


def experts_per_step(harness: Harness, requests: list[Request], replies: list[Any]) -> np.ndarray:
    """For each decode step, how many distinct experts its tokens choose, over all layers."""
    answers = [tokens_of(reply)[:-1] for reply in replies]
    is_chosen = torch.empty(0)
    for logits in _router_logits(harness, requests, answers):
        if not is_chosen.numel():
            is_chosen = logits.new_zeros(max(map(len, answers)), *logits.shape[1:])
        is_chosen.scatter_(2, logits.topk(harness.trainer.config.num_experts_per_tok).indices, 1)
    return is_chosen.count_nonzero((1, 2)).cpu().numpy()


@torch.no_grad()
def _router_logits(
    harness: Harness, requests: list[Request], answers: list[list[int]]
) -> Iterator[torch.Tensor]:
    """`[token, layer, expert]` for each answer. The samples of a prompt are one batch."""
    pairs = sorted(zip(requests, answers, strict=True), key=lambda pair: pair[0].prompt)
    for (prompt, adapter), group in groupby(pairs, lambda pair: (pair[0].prompt, pair[0].adapter)):
        rows = [torch.tensor(prompt + answer) for _, answer in group]
        ids = pad_sequence(rows, batch_first=True).to(harness.trainer.device)
        with harness.adapters.applied(adapter):
            output = harness.trainer.model(ids, output_router_logits=True, use_cache=False)
        logits = torch.stack([each.view(*ids.shape, -1) for each in output.router_logits], dim=2)
        yield from (each[len(prompt) : len(row)] for each, row in zip(logits, rows, strict=True))
