"""How far the engine's logprobs of a sample are from the trainer's."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence

from sidecar.integrations.trl.images import inputs_for_sequence
from sidecar.weights.trainer.shards import is_zero3

_MAX_TOKENS = 256  # so that the extra forward pass stays cheap


class Sample(NamedTuple):
    """One sampled sequence, for the trainer to score again."""

    prompt_ids: list[int]
    output_ids: list[int]
    logprobs: list[float]  # the engine's
    images: list[Any] | None = None
    sampling_mask: list[Any] | None = None  # over which each logprob is normalised


def can_measure_gap(trainer: Any) -> bool:
    """`DistillationTrainer` never calls its head, and ZeRO-3 loses the weight once we have."""
    first = next(trainer.model.parameters())
    return not (is_zero3(first) and getattr(trainer, "teacher_models", None))


@torch.no_grad()
def logprob_gap(trainer: Any, sample: Sample) -> float:
    """The mean distance in nats. With a sharded model, every rank must call it."""
    sampled = sample.logprobs[:_MAX_TOKENS]
    ids = sample.prompt_ids + sample.output_ids[:_MAX_TOKENS]
    with in_mode(trainer.model, training=False):
        logprobs = _last_logprobs(
            trainer, torch.tensor([ids], device=trainer.accelerator.device), len(sampled), sample
        )
    return (logprobs.cpu() - torch.tensor(sampled)).abs().mean().item()


def _last_logprobs(trainer: Any, ids: torch.Tensor, count: int, sample: Sample) -> torch.Tensor:
    """It calls the model as the trainer does: ZeRO-3 breaks if modules run in another order."""
    images = sample.images
    if score := getattr(trainer, "_get_per_token_logps_and_entropies", None):
        inputs: dict[str, Any] = {}
        if images and "images" in inspect.signature(score).parameters:  # from TRL 1.21 on
            inputs = {"images": [images]}
        elif images:
            inputs = {**inputs_for_sequence(trainer, ids, images), "num_images": [len(images)]}
        if sample.sampling_mask:
            sets = pad_sequence([*map(torch.tensor, sample.sampling_mask[:count])], True, -1).long()
            inputs["sampling_mask"] = sets[None].to(ids.device)
        return score(trainer.model, ids, torch.ones_like(ids), count, **inputs)[0][0].float()
    inputs = inputs_for_sequence(trainer, ids[:, :-1], images)
    with trainer.accelerator.autocast():
        output = trainer.model(ids[:, :-1], logits_to_keep=count, use_cache=False, **inputs)
    logprobs = (output.logits[0].float() / (trainer.args.temperature or 1)).log_softmax(1)
    return logprobs.gather(1, ids[0, -count:, None])[:, 0]


@contextmanager
def in_mode(model: torch.nn.Module, training: bool) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.train(training)
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode
