"""A split engine's draft head, which lives on rank 0, held to an unsplit engine's."""

import os
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import sidecar
from tests.internals import head_of
from tests.ranks import on_ranks
from tests.speculative.drafters import ALWAYS, recorded_drafts, total
from tests.speculative.heads import Eagle3, Mtp, with_tensors
from tests.tiny import random_prompt

SMALL = {
    "device": "cpu", "skip_tokenizer_init": True, "max_total_tokens": 256,
    "max_running_requests": 4, "dist_timeout": 60,
}  # fmt: skip
NEXTN, EAGLE, EAGLE3 = (ALWAYS | {"speculative_algorithm": x} for x in ("NEXTN", "EAGLE", "EAGLE3"))
EAGLE |= {"speculative_training_share": 0}
PATH = "speculative_draft_model_path"
TAPS = {"taps": (0, 1), "eagle_aux_hidden_state_layer_ids": [0, 1]}
# So hot that the noise, which the head shares, often decides.
HOT = {"n": 2, "max_new_tokens": 12, "temperature": 3, "sampling_seed": 1, "ignore_eos": True}


def rollout(engine, is_recorded=True):
    drafts = recorded_drafts(engine) if is_recorded else []
    replies = engine.generate(None, HOT, random_prompt(37), return_logprob=True)
    return replies, {
        (*request.tokens[:first],): tokens for request, first, tokens in drafts if tokens
    }


def assert_drafts_alike(split, unsplit, tiny, rank=0):
    (replies, drafts), (_, expected) = rollout(split, not rank), rollout(unsplit)
    assert total(replies, "spec_num_correct_drafts") > 0
    # An unsplit engine reserves for a step in flight, so its last drafts are shorter.
    pairs = [(drafts[key][: len(x)], x) for key, x in expected.items() if key in drafts]
    assert rank or (len(pairs) > 4 and all(ours == theirs for ours, theirs in pairs))
    for reply in replies:
        tiny.assert_logprobs(reply, temperature=HOT["temperature"])
    return [each["output_ids"] for each in replies]


def check_rl_steps(split, unsplit, plain, tiny, rank=0):
    for policy in (tiny, trained := tiny.trained()):
        samples = assert_drafts_alike(split, unsplit, policy, rank)
        assert samples == [each["output_ids"] for each in rollout(plain, False)[0]]
        for each in (split, unsplit, plain) if policy is tiny else ():
            with each.handover(trained.model):
                pass
    return trained


def with_mtp(tiny, family, folder):
    layers = [Mtp(family, folder / str(seed), seed).published(tiny.model) for seed in (1, 2)]
    return with_tensors(tiny, layers[0], folder / "model"), layers[1]


def test_an_engines_own_ranks_draft_with_the_models_mtp_layer(start_on_cpu, tinies, tmp_path):
    tiny, other = with_mtp(tinies("deepseek3"), "deepseek3", tmp_path)
    split, unsplit = start_on_cpu(tiny, tp_size=2, **NEXTN), start_on_cpu(tiny, **NEXTN)
    trained = check_rl_steps(split, unsplit, start_on_cpu(tiny), tiny)
    for each in (split, unsplit):
        each.update_weights_from_tensor(iter((tiny.model.state_dict() | other).items()))
        with each.handover(trained.model):
            pass
    assert_drafts_alike(split, unsplit, trained)


def start(stack, tiny, group=None, **arguments):
    return stack.enter_context(sidecar.Engine(tiny.path, process_group=group, **SMALL | arguments))


def check_kind(rank, stack, tiny, arguments):
    # Only rank 0 reads the head's files.
    with mock.patch("sidecar.runner.draft_config.find_head", None) if rank else ExitStack():
        split = start(stack, tiny, dist.group.WORLD, **arguments)
    unsplit = start(stack, tiny, **arguments)
    return split, unsplit, check_rl_steps(split, unsplit, start(stack, tiny), tiny, rank)


def check_mtp_updates(rank, stack, tiny, other):
    arguments = NEXTN | {"enable_weights_cpu_backup": True}
    split, unsplit, trained = check_kind(rank, stack, tiny, arguments)
    name = next(each for each in other if each.endswith("enorm.weight"))
    with pytest.raises(sidecar.WeightUpdateError, match="NaN"):
        split.update_weights_from_tensor({name: other[name] * torch.nan})
    for each in (split, unsplit):
        each.update_weights_from_tensor(other)
        each.update_draft_weights({name: -other[name]})
        each.release_memory_occupation()
        each.resume_memory_occupation()  # with no update behind it
    for whole in () if rank else copies_of(split):
        whole.fill_(torch.nan)
    assert_drafts_alike(split, unsplit, trained, rank)


def check_training(rank, stack, tiny, folder, tp_size):
    split = start(stack, tiny, dist.group.WORLD, tp_size=tp_size, **EAGLE)
    rollout(split, False)
    assert split.train_draft_head(100)["steps"]
    saved = split.save_draft_head(folder / f"{tp_size}-{rank}")
    split.flush_cache()
    unsplit = start(stack, tiny, **EAGLE, **{PATH: saved})
    assert_drafts_alike(split, unsplit, tiny, rank % tp_size)
    return split


def copies_of(engine):
    return [*head_of(engine).tables._copies.values()]


def check_all(rank, mtp, tied, windowed, eagle3_heads, folder):
    with ExitStack() as stack, mock.patch("sidecar.weights.sharded_store._GATHERED_AT_ONCE", 100):
        check_mtp_updates(rank, stack, *mtp)
        for path, num_copies in eagle3_heads.items():
            split, *_ = check_kind(rank, stack, windowed, EAGLE3 | {PATH: path})
            assert rank or len(copies_of(split)) == num_copies
        for tp_size in (1, 2):
            split = check_training(rank, stack, tied, folder, tp_size)
            assert rank or len(copies_of(split)) == tp_size - 1
        with mock.patch("sidecar.runner.resolved_config._LARGE_VOCAB", 0):  # common tokens alone
            check_kind(rank, stack, tied, EAGLE)


def test_two_ranks_of_a_process_group(tinies, tmp_path):
    mtp, windowed = with_mtp(tinies("glm4-moe"), "glm4-moe", tmp_path), tinies("gemma3")
    tied = tinies("llama-biased", vocab_size=261, tie_word_embeddings=True)
    eagle3_heads = {
        Eagle3(windowed.model, num_outputs=None, **TAPS).save(tmp_path / "borrows"): 1,
        Eagle3(windowed.model, has_embedding=True, **TAPS).save(tmp_path / "owns"): 0,
    }
    on_ranks(check_all, tmp_path, mtp, tied, windowed, eagle3_heads, tmp_path)


def run_with_nccl(rank, tiny, arguments):
    # NCCL refuses two ranks on one GPU of one host, so two talk as hosts, over loopback.
    os.environ |= {
        "NCCL_HOSTID": f"host-{rank}",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
    }
    on_gpu = {"device": "cuda:0", "enable_memory_saver": True, "cuda_graph_max_bs": 8}
    on_gpu |= {"disable_prefill_cuda_graph": True}
    with ExitStack() as stack:
        split = start(stack, tiny, dist.new_group(backend="nccl"), **arguments, **on_gpu)
        check_rl_steps(split, start(stack, tiny, **arguments), start(stack, tiny), tiny, rank)


@pytest.mark.gpu
def test_nccl_within_cuda_graphs(tinies, tmp_path):
    head = Eagle3((tiny := tinies("llama")).model, num_outputs=None, **TAPS)
    on_ranks(run_with_nccl, tmp_path, tiny, EAGLE3 | {PATH: head.save(tmp_path / "head")})
