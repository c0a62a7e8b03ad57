"""Which experts a run had to read. The trainer routes its tokens, so no engine is trusted."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from sidecar.bench.audit import tokens_of
from sidecar.bench.rig import Rig
from sidecar.bench.workloads import Request


def experts_of_each_step(rig: Rig, requests: list[Request], replies: list[Any]) -> np.ndarray:
    """How many the running answers choose between them, in all layers."""
    answers = [tokens_of(reply)[:-1] for reply in replies]
    is_chosen = torch.empty(0)
    for logits in _router_logits(rig, requests, answers):
        if not is_chosen.numel():
            is_chosen = logits.new_zeros(max(map(len, answers)), *logits.shape[1:])
        is_chosen.scatter_(2, logits.topk(rig.trainer.config.num_experts_per_tok).indices, 1)
    return is_chosen.count_nonzero((1, 2)).cpu().numpy()


@torch.no_grad()
def _router_logits(
    rig: Rig, requests: list[Request], answers: list[list[int]]
) -> Iterator[torch.Tensor]:
    """`[token, layer, expert]` for each answer. The samples of a prompt are one batch."""
    pairs = sorted(zip(requests, answers, strict=True), key=lambda pair: pair[0].prompt)
    for (prompt, adapter), group in groupby(pairs, lambda pair: (pair[0].prompt, pair[0].adapter)):
        rows = [torch.tensor(prompt + answer) for _, answer in group]
        ids = pad_sequence(rows, batch_first=True).to(rig.trainer.device)
        with rig.adapters.applied(adapter):
            output = rig.trainer.model(ids, output_router_logits=True, use_cache=False)
        logits = torch.stack([each.view(*ids.shape, -1) for each in output.router_logits], dim=2)
        yield from (each[len(prompt) : len(row)] for each, row in zip(logits, rows, strict=True))
