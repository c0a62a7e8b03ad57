"""What the runner hands to a decoder's forward pass."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from sidecar.kernels.cache import LayerCache, StateCache
from sidecar.kernels.routing import Factors


class OwnTokens(NamedTuple):
    """With data-parallel attention, the tokens that this rank attends for."""

    tokens: torch.Tensor  # their places in the step; padding has the place after the last
    slots: torch.Tensor
    adapter_tiles: torch.Tensor | None


class ForwardBatch(NamedTuple):
    """A step's tensors on the device, with the layers' caches and the attention to run."""

    positions: torch.Tensor
    slots: torch.Tensor  # where each token's key and value go
    caches: Sequence[LayerCache | StateCache]
    attend: Callable[[torch.Tensor, LayerCache], torch.Tensor]
    rope_positions: torch.Tensor | None = None  # [token, 3], for M-RoPE
    routes: torch.Tensor | None = None  # [slot, layer, choice], to note each token's experts in
    adapters: Mapping[str, Factors] = {}  # by the name of the matrix
    adapter_tiles: torch.Tensor | None = None
    state_rows: torch.Tensor | None = None  # from `plan_states`
    own: OwnTokens | None = None
    taps: Mapping[int, torch.Tensor] = {}  # by layer, to note the stream that enters it in

    @classmethod
    def of_one_sequence(cls, positions: torch.Tensor, *fields: Any) -> "ForwardBatch":
        """All its tokens at once, over `blank_caches`."""
        rows = positions.new_tensor([[0, 0, 0, len(positions), 0]])
        return cls(positions, *fields)._replace(state_rows=rows)
