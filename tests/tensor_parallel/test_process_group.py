"""Tensor parallelism on the caller's process group. Ranks start slowly, so tests share them."""

import copy
import os
import threading
import time
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import sidecar
from sidecar.runner.runner import Runner
from sidecar.weights.folder import read_tensors
from sidecar.weights.store import WeightStore
from tests.integrations.sharded import from_all_ranks
from tests.internals import backend_of
from tests.ranks import free_port, on_ranks
from tests.tiny import GREEDY, assert_idle, make_tiny, random_prompt, state_of
from tests.tiny_vision import make_tiny_vision, random_image

SMALL = {
    "device": "cpu", "skip_tokenizer_init": True, "max_total_tokens": 256,
    "max_running_requests": 8, "chunked_prefill_size": 50, "dist_timeout": 60,
}  # fmt: skip
PROMPTS = [random_prompt(41), random_prompt(41), [260, 0, 130], random_prompt(70, seed=1)]
OTHER_BLOCKS = (
    "gpt-oss", "deepseek3", "gemma4", "gemma4-moe", "lfm2-moe", "granite4", "falcon-h1",
    "nemotron-h",
)  # fmt: skip


def start(tiny, **arguments):
    return sidecar.Engine(tiny.path, process_group=dist.group.WORLD, **SMALL | arguments)


def check_rollout(engine, tiny, new_tokens=5):
    params = GREEDY | {"max_new_tokens": new_tokens}
    replies = engine.generate(None, params, PROMPTS, return_logprob=True, verbatim=True)
    for reply in replies:
        tiny.assert_greedy(reply)
    return replies


def check_parity(rank, tinies):
    for name in ("dense", "experts"):
        for tp_size in (2, 4):  # at 4, two ranks hold each KV head
            tiny = tinies[name]
            with start(tiny, tp_size=tp_size, enable_mixed_chunk=tp_size == 2) as engine:
                check_rollout(engine, tiny)
                trained = tiny.trained()
                assert engine.verify_weights(trained.model)
                with engine.handover(trained.model):
                    assert len(state_of(engine)["released_tags"]) == 3
                assert engine.verify_weights(trained.model) == []
                check_rollout(engine, trained)
                for key, tensor in trained.model.state_dict().items():
                    if tp_size == 4 and "layers.0" not in key:
                        assert engine.get_weights_by_name(key, 300) == tensor.tolist()
                engine.update_weights_from_disk(tiny.path)
                check_rollout(engine, tiny)


def check_sampling(rank, tinies):
    tiny = tinies["gemma"]
    with start(tiny, random_seed=rank) as engine:
        params = {"n": 2, "max_new_tokens": 70, "ignore_eos": True}
        replies = engine.generate(None, params, PROMPTS[2:], return_logprob=True)
        assert any(reply["meta_info"]["num_retractions"] for reply in replies)
        outputs = [reply["output_ids"] for reply in replies]
        assert from_all_ranks(outputs) == [outputs] * 4 and outputs[0] != outputs[1]
        for reply in replies:
            tiny.assert_logprobs(reply)
        prompt = [*PROMPTS[0][:-1], 9]  # its last token is Gemma's pad
        *early, last = engine.generate(None, GREEDY, prompt, stream=True, return_logprob=True)
        assert len(early) == 7
        expected = tiny.output_logprobs(last).max(1).values.tolist()
        ids = last["prompt_ids"] + last["output_ids"]
        assert engine.logprobs(ids, 41) == pytest.approx(expected, abs=1e-4)

        with pytest.raises(sidecar.RequestError, match="gather_prompts=True"):
            engine.generate(None, GREEDY, [9 + rank])
        with pytest.raises(sidecar.SidecarError, match="unsupported.*: requests "):  # on all ranks
            engine.generate(None, GREEDY | ({": requests ": 1} if rank == 3 else {}), [1])
        with pytest.raises(sidecar.EngineStateError, match="rank 3: flush_cache"):
            engine.flush_cache() if rank == 3 else engine.release_memory_occupation()
        with pytest.raises(sidecar.RequestError, match="whole KV pool holds"):
            engine.generate(None, GREEDY, random_prompt(500))
        assert_idle(engine)


def check_drafts(rank, tinies):
    tiny, arguments = tinies["dense"], {"disable_adaptive_speculation": True}
    with start(tiny, speculative_algorithm="NGRAM", **arguments) as engine:
        for _ in range(2):
            tiny.assert_greedy(reply := engine.generate(None, GREEDY, [1], return_logprob=True))
        assert reply["meta_info"]["spec_num_correct_drafts"] == 5


def check_own_prompts(rank, tinies):
    """Each of the two engines has another tower."""
    tiny, image = tinies["qwen2_vl" if rank < 2 else "qwen3_vl"], random_image(40, 24, seed=rank)
    with start(tiny, tp_size=2, gather_prompts=True) as engine:
        prompts = [tiny.prompt_with([image])] * (1 + rank)
        params = GREEDY | {"max_new_tokens": 2 + 2 * rank}
        replies = engine.generate(
            None, params, prompts, return_logprob=True, image_data=[[image]] * len(prompts)
        )
        assert [len(reply["output_ids"]) for reply in replies] == [2 + 2 * rank] * (1 + rank)
        for reply in replies:
            tiny.seeing([image]).assert_greedy(reply)
        assert_idle(engine)  # so no rank returned before the others had their replies
        with pytest.raises(sidecar.RequestError, match="same rid"):
            engine.generate(None, GREEDY, [1], rid="x")
        with pytest.raises(sidecar.SidecarError, match="holds plain data"):
            engine.generate(None, GREEDY, [1], custom_logit_processor=lambda logits, _: logits)
        for call in (partial(engine.generate, None, GREEDY), engine.logprobs):
            with pytest.raises(sidecar.SidecarError, match=r"input_ids"):  # on both ranks
                call([1, 2 + rank % 2 * 10**6])
        assert engine.generate(None, GREEDY, [1 + rank])["prompt_ids"] == [1 + rank]


def check_updates(rank, tinies):
    tiny, mesh = tinies["dense"], init_device_mesh("cpu", (4,))
    trained, late = tiny.trained(), "model.layers.1.mlp.up_proj.weight"
    tensors = trained.model.state_dict()
    shards = {name: distribute_tensor(each, mesh, [Shard(0)]) for name, each in tensors.items()}
    with start(tiny, tp_size=2) as engine:
        # Only the first engine refuses. The second still needs its ranks for the gathers.
        for spoil, cause in [
            (lambda given: given | {"x": torch.ones(1)}, "unknown tensor 'x'"),
            (lambda given: given | {"model.rotary_emb.inv_freq": torch.ones(1)}, "other tensors"),
        ]:
            if rank < 2:
                with pytest.raises(sidecar.WeightUpdateError, match=f"{cause}.*unchanged"):
                    engine.update_weights_from_tensor(spoil(shards) if rank else shards)
            else:
                engine.update_weights_from_tensor(shards)
            check_rollout(engine, tiny if rank < 2 else trained)

        poisoned = tensors | {late: tensors[late] * torch.nan} if rank % 2 else tensors
        with pytest.raises(sidecar.WeightUpdateError, match="NaN.*incomplete"):
            engine.update_weights_from_tensor(iter(poisoned.items()))
        with pytest.raises(sidecar.EngineStateError, match=f"incomplete.*{late}"):
            engine.generate(None, GREEDY, [1])
        engine.update_weights_from_tensor(iter(shards.items()), weight_version="7")
        assert check_rollout(engine, trained)[0]["meta_info"]["weight_version"] == "7"

        drifted = copy.deepcopy(trained.model)
        drifted.get_parameter(late).data[-1] += rank % 2
        assert engine.verify_weights(drifted) == [late]
        with pytest.raises(sidecar.WeightUpdateError, match="model has no"):
            engine.update_weights_from_model(torch.nn.Linear(1, 1) if rank % 2 else drifted)


def check_tied_head(rank, tinies):
    """It comes in a later call than its embedding, and differs only in the last rank's rows."""
    model = tinies["gemma"].model
    head = model.lm_head.weight.detach().clone()
    head[-1] += 1
    with start(tinies["gemma"]) as engine:
        engine.update_weights_from_tensor(dict(model.named_parameters()))
        with pytest.raises(sidecar.WeightUpdateError, match="config ties.*unchanged"):
            engine.update_weights_from_tensor({"lm_head.weight": head})
        engine.update_weights_from_tensor({"lm_head.weight": model.lm_head.weight})
        tinies["gemma"].assert_greedy(engine.generate(None, GREEDY, [1, 2], return_logprob=True))


class BreakingOff(list):
    """Its second pass, the one that is written, fails as a gather without memory would."""

    has_been_read = False

    def __iter__(self):
        if self.has_been_read:
            raise MemoryError("no room")
        self.has_been_read = True
        yield from super().__iter__()


def check_no_mixed_weights(rank, tinies):
    tiny, trained = tinies["dense"], tinies["dense"].trained()
    tensors, store = trained.model.state_dict(), WeightStore._store
    last = [name for name, _ in read_tensors(tiny.path / "model.safetensors")][-1]
    with start(tiny, tp_size=2) as engine:
        # It is the first rank of one engine, and the second of the other.
        given = BreakingOff(tensors.items()) if rank in (0, 3) else tensors
        with pytest.raises(sidecar.WeightUpdateError, match="no room.*incomplete"):
            engine.update_weights_from_tensor(given)
        with pytest.raises(sidecar.EngineStateError, match="incomplete"):
            engine.generate(None, GREEDY, [1])

        with pytest.raises(sidecar.SidecarError, match="expected a dict"):
            engine.update_weights_from_tensor(None if rank % 2 else tensors)
        with pytest.raises((ZeroDivisionError, sidecar.WeightUpdateError)):
            engine.load_lora_adapter_from_tensors("a", (1 / 0 for _ in "x"), {})

        def store_late(self, name, tensor):
            if name == last and threading.current_thread().name == "sidecar-follower":
                time.sleep(0.3)
            store(self, name, tensor)

        with mock.patch.object(WeightStore, "_store", store_late):
            engine.update_weights_from_disk(tiny.path)
            engine.update_weights_from_tensor(tensors)
            check_rollout(engine, trained)


def check_memory(rank, tinies):
    tiny = tinies["dense"]
    with start(tiny, enable_weights_cpu_backup=True) as engine:
        engine.release_memory_occupation()
        with pytest.raises(sidecar.EngineStateError, match="weights are released"):
            engine.update_weights_from_model(tiny.model)
        needs = backend_of(engine).resolved.footprint()
        free = needs.slots + needs.activations + 11 * needs.page if rank == 2 else 2**30
        with (
            mock.patch("sidecar.runner.executor.free_bytes", lambda _: free + 2**19),
            mock.patch("sidecar.memory.device.free_bytes", lambda _: 2**30 * (rank != 3)),
            pytest.raises(sidecar.EngineStateError, match="still released.*weights"),
        ):
            engine.resume_memory_occupation()
        engine.resume_memory_occupation(["weights"])
        with (
            mock.patch("sidecar.runner.executor.free_bytes", lambda _: free),
            pytest.warns(UserWarning, match="shrank from 256 to 144"),
        ):
            engine.resume_memory_occupation()
        check_rollout(engine, tiny)


def check_features(rank, tinies):
    from tests.runner.rounding import is_explained_by_rounding
    from tests.runner.test_fp32_head import assert_head_in_fp32
    from tests.weights.adapters import adapted, parts_of

    tiny = tinies["dense"]
    with start(tiny, enable_lora=True) as engine:
        policy = adapted(tiny)
        engine.load_lora_adapter_from_tensors("a", *parts_of(policy))
        with engine.handover(tiny.model):
            pass
        replies = engine.generate(
            None, GREEDY, PROMPTS[:2], return_logprob=True, lora_path=["a", None]
        )
        for judge, reply in zip([policy, tiny], replies, strict=True):
            judge.assert_greedy(reply)
        assert engine.unload_lora_adapter("a").loaded_adapters == {}
    wide = {"dtype": "bfloat16", "enable_fp32_lm_head": True, "enable_return_hidden_states": True}
    with start(tiny, tp_size=2, **wide) as engine:
        assert_head_in_fp32(engine, tiny.model)
    with start(tiny, tp_size=2, kv_cache_dtype="fp8_e4m3") as engine:
        replies = engine.generate(None, GREEDY, PROMPTS, return_logprob=True)
        assert is_explained_by_rounding(replies, tiny)
    with start(tinies["reward"]) as engine:
        expected = [tinies["reward"].model(torch.tensor([ids])).logits.item() for ids in PROMPTS]
        assert engine.reward(input_ids=PROMPTS) == pytest.approx(expected, abs=1e-4)


def check_hybrids(rank, tinies):
    from tests.weights.adapters import adapted, parts_of

    for tiny in (tinies["qwen3.5"], tinies["qwen3-next"]):
        with start(tiny, tp_size=2, enable_lora=True) as engine:
            with engine.handover((trained := tiny.trained()).model):
                pass
            check_rollout(engine, trained)
            assert engine.verify_weights(trained.model) == []
            if tiny is tinies["qwen3.5"]:
                engine.load_lora_adapter_from_tensors("a", *parts_of(policy := adapted(trained)))
                reply = engine.generate(
                    None, GREEDY, PROMPTS[0], return_logprob=True, lora_path="a"
                )
                policy.assert_greedy(reply)


def check_other_blocks(rank, tinies):
    for family in OTHER_BLOCKS:
        with start(tinies[family], tp_size=2) as engine:
            engine.update_weights_from_model((trained := tinies[family].trained()).model)
            check_rollout(engine, trained, new_tokens=2)


def check_faults(rank, tinies):
    tiny, is_over = tinies["dense"], threading.Event()
    for fault, cause in [
        (MemoryError("no room"), "rank 2 failed: MemoryError: no room"),
        (lambda _: is_over.wait(), r"2 s \(dist_timeout\)|Timed out"),
    ]:
        engine = start(tiny, dist_timeout=2 if callable(fault) else 60)
        broken = mock.patch.object(Runner, "follow", side_effect=fault)
        if rank == 2:
            broken.start()
        for _ in range(2):
            with pytest.raises(sidecar.EngineStateError, match=cause):
                engine.generate(None, GREEDY, PROMPTS)
        if callable(fault):
            is_over.set()
        engine.shutdown()
        mock.patch.stopall()
        dist.barrier()
    with pytest.raises(sidecar.SidecarError, match="rank 1 has another model"):
        start(tinies["experts"] if rank == 1 else tiny)
    with pytest.raises(sidecar.SidecarError, match="needs our own layers"):
        start(tiny, model_impl="transformers")


def check_broadcast(rank, tinies):
    """The last rank is a trainer, whose group counts both ranks of an engine."""
    port, pair = from_all_ranks(free_port())[0], dist.new_group([0, 1])
    tiny, trained = tinies["dense"], tinies["dense"].trained()
    tensors = trained.model.state_dict()
    if rank == 3:
        from tests.weights.senders import trainers_group

        group = trainers_group(port, "weights", "gloo", world_size=3)
        for tensor in tensors.values():
            dist.broadcast(tensor, 0, group)
    elif rank < 2:
        with sidecar.Engine(tiny.path, process_group=pair, **SMALL) as engine:
            engine.init_weights_update_group("127.0.0.1", port, 1, 3, "weights", "gloo")
            shapes = [each.shape for each in tensors.values()]
            with mock.patch(
                "sidecar.core.weight_updater.free_bytes", lambda _: 0
            ):  # so they wait on the host
                engine.update_weights_from_distributed(
                    [*tensors], ["float32"] * len(shapes), shapes, "weights"
                )
            check_rollout(engine, trained)
            engine.destroy_weights_update_group("weights")


def check_all(rank, tinies):
    for check in (
        check_parity, check_sampling, check_own_prompts, check_updates, check_no_mixed_weights,
        check_memory, check_features, check_drafts, check_broadcast, check_tied_head, check_hybrids,
        check_other_blocks, check_faults,
    ):  # fmt: skip
        check(rank, tinies)
        dist.barrier()


def test_four_ranks(tinies, tmp_path):
    pytest.importorskip("peft")
    classifier = transformers.AutoModelForSequenceClassification
    models = {
        "dense": tinies("llama-biased", vocab_size=261),
        "experts": tinies("qwen2-moe"),
        "gemma": tinies("gemma2"),
        **{family: tinies(family) for family in ("qwen3.5", "qwen3-next", *OTHER_BLOCKS)},
        **{name: make_tiny_vision(tmp_path / name, name) for name in ("qwen2_vl", "qwen3_vl")},
        "reward": make_tiny(tmp_path / "r", "qwen3", classifier, num_labels=1, pad_token_id=259),
    }
    on_ranks(check_all, tmp_path, models, world_size=4)


def run_with_nccl(rank, tiny):
    # NCCL refuses two ranks on one GPU of one host, so two talk as hosts, over loopback.
    os.environ |= {
        "NCCL_HOSTID": f"host-{rank}",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
    }
    group = dist.new_group(backend="nccl")
    arguments = SMALL | {"device": "cuda:0", "enable_memory_saver": True, "max_running_requests": 4}
    with sidecar.Engine(tiny.path, process_group=group, **arguments) as engine:
        assert engine.get_server_info()["cuda_graph_max_bs"] == 4
        assert os.environ["NCCL_GRAPH_REGISTER"] == "0"
        check_rollout(engine, tiny)
        with engine.handover((trained := tiny.trained()).model):
            pass
        check_rollout(engine, trained)
        assert engine.verify_weights(trained.model) == []
    assert not backend_of(engine).resolved.ranks._ender.is_alive()


@pytest.mark.gpu
@pytest.mark.parametrize("world_size", [1, 2])
def test_nccl_within_cuda_graphs(tinies, tmp_path, world_size):
    on_ranks(run_with_nccl, tmp_path, tinies("qwen2-moe"), world_size=world_size)
