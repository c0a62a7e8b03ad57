"""Computes a trainer's logprobs with the engine's forward pass, in place of TRL's own."""

import logging
from functools import partial, update_wrapper
from typing import Any

import torch

from sidecar.errors import ConfigError
from sidecar.integrations.trl.grouping import is_trls_own, keep_groups_together
from sidecar.integrations.trl.images import may_have_images
from sidecar.integrations.trl.kinds import SCORE
from sidecar.integrations.trl.live_engine import compute_dtype
from sidecar.integrations.trl.logprob_gap import in_mode
from sidecar.integrations.trl.rollouts import RolloutManager
from sidecar.integrations.trl.sampling_masks import require_sets
from sidecar.protocol.replies import output_logprobs
from sidecar.training.padded import PaddedScores, score_padded
from sidecar.training.policy import Policy
from sidecar.training.precision import obstacle_to_following
from sidecar.training.weights import KeptLayers


def obstacle_to_exact_pass(trainer: Any, engine_dtype: object) -> str | None:
    """Why TRL must keep its own pass. It follows from settings alone, so all ranks agree."""
    if not hasattr(trainer, SCORE):
        return f"a {type(trainer).__name__} computes its logprobs in another way"
    trainers = compute_dtype(trainer)
    ours = getattr(torch, str(engine_dtype).removeprefix("torch."), trainers)
    obstacles = {
        f"the trainer has its own {SCORE}": not is_trls_own(trainer, SCORE),
        "the prompts may have images": may_have_images(trainer),
        "neftune_noise_alpha adds noise": trainer.args.neftune_noise_alpha,
        f"the engine computes in {ours}, and the trainer in {trainers}": ours != trainers,
    }
    try:
        with in_mode(trainer.model, training=True):
            Policy(trainer.model)
        if trainer.ref_model is not None:
            with in_mode(trainer.ref_model, training=False):
                Policy(trainer.ref_model)
    except ConfigError as problem:
        return str(problem)
    return next((reason for reason, holds in obstacles.items() if holds), None)


def use_exact_pass(trainer: Any, rollouts: RolloutManager) -> None:
    theirs = getattr(trainer, SCORE)
    setattr(trainer, SCORE, update_wrapper(partial(_score, trainer, rollouts), theirs))
    if reason := obstacle_to_following(rollouts.engine.get_server_info()["precision"]):
        log_once(trainer, f"the trainer's forward pass is not quantized as the engine's: {reason}")
    if reason := keep_groups_together(trainer):
        log_once(trainer, f"samples stay in TRL's order, and share fewer prompts: {reason}")


def log_once(trainer: Any, message: str) -> None:
    if trainer.accelerator.is_main_process:
        logging.getLogger("sidecar").warning(message)


def _score(
    trainer: Any,
    rollouts: RolloutManager,
    model: Any,
    input_ids: torch.Tensor,
    attention_mask: torch.Tensor,
    logits_to_keep: int,
    batch_size: int | None = None,
    compute_entropy: bool = False,
    compute_aux_loss: bool = False,
    **others: Any,
) -> tuple[Any, ...]:
    """It has the signature of TRL's method, for the policy's, the old and the reference pass."""
    if masks := rollouts.masks:
        require_sets("sampling_mask" in others)
    sampling_mask = others.pop("sampling_mask", None) if masks else None
    if given := [name for name, value in others.items() if value is not None]:
        raise ConfigError(f"the exact pass does not take TRL's {given[0]}; pass exact=False")
    policy, kept = _policy(model, rollouts)
    size = batch_size or len(input_ids)
    settings = rollouts.precision, trainer.temperature, compute_entropy, compute_aux_loss

    def score(rows: slice) -> PaddedScores:
        mask, sets = attention_mask[rows], None
        if masks and sampling_mask is not None:
            sets = masks.look_up(sampling_mask[rows][mask[:, -logits_to_keep:].bool()])
        with trainer.accelerator.autocast():
            return score_padded(
                policy, input_ids[rows], mask, logits_to_keep, *settings, sets, kept
            )

    first, *rest = (slice(start, start + size) for start in range(0, len(input_ids), size))
    parts = [score(first)]
    wants_values_alone = not (torch.is_grad_enabled() or compute_entropy or compute_aux_loss)
    if rest and wants_values_alone and model is trainer.model:
        # The first part shows whether this pass would give the sampled values once more.
        sampled = _sampled(rollouts.replies, input_ids, attention_mask, logits_to_keep)
        is_same = (sampled[:size] == parts[0].logprobs).all() & parts[0].logprobs.any()
        if trainer.accelerator.gather(is_same & ~sampled.isnan().any()).all():
            return sampled, None, None
    logprobs, entropies, losses = zip(*parts, *map(score, rest), strict=True)
    return (
        torch.cat(logprobs),
        torch.cat(entropies) if compute_entropy else None,
        torch.stack(losses).mean() if compute_aux_loss else None,
    )


def _policy(model: Any, rollouts: RolloutManager) -> tuple[Policy, KeptLayers | None]:
    """The micro-batches of one optimizer step read the model, and quantize its weights, once."""
    if not torch.is_grad_enabled():  # perhaps with the adapter disabled
        return Policy(model, rollouts.dtype, rollouts.fp32_head), None
    if model not in rollouts.unchanged:
        rollouts.unchanged[model] = Policy(model, rollouts.dtype, rollouts.fp32_head), {}
    return rollouts.unchanged[model]


def _sampled(replies: list[Any], ids: torch.Tensor, mask: torch.Tensor, width: int) -> torch.Tensor:
    """The engine's logprobs of the last `width` columns, and NaN where it sampled no such row."""
    known = {
        (tuple(each["prompt_ids"]), tuple(each["output_ids"])): output_logprobs(each)
        for each in replies
    }
    sampled = torch.zeros(len(ids), width, device="cpu")
    for row, own, kept in zip(sampled, ids.cpu(), mask.bool().cpu(), strict=True):
        prompt, output = (own[at][kept[at]].tolist() for at in (slice(-width), slice(-width, None)))
        values = known.get((tuple(prompt), tuple(output)), [torch.nan] * len(output))
        row[kept[-width:]] = row.new_tensor(values)
    return sampled.to(ids.device)
