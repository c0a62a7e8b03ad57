"""Two replicas that share one GPU."""

import copy

import pytest
import torch

import sidecar
from tests.tiny import GREEDY, random_prompt

pytestmark = pytest.mark.gpu


def test_two_replicas_share_a_card_across_an_update_and_a_release(tiny):
    prompts = [random_prompt(20, seed) for seed in range(2)]
    small = {"max_total_tokens": 512, "max_running_requests": 2, "context_length": 64}
    # Without graphs, it compiles only the few kernels that these prompts need.
    with sidecar.Engine(
        tiny.path, dp_size=2, device="cuda:0", disable_cuda_graph=True, **small
    ) as engine:

        def assert_serves(reference):
            for reply in engine.generate(None, GREEDY, prompts, return_logprob=True):
                reference.assert_greedy(reply)

        assert_serves(tiny)
        first, second = tiny.trained(1), tiny.trained(2)
        engine.update_weights_from_tensor(first.model.named_parameters())  # as safetensors
        assert_serves(first)
        with engine.handover(copy.deepcopy(second.model).cuda()):  # by CUDA IPC
            assert engine.get_server_info()["internal_states"][0]["released_tags"]
        assert_serves(second)
        for url in engine.urls:
            info = sidecar.Client(url, api_key=engine.api_key).get_server_info()
            assert (info["device"], info["weight_version"]) == ("cuda:0", "2")
            assert info["internal_states"][0]["totals"]["finished_by_length"] == 3
    torch.cuda.ipc_collect()
