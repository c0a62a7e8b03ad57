"""The kernels that a model and the sampler call, in Triton or as their twins."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from sidecar.kernels.twins import layers, sampling


class Ops(NamedTuple):
    add_rms_norm: Callable[..., torch.Tensor]
    rope_and_store: Callable[..., torch.Tensor]
    project: Callable[..., torch.Tensor]
    gate: Callable[..., torch.Tensor]
    sample: Callable[..., None]
    nucleus: Callable[..., tuple[torch.Tensor, torch.Tensor]]


def torch_ops() -> Ops:
    return Ops(
        layers.add_rms_norm,
        layers.rope_and_store,
        layers.project,
        layers.gate,
        sampling.sample,
        sampling.nucleus,
    )


def triton_ops() -> Ops:
    from sidecar.kernels.linear import gate, project
    from sidecar.kernels.norm import add_rms_norm
    from sidecar.kernels.nucleus import nucleus
    from sidecar.kernels.rope import rope_and_store
    from sidecar.kernels.sampling import sample

    return Ops(add_rms_norm, rope_and_store, project, gate, sample, nucleus)
