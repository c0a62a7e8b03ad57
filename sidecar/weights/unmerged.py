"""A trainer's LoRA adapter as it travels within an update: each factor beside its base weight.

A trainer that computes in 16 bits rounds away much of a young adapter's term, in each layer. No
merged weight computes that policy, so the engine serves such an adapter unmerged, and rounds alike.
"""

from collections.abc import Iterator, Mapping

import torch

from sidecar.errors import WeightUpdateError
from sidecar.weights.incoming import require_data
from sidecar.weights.lora import Pair

_DOWN, _UP = ".lora_A", ".lora_B"  # after the weight's name; the second has the scale in it


def named_factors(name: str, pair: Pair) -> Iterator[tuple[str, torch.Tensor]]:
    yield name + _DOWN, pair.down
    yield name + _UP, pair.up


def is_factor(name: str) -> bool:
    return name.endswith((_DOWN, _UP))


def paired(factors: Mapping[str, torch.Tensor], dtype: torch.dtype) -> dict[str, Pair]:
    """By the name of the weight, on the host, and rounded as the engine will hold them."""
    pairs = {}
    for name in dict.fromkeys(each.rpartition(".")[0] for each in factors):
        both = [factors.get(name + end) for end in (_DOWN, _UP)]
        matrices = [each for each in both if each is not None and each.ndim == 2]
        if len(matrices) < 2:
            raise WeightUpdateError(f"{name} needs a matrix for each of its two LoRA factors")
        for each in matrices:
            require_data(name, each)
        down, up = (each.detach().to(dtype).to("cpu", copy=True) for each in matrices)
        pairs[name] = Pair(down, up, 1.0)
    return pairs
