"""Runs a function on several ranks, each in a process of its own."""

import faulthandler
import multiprocessing
import os
import socket

import torch
import torch.distributed as dist

DEADLINE_S = 240
# They take most of a rank's time, so ranks are forked from one process that has them.
_SLOW_IMPORTS = ["sidecar", "torch.distributed.fsdp", "transformers.models.llama.modeling_llama"]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def on_ranks(function, folder, *arguments, world_size=2):
    """`function(rank, *arguments)`, with a default gloo group. A rank's error is raised here."""
    multiprocessing.set_forkserver_preload(_SLOW_IMPORTS)
    torch.multiprocessing.start_processes(
        _main, (function, folder, arguments, world_size), world_size, start_method="forkserver"
    )


def _main(rank, function, folder, arguments, world_size):
    faulthandler.dump_traceback_later(DEADLINE_S, exit=True)  # a rank that hangs says where
    torch.set_num_threads(1)
    os.environ |= dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank))
    os.environ |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(world_size))
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}
    store = dist.FileStore(str(folder / "rendezvous"), world_size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size)
    function(rank, *arguments)
    dist.barrier()
    dist.destroy_process_group()
