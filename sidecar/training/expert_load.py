"""The loss that balances a mixture's experts, as transformers defines it."""

from typing import Any

import torch

from sidecar.kernels.ops import Ops
from sidecar.kernels.reference.layers import router_logits
from sidecar.kernels.routing import Mixture


class ExpertLoad:
    """Adds a layer's routing to `sums`: each expert's number of tokens, and its probabilities.

    A token counts once for each sequence that `uses` it. Without `sums`, nothing is added.
    """

    def __init__(self, sums: torch.Tensor | None, uses: torch.Tensor, ops: Ops) -> None:
        self.sums, self._uses, self._ops = sums, uses, ops

    def mix_experts(self, x: torch.Tensor, mixture: Mixture, *arguments: Any) -> torch.Tensor:
        if self.sums is not None:
            routed = x if arguments[-1] is None else arguments[-1]
            shares = router_logits(routed, mixture).softmax(1)
            likeliest = shares.topk(mixture.routing.choices).indices
            chosen = torch.zeros_like(shares).scatter_(1, likeliest, 1)
            self.sums = self.sums + (torch.stack([chosen, shares]) * self._uses[:, None]).sum(1)
        return self._ops.mix_experts(x, mixture, *arguments)


def balance_loss(sums: torch.Tensor) -> torch.Tensor:
    tokens, shares = sums / sums[1].detach().sum()
    return len(shares) * (tokens * shares).sum()
