"""What the runner needs from an attention backend."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch

from sidecar.kernels.cache import LayerCache
from sidecar.runner.transfer import Arrays, Inputs
from sidecar.scheduler.batch import Batch


class Plan(NamedTuple):
    """What the host has prepared for one step."""

    arrays: Arrays  # travel to the device in one copy, and come back as `Inputs`
    attend: Callable[[Inputs, torch.Tensor, LayerCache], torch.Tensor]


class AttentionBackend(Protocol):
    """Plans a step once, on the host, for all the layers that then attend."""

    def plan(self, batch: Batch, graph_tokens: int | None) -> Plan:
        """With `graph_tokens`, the batch is padded to so many tokens and `attend` is captured once.

        So only the plan's last array may change its size from step to step. Only the Triton
        backend is given it for a batch with prefill rows.
        """
        ...


class ByKVShape:
    """For layers that differ in their KV heads: a backend for each count and size of them."""

    def __init__(self, backends: dict[tuple[int, ...], AttentionBackend]) -> None:
        self._backends = backends

    def plan(self, batch: Batch, graph_tokens: int | None) -> Plan:
        plans = {shape: each.plan(batch, graph_tokens) for shape, each in self._backends.items()}
        names = {key: [x for x in plan.arrays if x != "page_table"] for key, plan in plans.items()}
        arrays = {f"{x}{shape}": plans[shape].arrays[x] for shape in plans for x in names[shape]}

        def attend(inputs: Inputs, q: torch.Tensor, cache: LayerCache) -> torch.Tensor:
            shape = tuple(cache.kv.shape[2::2])
            own = {name: inputs[f"{name}{shape}"] for name in names[shape]}
            return plans[shape].attend({**inputs, **own}, q, cache)

        return Plan({**arrays, "page_table": batch.page_table}, attend)
