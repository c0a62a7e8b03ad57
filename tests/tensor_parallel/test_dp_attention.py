"""Data-parallel attention, with experts and MLPs split over all ranks."""

import base64
import os
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist

import sidecar
from tests.ranks import on_ranks
from tests.runner.rounding import is_explained_by_rounding
from tests.tiny import GREEDY, assert_idle, random_prompt, state_of
from tests.tiny_vision import make_tiny_vision, random_image

SMALL = {
    "device": "cpu", "skip_tokenizer_init": True, "max_total_tokens": 160, "dist_timeout": 60,
    "max_running_requests": 12, "chunked_prefill_size": 60, "enable_dp_attention": True,
}  # fmt: skip
PROMPTS = [random_prompt(length, seed) for seed, length in enumerate((41, 3, 70, 20, 33))]


def start(tiny, dp_size, group=None, **arguments):
    group = group or dist.group.WORLD
    return sidecar.Engine(tiny.path, process_group=group, dp_size=dp_size, **SMALL | arguments)


def check_rollout(engine, tiny, new_tokens=4):
    params = {"n": 2, "max_new_tokens": new_tokens, "ignore_eos": True}
    replies = engine.generate(
        None, params, PROMPTS, return_logprob=True, logprob_start_len=0, verbatim=True
    )
    for reply in replies:
        tiny.assert_logprobs(reply)
        tiny.assert_prompt_logprobs(reply)
    return replies


def check_families(rank, tinies):
    for name, dp_size in [("deepseek3", 4), ("llama-biased", 2), ("gemma4", 4), ("gpt-oss", 2)]:
        with start(tinies[name], dp_size, enable_mixed_chunk=name != "gemma4") as engine:
            with engine.handover((trained := tinies[name].trained()).model):
                pass
            assert engine.verify_weights(trained.model) == []
            check_rollout(engine, trained)


def check_capacity_and_preemption(rank, tinies):
    """Each rank stores 160 tokens, and the engine holds more at once than two ranks do."""
    tiny = tinies["deepseek3"]
    with start(tiny, 4) as engine:
        assert state_of(engine)["max_total_num_tokens"] == 4 * 160
        prompts = [random_prompt(130, seed) for seed in range(4)]
        first = engine.generate(None, GREEDY, prompts)
        turns = [each["prompt_ids"] + each["output_ids"] for each in reversed(first)]
        for reply in engine.generate(None, GREEDY, turns, return_logprob=True):
            assert reply["meta_info"]["cached_tokens"] == 128
            tiny.assert_greedy(reply)
        replies = check_rollout(engine, tiny, new_tokens=50)
        assert any(each["meta_info"]["num_retractions"] for each in replies)
        assert_idle(engine)


def check_features(rank, tinies):
    from tests.weights.adapters import adapted, parts_of

    tiny = tinies["qwen3-moe"]
    with start(tiny, 2, enable_lora=True, enable_return_routed_experts=True) as engine:
        replies = engine.generate(None, GREEDY | {"n": 2}, PROMPTS, return_routed_experts=True)
        for reply in replies:
            ids = torch.tensor([reply["prompt_ids"] + reply["output_ids"][:-1]])
            logits = tiny.model(ids, output_router_logits=True).router_logits[-1]
            routes = np.frombuffer(base64.b64decode(reply["meta_info"]["routed_experts"]), np.int32)
            choices = tiny.model.config.num_experts_per_tok
            last_layers = routes.reshape(len(logits), -1, choices)[:, -1]
            assert last_layers.tolist() == logits.topk(choices).indices.tolist()
        policy, names = adapted(tiny, target_modules=["q_proj", "o_proj"]), ["a", None, None, "a"]
        engine.load_lora_adapter_from_tensors("a", *parts_of(policy))
        replies = engine.generate(None, GREEDY, PROMPTS[:4], return_logprob=True, lora_path=names)
        for name, reply in zip(names, replies, strict=True):
            (policy if name else tiny).assert_greedy(reply)
    with start(tiny := tinies["llama-biased"], 2, kv_cache_dtype="fp8_e4m3") as engine:
        replies = engine.generate(None, GREEDY, PROMPTS, return_logprob=True)
        assert is_explained_by_rounding(replies, tiny)
    with start(tiny := tinies["qwen2_vl"], 2) as engine:
        images = [random_image(40, 24, seed=seed) for seed in range(3)]
        prompts = [tiny.prompt_with([each]) for each in images]
        replies = engine.generate(None, GREEDY, prompts, image_data=images, return_logprob=True)
        for image, reply in zip(images, replies, strict=True):
            tiny.seeing([image]).assert_greedy(reply)


def check_random_calls(rank, tinies):
    tiny, rng = tinies["llama-biased"], random.Random(0)
    with start(tiny, 4) as engine:
        for _ in range(4):
            prompts = [rng.choice(PROMPTS)[: rng.randint(1, 70)] for _ in range(rng.randint(1, 9))]
            params = [
                {"n": rng.randint(1, 4), "max_new_tokens": rng.randint(1, 25)} for _ in prompts
            ]
            left = engine.generate(None, {"max_new_tokens": 80}, prompts[0], stream=True)
            next(left), left.close()
            for reply in engine.generate(None, params, prompts, return_logprob=True):
                tiny.assert_logprobs(reply)
        assert_idle(engine)


def check_refusals(rank, tinies):
    for name, arguments, cause in [
        ("qwen3.5", {}, "without recurrent layers"),
        ("llama-biased", {"speculative_algorithm": "NGRAM"}, "without speculative_algorithm"),
    ]:
        with pytest.raises(sidecar.SidecarError, match=cause):
            start(tinies[name], 2, **arguments)


def check_all(rank, tinies):
    for check in (
        check_families, check_capacity_and_preemption, check_features, check_random_calls,
        check_refusals,
    ):  # fmt: skip
        check(rank, tinies)
        dist.barrier()


def test_four_ranks(tinies, tmp_path):
    names = "deepseek3", "llama-biased", "gemma4", "gpt-oss", "qwen3-moe", "qwen3.5"
    models = {name: tinies(name) for name in names}
    models["qwen2_vl"] = make_tiny_vision(tmp_path / "seer", "qwen2_vl")
    on_ranks(check_all, tmp_path, models, world_size=4)


def test_ranks_that_the_engine_starts(tinies):
    tiny = tinies("deepseek3")
    with sidecar.Engine(tiny.path, tp_size=2, dp_size=2, **SMALL) as engine:
        info = engine.get_server_info()
        assert (info["attn_dp_size"], info["dp_size"]) == (2, 1)
        check_rollout(engine, tiny)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"dp_size": 2}, "with enable_dp_attention, dp_size must divide tp_size"),
        ({"tp_size": 4, "dp_size": 2, "attn_dp_size": 4}, "must agree"),
    ],
)
def test_sizes_that_do_not_fit(tiny, arguments, cause):
    with pytest.raises(sidecar.ConfigError, match=cause):
        sidecar.Engine(tiny.path, **SMALL | arguments)


def run_with_nccl(rank, tinies):
    # NCCL refuses two ranks on one GPU of one host, so two talk as hosts, over loopback.
    os.environ.update(NCCL_HOSTID=f"host-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    group = dist.new_group(backend="nccl")
    for tiny in tinies:
        with start(tiny, 2, group, device="cuda:0") as engine:
            check_rollout(engine, tiny)


@pytest.mark.gpu
def test_within_cuda_graphs(tinies, tmp_path):
    on_ranks(run_with_nccl, tmp_path, [tinies("deepseek3"), tinies("qwen3-moe")], world_size=2)
