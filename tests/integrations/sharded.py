"""DeepSpeed and FSDP2 on CPU ranks, and a plain copy of what they hold."""

import copy
import os
import runpy
import sys
from contextlib import nullcontext

import torch
import torch.distributed as dist


def start_deepspeed():
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # it compiles for a minute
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


if __name__ == "__main__":  # runs the script in argv, with DeepSpeed set up as above
    del sys.argv[0]
    sys.path.insert(0, os.path.dirname(sys.argv[0]))
    start_deepspeed()
    runpy.run_path(sys.argv[0], run_name="__main__")
