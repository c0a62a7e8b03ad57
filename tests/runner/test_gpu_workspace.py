"""CUDA graphs beside a trainer that frees cuBLAS's workspaces."""

import pytest
import torch

import sidecar
from sidecar.memory.region import Region
from sidecar.runner.graphs import DECODE, Graphs
from tests.ranks import on_ranks
from tests.tiny import WIDE_LAYERS, random_prompt

pytestmark = pytest.mark.gpu


def take_all_cached_memory():
    """Tensors of ones, in each block of 1 MiB or more that is free for the current stream."""
    taken = []
    for size in (2**25, 2**23, 2**20):
        reserved = torch.cuda.memory_reserved()
        while torch.cuda.memory_reserved() == reserved:
            taken.append(torch.ones(size, dtype=torch.uint8, device="cuda"))
    return taken


def replay_after_each_clearing(rank):
    torch.cuda.set_stream(torch.cuda.Stream())
    # cuBLAS splits so long a sum over programs, which meet in its workspace.
    x = torch.randint(-1, 2, (16, 2**16), device="cuda").float()
    half, bias = x.half(), torch.ones(16, dtype=torch.float16, device="cuda")
    expected, out = x.cpu() @ x.cpu().T, torch.empty(2, 16, 16, device="cuda")
    arrays = {"unused": torch.zeros(4, dtype=torch.int32).numpy()}

    def step(inputs):
        out[0], out[1] = x @ x.T, torch.addmm(bias, half, half.T) - 1

    graphs = Graphs({DECODE: [1]}, 4, Region("cuda_graph", x.device))
    for _ in range(2):
        step(None)  # so the stream has a workspace in ordinary memory
        graphs.capture(DECODE, 1, arrays, step, 0)
        torch._C._cuda_clearCublasWorkspaces()
        others = take_all_cached_memory()
        out.zero_()
        graphs.load(arrays)
        graphs.launch(DECODE, 1)
        assert all(each.eq(1).all() for each in others), "the graph wrote to another's tensor"
        assert torch.equal(out[0].cpu(), expected)
        torch.testing.assert_close(out[1].cpu(), expected, rtol=5e-3, atol=2)
        graphs.drop()


def test_a_graph_writes_to_no_memory_that_torch_has_lent_again(tmp_path):
    on_ranks(replay_after_each_clearing, tmp_path, world_size=1)


def generate_beside_a_compiled_trainer(rank, tiny):
    params = {"n": 20, "max_new_tokens": 20, "ignore_eos": True}
    for uses_saver in (True, False):
        torch.compiler.reset()
        trainer = torch.compile(torch.nn.Linear(64, 64).cuda(), mode="reduce-overhead")
        with sidecar.Engine(
            tiny.path, dtype="float32", enable_memory_saver=uses_saver, max_running_requests=32,
            max_total_tokens=4096, chunked_prefill_size=64,
        ) as engine:  # fmt: skip
            for _ in range(3):  # torch clears when it warms up, and when it records
                trainer(torch.ones(8, 64, device="cuda")).sum().item()
                torch.cuda.empty_cache()
                replies = engine.generate(None, params, random_prompt(30), return_logprob=True)
                assert max(tiny.gaps(reply).max() for reply in replies) < 1e-3
                with engine.handover(tiny.model):
                    pass


def test_an_engine_beside_a_trainer_under_reduce_overhead(tinies, tmp_path):
    tiny = tinies("llama-biased", **WIDE_LAYERS)
    on_ranks(generate_beside_a_compiled_trainer, tmp_path, tiny, world_size=1)
