"""Counts the experts that a run had to read, from the trainer's routing and not the engine's."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from sidecar.bench.adapters import use_adapter
from sidecar.bench.audit import tokens_of
from sidecar.bench.workloads import Request


@torch.no_grad()
def experts_per_step(trainer: Any, requests: list[Request], replies: list[Any]) -> np.ndarray:
    """For each decode step, how many distinct experts its tokens choose, over all layers."""
    answers, batches = [tokens_of(reply)[:-1] for reply in replies], defaultdict(list)
    for (prompt, _, adapter), answer in zip(requests, answers, strict=True):
        batches[tuple(prompt), adapter].append(torch.tensor(prompt + answer))
    is_chosen = torch.empty(0)  # [step, layer, expert]
    for (prefix, adapter), rows in batches.items():
        use_adapter(trainer, adapter)
        ids = pad_sequence(rows, batch_first=True).to(trainer.device)
        output = trainer.model(ids, output_router_logits=True, use_cache=False)
        logits = torch.stack([each.view(*ids.shape, -1) for each in output.router_logits], dim=2)
        if not is_chosen.numel():
            is_chosen = logits.new_zeros(max(map(len, answers)), *logits.shape[2:])
        choices = logits.topk(trainer.config.num_experts_per_tok).indices
        for row, experts in zip(rows, choices, strict=True):
            is_chosen.scatter_(2, experts[len(prefix) : len(row)], 1)
    return is_chosen.count_nonzero((1, 2)).cpu().numpy()
