"""A trainer's LoRA adapter as it travels within an update: each factor beside its base weight.

A trainer that computes in 16 bits rounds away much of a young adapter's term, in each layer. No
merged weight computes that policy, so the engine serves such an adapter unmerged, and rounds alike.
"""

from collections.abc import Iterator, Mapping

import torch

from sidecar.errors import WeightUpdateError
from sidecar.weights.lora.reader import LoraPair
from sidecar.weights.named_tensors import require_data
from sidecar.weights.rounding import unbiased_factors

DOWN, UP = ".lora_A", ".lora_B"  # after the weight's name; the second has the scale in it


def named_factors(
    layers: Mapping[str, tuple[LoraPair, torch.dtype]],
) -> Iterator[tuple[str, torch.Tensor]]:
    """Each layer's dtype is the one in which the trainer adds its adapter's term."""
    factors = [
        (name + end, factor, dtype)
        for name, (pair, dtype) in layers.items()
        for end, factor in ((DOWN, pair.down), (UP, pair.up))
    ]
    return zip((each[0] for each in factors), unbiased_factors(factors), strict=True)


def is_factor(name: str) -> bool:
    return name.endswith((DOWN, UP))


def paired(factors: Mapping[str, torch.Tensor]) -> dict[str, LoraPair]:
    """Join the factors that an update carried into pairs, by their weight's name."""
    pairs = {}
    for name in dict.fromkeys(each.rpartition(".")[0] for each in factors):
        both = [factors.get(name + end) for end in (DOWN, UP)]
        matrices = [each for each in both if each is not None and each.ndim == 2 == each.itemsize]
        if len(matrices) < 2:
            raise WeightUpdateError(
                f"{name} needs a 16-bit matrix for each of its two LoRA factors"
            )
        for each in matrices:
            require_data(name, each)
        pairs[name] = LoraPair(matrices[0].detach(), matrices[1].detach(), 1.0)
    return pairs
