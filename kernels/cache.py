"""What the kernels of attention, rope and recurrences take for one layer."""

from typing import NamedTuple

import torch

_FORMATS = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}


class LayerCache(NamedTuple):
    """One layer's keys and values, and how its queries attend to them."""

    kv: torch.Tensor  # [2, page, kv_head, token, dim]
    window: int | None = None  # how many tokens a query sees
    score_scale: float | None = None  # by default, one over the root of the head size
    softcap: float | None = None
    scales: torch.Tensor | None = None  # fp32; what 8-bit keys, and values, are multiplied by
    # Where `kv` has each page, if not at its own number. Those outside the window are garbage.
    page_map: torch.Tensor | None = None
    sinks: torch.Tensor | None = None  # for each query head, the score of a key without a value
    # If any, `kv` has only keys and one head, and a key's first so many numbers are its value.
    latent_dim: int = 0

    @property
    def format(self) -> str:
        """Empty unless the cache has 8 bits."""
        return _FORMATS.get(self.kv.dtype, "")

    @property
    def value_dim(self) -> int:
        return self.latent_dim or self.kv.shape[-1]

    @property
    def scaling(self) -> float:
        return self.score_scale or self.kv.shape[-1] ** -0.5

    def stored_as(self, dtype: torch.dtype | None) -> "LayerCache":
        """Over the first bytes of `kv`. A training pass keeps 8-bit values so, within a tensor
        whose dtype suits their gradients."""
        if dtype is None:
            return self
        cells = self.kv.detach().view(-1).view(dtype)[: self.kv.numel()]
        return self._replace(kv=cells.view(self.kv.shape))

    def locate(self, indices: torch.Tensor, per_page: int) -> torch.Tensor:
        """Indices that count `per_page` for each page, through the page map."""
        if self.page_map is None:
            return indices
        return self.page_map[indices // per_page].long() * per_page + indices % per_page


class StateCache(NamedTuple):
    """What one recurrent layer keeps for each state slot."""

    # [slot, head, key, value] in fp32, at a page's end. A kernel may order a head's cells its way.
    states: torch.Tensor
    rings: torch.Tensor  # [slot, row, input]: the last tokens' inputs, by position modulo rows


class DeltaWeights(NamedTuple):
    """The weights of the gated delta rule, between its projections."""

    convolution: torch.Tensor  # [channel, 1, tap], over q, k and v
    log_rates: torch.Tensor  # for each head in fp32, how fast it forgets
    step_bias: torch.Tensor


class ScanWeights(NamedTuple):
    """The weights of Mamba-2's scan. Each tensor has a number for each head."""

    log_rates: torch.Tensor
    step_bias: torch.Tensor
    skips: torch.Tensor  # how much of its input goes straight to its output
    least_step: float
    most_step: float
