"""DeepSpeed and FSDP2 on CPU ranks, and a plain copy of what they hold."""

import copy
import os
from contextlib import nullcontext

import torch
import torch.distributed as dist


def start_deepspeed():
    os.environ["DS_ACCELERATOR"] = "cuda" if torch.cuda.is_available() else "cpu"
    import deepspeed
    import deepspeed.comm.torch

    deepspeed.comm.torch.build_shm_op = lambda: None  # which would need a compiler
    deepspeed.init_distributed("gloo")
    return deepspeed


def plain_copy(model, template):
    """`template` with `model`'s weights. All ranks must call it."""
    parameters = dict(model.named_parameters())
    gathering = nullcontext()
    if any(hasattr(each, "ds_id") for each in parameters.values()):
        import deepspeed

        gathering = deepspeed.zero.GatheredParameters(list(parameters.values()))
    plain = copy.deepcopy(template)
    with gathering, torch.no_grad():
        for name, target in plain.named_parameters():
            source = parameters[name]
            target.copy_(source.full_tensor() if hasattr(source, "full_tensor") else source)
    return plain


def from_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
