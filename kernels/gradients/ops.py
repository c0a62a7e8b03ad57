"""The third set of `Ops`: the deterministic mode's kernels, with gradients."""

from functools import partial

from sidecar.kernels.activation import gate_heads
from sidecar.kernels.gradients import activation, experts, norm, products, recurrence, rope
from sidecar.kernels.gradients.formula import ByFormula
from sidecar.kernels.ops import Ops, triton_ops
from sidecar.kernels.reference import layers


def gradient_ops() -> Ops:
    return triton_ops(batch_invariant=True)._replace(
        add_rms_norm=norm.AddRmsNorm.apply,
        rope_and_store=rope.rope_and_store,
        project=products.project,
        linear=products.linear,
        gate=products.gate,
        activate=activation.Activate.apply,
        gate_heads=partial(ByFormula.apply, gate_heads, layers.gate_heads),
        mix_experts=experts.mix_experts,
        add_adapters=products.add_adapters,
        gated_norm=recurrence.gated_norm,
        gated_group_norm=recurrence.gated_group_norm,
    )
