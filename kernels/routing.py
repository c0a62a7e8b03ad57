"""Which token takes which expert or adapter, as the kernels and their references read it."""

from typing import NamedTuple

import numpy as np
import torch

from sidecar.kernels.matrix import Matrix

NO_ADAPTER = -1


class Routing(NamedTuple):
    """How a router's logits choose experts, and weigh them."""

    choices: int
    normalizes: bool  # whether the chosen experts' weights sum to `scale`
    is_sigmoid: bool = False  # or else a softmax gives the weights
    scale: float = 1.0
    groups: int = 1
    # Only the experts of so many groups are chosen. A group's best counts, or for sigmoids its two.
    kept_groups: int = 1
    epsilon: float = 1e-20  # added to the sum of sigmoids that normalizes them


class Mixture(NamedTuple):
    """The weights of one layer's experts, and how its router chooses among them."""

    router: torch.Tensor  # [expert, hidden], in the dtype of its logits
    gate_up: Matrix  # for "relu2", which has no gate, `up` alone
    down: Matrix
    routing: Routing
    activation: str
    bias: torch.Tensor | None = None  # added to the sigmoids for the choice alone
    router_bias: torch.Tensor | None = None  # added to the logits
    # gpt-oss's SwiGLU, in place of `activation`: its slope and its limit. The matrices then have
    # biases, are `[expert, input, output]` unless packed, and gate's and up's outputs take turns.
    clamp: tuple[float, float] | None = None
    expert_scales: torch.Tensor | None = None  # each one's factor on its normalized weight


class Factors(NamedTuple):
    """The LoRA adapters of one fused matrix. Each of its `widths` of outputs has its own pair.

    PEFT rounds the base product to `sum_dtype`, adds the adapter's, and rounds again. In 16 bits
    that drops terms under half a spacing, and so must we. With fp32, they are kept on average.
    """

    down: torch.Tensor  # [slot, width * rank, input]
    up: torch.Tensor  # [slot, output, rank], times the adapter's scale
    widths: tuple[int, ...]
    sum_dtype: torch.dtype


def plan_adapters(
    token_slots: np.ndarray, padded_tokens: int, num_slots: int, batch_invariant: bool = False
) -> np.ndarray:
    """Tiles of tokens with one adapter. A row is its slot and then its tokens, padded with -1."""
    size = 16 if batch_invariant or padded_tokens <= 1024 else 64
    most = min(padded_tokens, padded_tokens // size + num_slots)
    tiles, first = np.full((most, 1 + size), NO_ADAPTER, np.int32), 0
    for slot in np.unique(token_slots[token_slots != NO_ADAPTER]):
        tokens = np.flatnonzero(token_slots == slot)
        rows, lanes = np.divmod(np.arange(len(tokens)), size)
        tiles[first + rows, 0], tiles[first + rows, 1 + lanes] = slot, tokens
        first += rows[-1] + 1
    return tiles
