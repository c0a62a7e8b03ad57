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
    activate: Callable[..., torch.Tensor]
    mix_experts: Callable[..., torch.Tensor]
    add_adapters: Callable[..., None]
    sample: Callable[..., None]
    nucleus: Callable[..., tuple[torch.Tensor, torch.Tensor]]


def torch_ops() -> Ops:
    return Ops(
        layers.add_rms_norm,
        layers.rope_and_store,
        layers.project,
        layers.gate,
        layers.activate,
        layers.mix_experts,
        layers.add_adapters,
        sampling.sample,
        sampling.nucleus,
    )


def triton_ops() -> Ops:
    from sidecar.kernels.activation import activate
    from sidecar.kernels.adapters import add_adapters
    from sidecar.kernels.experts import mix_experts
    from sidecar.kernels.linear import gate, project
    from sidecar.kernels.norm import add_rms_norm
    from sidecar.kernels.nucleus import nucleus
    from sidecar.kernels.rope import rope_and_store
    from sidecar.kernels.sampling import sample

    return Ops(
        add_rms_norm, rope_and_store, project, gate, activate, mix_experts, add_adapters, sample,
        nucleus,
    )  # fmt: skip
