"""The kernels that a model and the sampler call, in Triton or as their references.

With `batch_invariant`, no row's result depends on the other rows. Of the reference ops, only
sampling is so.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from sidecar.kernels.reference import distillation, drafting, layers, recurrence, sampling


class Ops(NamedTuple):
    """One set of kernels. Models call these, and never name Triton or the reference."""

    add_rms_norm: Callable[..., tuple[torch.Tensor, torch.Tensor]]
    rope_and_store: Callable[..., torch.Tensor]
    project: Callable[..., torch.Tensor]
    linear: Callable[..., torch.Tensor]  # whole, and of a weight that is never quantized
    gate: Callable[..., torch.Tensor]
    activate: Callable[..., torch.Tensor]
    gate_heads: Callable[..., torch.Tensor]
    mix_experts: Callable[..., torch.Tensor]
    add_adapters: Callable[..., None]
    latent_attention: Callable[..., torch.Tensor]
    delta_rule: Callable[..., torch.Tensor]
    gated_norm: Callable[..., torch.Tensor]
    gated_group_norm: Callable[..., torch.Tensor]
    convolve: Callable[..., torch.Tensor]
    scan: Callable[..., torch.Tensor]
    sample: Callable[..., None]
    score: Callable[..., torch.Tensor]
    rescore: Callable[..., None]
    nucleus: Callable[..., tuple[torch.Tensor, torch.Tensor]]
    distill: Callable[..., tuple[torch.Tensor, torch.Tensor]]
    place_rows: Callable[..., None]
    accept: Callable[..., torch.Tensor]
    index_ngrams: Callable[..., None]
    draft_ngrams: Callable[..., None]


def torch_ops(batch_invariant: bool = False) -> Ops:
    return Ops(
        layers.add_rms_norm,
        layers.rope_and_store,
        layers.project,
        layers.linear,
        layers.gate,
        layers.activate,
        layers.gate_heads,
        layers.mix_experts,
        layers.add_adapters,
        layers.latent_attention,
        recurrence.delta_rule,
        recurrence.gated_norm,
        recurrence.gated_group_norm,
        recurrence.convolve,
        recurrence.scan,
        sampling.sample_each_alone if batch_invariant else sampling.sample,
        sampling.score,
        sampling.rescore,
        sampling.nucleus,
        distillation.distill,
        drafting.place_rows,
        drafting.accept,
        drafting.index_ngrams,
        drafting.draft_ngrams,
    )


def triton_ops(batch_invariant: bool = False) -> Ops:
    from sidecar.kernels.activation import activate, gate_heads
    from sidecar.kernels.adapters import add_adapters
    from sidecar.kernels.delta_rule import delta_rule
    from sidecar.kernels.distillation import distill
    from sidecar.kernels.drafting import accept, draft_ngrams, index_ngrams, place_rows
    from sidecar.kernels.experts import mix_experts
    from sidecar.kernels.gated_norm import gated_group_norm, gated_norm
    from sidecar.kernels.latent import latent_attention
    from sidecar.kernels.linear import gate, invariant_linear, linear, project
    from sidecar.kernels.norm import add_rms_norm
    from sidecar.kernels.nucleus import nucleus
    from sidecar.kernels.rings import convolve
    from sidecar.kernels.rope import rope_and_store
    from sidecar.kernels.sampling import sample
    from sidecar.kernels.scan import scan
    from sidecar.kernels.scoring import rescore, score

    return Ops(
        add_rms_norm,
        rope_and_store,
        partial(project, batch_invariant=batch_invariant),
        invariant_linear if batch_invariant else linear,
        partial(gate, batch_invariant=batch_invariant),
        activate,
        gate_heads,
        partial(mix_experts, batch_invariant=batch_invariant),
        partial(add_adapters, batch_invariant=batch_invariant),
        latent_attention,
        delta_rule,
        gated_norm,
        gated_group_norm,
        convolve,
        scan,
        sample,
        score,
        rescore,
        nucleus,
        distill,
        place_rows,
        accept,
        index_ngrams,
        draft_ngrams,
    )
