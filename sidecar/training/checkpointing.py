"""Decides how many layers keep their activations for the backward pass."""

from typing import NamedTuple

import torch

from sidecar.training.policy import Policy

LOGITS_AT_ONCE = 2**28
_SPARE_SHARE = 0.3  # of the free memory, for the backward pass's own tensors and fragmentation
_FORMULA_BYTES = 100  # what a recurrent layer's backward pass holds for each input


class Checkpointing(NamedTuple):
    """The first `layers` are computed again in the backward pass."""

    layers: int
    offloads: bool = False  # whether even their inputs wait in the host's memory


def choose_checkpointing(policy: Policy, tokens: int, itemsize: int) -> Checkpointing:
    """On a GPU as few as its memory allows, and on the CPU what the model is set to."""
    spec = policy.spec
    if not torch.is_grad_enabled():
        return Checkpointing(0)
    if policy.device.type != "cuda":
        is_on = any(vars(each).get("gradient_checkpointing") for each in policy.model.modules())
        return Checkpointing(spec.num_layers * is_on)
    untouched = (p for p in policy.model.parameters() if p.requires_grad and p.grad is None)
    gradients = sum(getattr(each, "_local_tensor", each).nbytes for each in untouched)
    for measure in (_unreserved_bytes, usable_bytes):  # the second takes milliseconds
        room = (1 - _SPARE_SHARE) * (measure(policy.device) - gradients)
        if not (plan := fitted(policy, tokens, itemsize, room)).layers:
            break
    return plan


def fitted(policy: Policy, tokens: int, itemsize: int, room: float) -> Checkpointing:
    spec, experts = policy.spec, policy.spec.experts
    weights = spec.layout.numel // spec.num_layers  # a layer keeps them fused, cast or gathered
    kept = (tokens * spec.activation_width + weights) * itemsize
    inputs = tokens * spec.hidden_size * (4 + itemsize * (experts.choices if experts else 1))
    # A block of logits, with a cap's result, and their gradients. The head's cast and gradients.
    copies = 4 if spec.architecture.logit_softcap else 2
    logits = min(tokens * spec.vocab_size, LOGITS_AT_ONCE) * copies
    head = (logits + 3 * spec.vocab_size * spec.hidden_size) * itemsize
    # The layer that is being computed again has its activations and their gradients.
    recurrent = tokens * max((x.width for x in spec.recurrent_specs), default=0) * _FORMULA_BYTES
    room -= max(2 * kept + recurrent, head) + spec.num_layers * inputs
    num_kept = min(max(int(room // kept), 0), spec.num_layers)
    return Checkpointing(spec.num_layers - num_kept, offloads=room < 0)


def usable_bytes(device: torch.device) -> int:
    """What is free, and what torch has cached outside private pools.

    Torch's totals would mislead: they still count the pools that a memory saver has released.
    """
    free = _unreserved_bytes(device)
    if torch.cuda.get_allocator_backend() != "native":  # no snapshot, and no saver's pools
        return free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return free + sum(
        each["total_size"] - each["active_size"]
        for each in torch.cuda.memory_snapshot(include_traces=False)
        if each["device"] == device.index and not any(each["segment_pool_id"])
    )


def _unreserved_bytes(device: torch.device) -> int:
    free, total = torch.cuda.mem_get_info(device)
    if (share := torch.cuda.get_per_process_memory_fraction(device)) < 1:
        return min(free, int(share * total) - torch.cuda.memory_reserved(device))
    return free
