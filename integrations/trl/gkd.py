"""`GKDTrainer`'s on-policy batches, for which it has no hook: it calls `model.generate`."""

import random
from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from sidecar.integrations.trl.logprob_gap import in_mode
from sidecar.integrations.trl.rollouts import RolloutManager

_Batch = dict[str, torch.Tensor]


def sample_for_gkd(trainer: Any, rollouts: RolloutManager) -> None:
    """All on-policy micro-batches of a step become one rollout."""
    count_and_list, maybe_generate = trainer.get_batch_samples, trainer._maybe_generate

    def off_policy(batch: _Batch) -> None:
        """As it is, or with the teacher's samples under `seq_kd`."""
        lmbda, trainer.lmbda = trainer.lmbda, -1
        try:
            batch |= maybe_generate(batch)
        finally:
            trainer.lmbda = lmbda

    def get_batch_samples(source: Iterator[_Batch], count: int, device: Any) -> Any:
        batches, on_policy = [*islice(source, count)], []
        for batch in batches:
            if random.random() <= trainer.lmbda:
                on_policy.append(batch)
            else:
                off_policy(batch)
        if on_policy:
            # Before the first step, and after an evaluation, the model is not yet in that mode.
            with in_mode(trainer.model, training=True), rollouts.awake():
                replies = iter(rollouts.generate([*_prompts(on_policy)], None))
            for batch in on_policy:
                outputs = [each["output_ids"] for each in islice(replies, len(batch["prompts"]))]
                batch |= _completed(batch, outputs, trainer.processing_class.pad_token_id)
        return count_and_list(iter(batches), count, device)

    trainer.get_batch_samples, trainer._maybe_generate = get_batch_samples, lambda batch: batch


def _prompts(batches: list[_Batch]) -> Iterator[list[int]]:
    for batch in batches:
        rows = zip(batch["prompts"].cpu(), batch["prompt_attention_mask"].cpu(), strict=True)
        yield from (ids[mask.bool()].tolist() for ids, mask in rows)


def _completed(batch: _Batch, outputs: list[list[int]], pad_id: int) -> _Batch:
    prompts, prompt_mask = batch["prompts"], batch["prompt_attention_mask"]
    labels = pad_sequence([*map(torch.tensor, outputs)], True, -100).to(prompts.device)
    return {
        "input_ids": torch.cat([prompts, labels.masked_fill(labels < 0, pad_id)], 1),
        "attention_mask": torch.cat([prompt_mask, (labels >= 0).to(prompt_mask.dtype)], 1),
        "labels": torch.cat([torch.full_like(prompts, -100), labels], 1),
    }
