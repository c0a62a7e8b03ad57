"""Puts the samples of a prompt into the same micro-batch, so that they share its computation.

TRL shuffles a rollout's samples, and cuts them into micro-batches. Here they only change places
among micro-batches whose gradients are added up for the same optimizer steps.
"""

import math
from typing import Any

import torch

_ROW = "sidecar_row"  # a column with each sample's place in the rollout, which TRL shuffles along
# A sample's term in these losses is the same in any micro-batch.
_SEPARABLE_LOSSES = ("grpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo")


def keep_groups_together(trainer: Any) -> str | None:
    """Or else say why that would change the step's gradient."""
    args, methods = trainer.args, ("_prepare_inputs", "compute_loss", "_compute_loss")
    loss_type = getattr(args, "loss_type", "grpo")
    has_entropy_bonus = getattr(trainer, "_entropy_bonus_enabled", False)
    obstacles = {
        "the trainer has a loss of its own": not all(is_trls_own(trainer, m) for m in methods),
        f"loss_type={loss_type!r} is a mean over a micro-batch": loss_type not in _SEPARABLE_LOSSES,
        "top_entropy_quantile ranks a micro-batch": getattr(args, "top_entropy_quantile", 1) < 1,
        "the entropy bonus is a mean over a micro-batch": has_entropy_bonus,
        "router_aux_loss_coef balances the experts over a micro-batch": trainer.aux_loss_enabled,
    }
    window = math.gcd(args.steps_per_generation, args.gradient_accumulation_steps)
    if window == 1:
        return None
    if reason := next((reason for reason, holds in obstacles.items() if holds), None):
        return reason
    _Regrouper(trainer, window)
    return None


def is_trls_own(trainer: Any, method: str) -> bool:
    """Whether the method is that of `GRPOTrainer` or `RLOOTrainer`, and not a replacement."""
    owner = next(each for each in type(trainer).__mro__ if method in vars(each))
    return owner.__module__.startswith("trl.trainer.") and method not in vars(trainer)


class _Regrouper:
    """Wraps the trainer's methods, to sort each run of `window` new micro-batches by their rows."""

    def __init__(self, trainer: Any, window: int) -> None:
        self._trainer, self._window = trainer, window
        self._new_rollout: dict[str, Any] | None = None
        self._generate = trainer._generate_and_score_completions
        self._prepare = trainer._prepare_inputs
        trainer._generate_and_score_completions = self._generate_numbered
        trainer._prepare_inputs = self._prepare_sorted

    def _generate_numbered(self, inputs: Any) -> dict[str, Any]:
        rollout = self._generate(inputs)
        if not self._trainer.model.training:
            return rollout
        self._new_rollout = rollout
        return rollout | {_ROW: torch.arange(len(rollout["prompt_ids"]), device="cpu")}

    def _prepare_sorted(self, inputs: Any) -> dict[str, Any]:
        from trl.trainer.utils import permute_sequence_dict

        batch, trainer = self._prepare(inputs), self._trainer
        rollout, self._new_rollout = self._new_rollout, None
        if rollout is None:
            return batch
        rows = torch.stack([each[_ROW] for each in trainer._buffered_inputs])
        windows = rows.view(len(rows) // self._window, -1).sort().values
        windows = windows.view(len(windows), self._window, -1)
        # The largest goes first, so that the others fit into the blocks that torch has cached.
        sizes = rollout["completion_mask"].sum(1).cpu()[windows].sum(2, keepdim=True)
        rows = windows.take_along_dim(sizes.argsort(1, descending=True), 1).view_as(rows)
        trainer._buffered_inputs = [permute_sequence_dict(rollout, each) for each in rows]
        return trainer._buffered_inputs[trainer._step % len(rows)]
