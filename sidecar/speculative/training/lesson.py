"""One spell of training: the head learns the target's whole distribution at each depth.

A lesson works on its own copy of the weights, and its optimizer's state ends with it.
"""

import torch

from sidecar.models.drafts.spec import DRAFT_TO_TARGET, Eagle3Spec
from sidecar.models.spec import HEAD
from sidecar.runner.draft_head import DraftHead
from sidecar.runner.draft_training import LOGIT_ROWS, is_ours
from sidecar.runner.transfer import Inputs
from sidecar.speculative.training.unrolled import unroll, with_gradients

_MATRIX_RATE, _VECTOR_RATE = 0.03, 0.01
_L1_SHARE = 0.8  # L1 is what rejects drafts, and KL finds the tokens that the head has left out
_STATE_WEIGHT = 3.0  # of half the squared distance to the target's state, over its mean square
_DEPTH_WEIGHT = 0.8  # a draft counts only if those before it were accepted
_LOSS_SCALE = 2**-5  # keeps a batch's gradients within fp16's range


class Lesson:
    """Steps fp32 copies of the head's weights: matrices by Muon, and the others by Adam."""

    def __init__(self, head: DraftHead, depth: int) -> None:
        self._head, self._depth, spec = head, depth, head.spec
        self._held = {each.name: head.store.tensors[each.name] for each in spec.layout.parameters}
        self._output = with_gradients(head, self._held)  # for logits, where nothing is trained
        frozen = spec.embedding, HEAD, DRAFT_TO_TARGET
        self._masters = {
            name: each.to(torch.float32, copy=True)
            for name, each in self._held.items()
            if name not in frozen
        }
        matrices = [each for each in self._masters.values() if each.ndim == 2]
        vectors = [each for each in self._masters.values() if each.ndim != 2]
        self._optimizers = (
            torch.optim.Muon(matrices, _MATRIX_RATE, weight_decay=0, momentum=0.75),
            torch.optim.Adam(vectors, _VECTOR_RATE, betas=(0.9, 0.95)),
        )

    def step(self, inputs: Inputs, rate: float) -> float:
        """Learn from `batch_arrays`. Return the sum of the first drafts' agreement, as it was."""
        leaves = {
            name: each.to(self._held[name].dtype).detach().requires_grad_()
            for name, each in self._masters.items()
        }
        model = with_gradients(self._head, self._held | leaves)
        states = self._head.states.table.flatten(0, 1)[inputs["slots"]]
        guesses = [*unroll(model, states, inputs, self._depth)]
        scored = [each[inputs["scored"]] for each in guesses]
        gradients, shared = self._distill(states, scored, inputs)
        if is_ours(self._head.spec):  # a published head's states need not be like the target's
            _add_regression(gradients, scored, states, inputs["scored"])
        for level, gradient in enumerate(gradients):
            is_reached = inputs["reach"][inputs["scored"], None] > level
            gradient *= is_reached * _LOSS_SCALE * _DEPTH_WEIGHT**level
        torch.autograd.backward(scored, gradients)
        for name, master in self._masters.items():
            master.grad = None if (grad := leaves[name].grad) is None else grad.float()
        agreement = shared.item()  # waiting here lets the next step launch beside the optimizers
        for optimizer in self._optimizers:
            optimizer.param_groups[0]["lr"] = rate * optimizer.defaults["lr"]
            optimizer.step()
            optimizer.zero_grad()
        return agreement

    def weights(self) -> dict[str, torch.Tensor]:
        learnt = {name: each.to(self._held[name].dtype) for name, each in self._masters.items()}
        if not torch.stack([each.isfinite().all() for each in learnt.values()]).all():
            raise FloatingPointError("the new weights are not all finite")
        return learnt

    @torch.no_grad()
    def _distill(
        self, states: torch.Tensor, guesses: list[torch.Tensor], inputs: Inputs
    ) -> tuple[list[torch.Tensor], torch.Tensor]:
        """The gradient from the distributions at each depth's scored rows, and their agreement."""
        scored = inputs["scored"]
        temperatures = inputs["temperatures"].view(torch.float32)[scored]
        gradients, agreement = [*map(torch.zeros_like, guesses)], temperatures.new_zeros(())
        for first in range(0, len(scored), LOGIT_ROWS):
            # Within an example, the next scored row has the target of the next depth.
            later = slice(first, first + LOGIT_ROWS + len(guesses) - 1)
            wanted = self._wanted(states, inputs, scored[later] + 1, temperatures[later])
            for level, (guess, gradient) in enumerate(zip(guesses, gradients, strict=True)):
                targets = wanted[level : level + LOGIT_ROWS]
                own = slice(first, first + len(targets))
                with torch.enable_grad():
                    logits = self._output.logits(leaf := guess[own].detach().requires_grad_())
                pull, shared = self._head.model.ops.distill(
                    logits.detach(), targets, temperatures[own], _L1_SHARE
                )
                (gradient[own],) = torch.autograd.grad(logits, leaf, pull)
                if not level:
                    agreement += shared.sum()
        return gradients, agreement

    def _wanted(
        self, states: torch.Tensor, inputs: Inputs, rows: torch.Tensor, temperatures: torch.Tensor
    ) -> torch.Tensor:
        """The target's distributions. EAGLE-3's states do not give them, so it learns the draws."""
        if isinstance(spec := self._head.spec, Eagle3Spec):
            drawn = inputs["next_tokens"][rows, None].long()
            return states.new_zeros(len(rows), spec.vocab_size).scatter_(1, drawn, 1.0)
        logits = self._output.logits(states[rows])
        return (logits / temperatures[:, None].to(logits.dtype)).softmax(1)


@torch.no_grad()
def _add_regression(
    gradients: list[torch.Tensor],
    guesses: list[torch.Tensor],
    states: torch.Tensor,
    scored: torch.Tensor,
) -> None:
    lengths = torch.linalg.vector_norm(states[scored + 1], dim=1, dtype=torch.float32)
    weight = _STATE_WEIGHT / lengths.square().mean()
    for level, (gradient, guess) in enumerate(zip(gradients, guesses, strict=True)):
        wanted = states[(scored + level + 1).clamp_(max=len(states) - 1)]
        gradient.addcmul_(guess - wanted, weight)
