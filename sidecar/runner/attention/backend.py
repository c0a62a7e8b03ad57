"""What the runner needs from an attention backend."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch

from sidecar.kernels.cache import LayerCache
from sidecar.runner.transfer import Arrays, Inputs
from sidecar.scheduler.batch import Batch


class Plan(NamedTuple):
    """What a backend has prepared for one step."""

    arrays: Arrays  # travel to the device with the step's own, and come back as `Inputs`
    attend: Callable[[Inputs, torch.Tensor, LayerCache], torch.Tensor]


class AttentionBackend(Protocol):
    """Plans a step once, on the host, for all the layers that then attend."""

    def plan_prefill(self, batch: Batch, graph_tokens: int | None) -> Plan:
        """For rows of any lengths, decode rows among them.

        `graph_tokens` is as `graph_rows` below. Only the Triton backend is given it.
        """
        ...

    def plan_decode(self, batch: Batch, graph_rows: int | None) -> Plan:
        """For decode rows alone.

        With `graph_rows`, the batch is padded to so many rows and `attend` is captured once.
        So only the plan's last array may change its size from step to step.
        """
        ...
