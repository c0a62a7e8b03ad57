"""`verify_weights`: compares a trainer's tensors with what the engine holds."""

from collections.abc import Iterable, Mapping

import torch

from sidecar.weights.lora.reader import LoraPair
from sidecar.weights.lora.unmerged import is_factor, paired
from sidecar.weights.rounding import Rounding
from sidecar.weights.store import WeightStore


def differing(
    store: WeightStore,
    named_tensors: Iterable[tuple[str, torch.Tensor]],
    rounding: Rounding,
    adapter: Mapping[str, LoraPair] | None,
) -> list[str]:
    """The names of the tensors that an update would change, or give other LoRA factors.

    `adapter` is the trainer's, as the engine serves it. Ranks that do not know it pass None.
    """
    is_held, names, factors = {}, {}, {}
    for given, tensor in named_tensors:
        if is_factor(given):
            factors[given] = tensor
            continue
        names[given] = name = store.names.resolve(given) or ""
        is_held[given] = bool(name) and store.holds(name, rounding.of_bare(name, tensor))
    if adapter is not None:
        pairs = paired(factors)
        for given, name in names.items():
            sent, served = (each.get(name, ())[:2] for each in (pairs, adapter))
            is_held[given] &= len(sent) == len(served) and all(
                map(torch.equal, map(torch.Tensor.cpu, sent), served)
            )
    return [given for given in names if not is_held[given]]
