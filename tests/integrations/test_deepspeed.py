"""DeepSpeed's real engines on two gloo ranks."""

import copy
import importlib.util
from functools import partial
from unittest import mock

import peft
import pytest
import torch

import sidecar
from tests.integrations.aborting import abort_next_calls
from tests.integrations.sharded import from_all_ranks, plain_copy, start_deepspeed
from tests.ranks import on_ranks
from tests.tiny import (
    EOS,
    GREEDY,
    Tiny,
    random_prompt,
    state_of,
    with_adapted_experts,
    with_adapter,
)

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs DeepSpeed")

SMALL = {"device": "cpu", "max_total_tokens": 1024, "max_running_requests": 8}
ON_HOST = {"device": "cpu", "pin_memory": False}
BUCKET_BYTES = 70_000  # a little more than the largest tensor, and a fifth of the model


def make_trainer(model, stage, **zero):
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 100, **zero},
    }
    model = copy.deepcopy(model)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 0.01)
    return start_deepspeed().initialize(model=model, optimizer=optimizer, config=config)[0]


def step(trainer, seed):
    ids = torch.tensor([random_prompt(20, seed)])
    trainer.backward(trainer(ids, labels=ids).loss)
    trainer.step()


def is_offloaded(trainer):
    """On the CPU nothing changes its device, but DeepSpeed keeps notes."""
    keys = [key for state in trainer.optimizer.optimizer.state.values() for key in state]
    return bool(trainer.optimizer.offloaded_states) or "exp_avg_offload_buffer" in keys


def check_syncs(rank, tiny):
    from sidecar.integrations.deepspeed import generating

    engine = sidecar.Engine(tiny.path, **SMALL)
    adapted = with_adapter(tiny.model, peft.LoraConfig(r=4, target_modules=["q_proj", "up_proj"]))
    for model, stage, zero in [
        (tiny.model, 1, {}),
        (tiny.model, 2, {}),
        (tiny.model, 3, {}),
        (adapted, 2, {"offload_optimizer": ON_HOST}),
        (adapted, 3, {}),
        (tiny.model, 3, {"offload_optimizer": ON_HOST, "offload_param": ON_HOST}),
    ]:
        trainer, undisturbed = (make_trainer(model, stage, **zero) for _ in range(2))
        for count in range(3):
            with generating(engine, trainer, bucket_bytes=BUCKET_BYTES):
                Tiny(plain_copy(trainer.module, model), None).assert_served_by(engine)
                assert engine.get_server_info()["weight_version"] == str(count)
                assert not count or is_offloaded(trainer) == (not zero)
            assert not is_offloaded(trainer)
            assert len(state_of(engine)["released_tags"]) == 3
            for each in (trainer, undisturbed):
                step(each, 2 * count + rank)
        ours, theirs = (plain_copy(each.module, model) for each in (trainer, undisturbed))
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


def check_experts(rank, tiny):
    from sidecar.integrations.deepspeed import generating

    for model in (tiny.model, with_adapted_experts(tiny)):
        engine, trainer = sidecar.Engine(tiny.path, **SMALL), make_trainer(model, 3)
        for count in range(2):
            step(trainer, 2 * count + rank)
            with generating(engine, trainer, bucket_bytes=BUCKET_BYTES):
                Tiny(plain_copy(trainer.module, model), None).assert_served_by(engine)


def check_tensor_parallel(rank, tiny):
    from sidecar.integrations.deepspeed import generating, make_engine

    trainer = make_trainer(tiny.model, 3)
    with make_engine(tiny.path, tp_size=2, **SMALL) as engine:
        for count in range(2):
            step(trainer, 2 * count + rank)
            with generating(engine, trainer, bucket_bytes=BUCKET_BYTES):
                prompt = random_prompt(20 + rank, rank)
                reply = engine.generate(None, GREEDY, prompt, return_logprob=True)
            Tiny(plain_copy(trainer.module, tiny.model), None).assert_greedy(reply)
            assert reply["prompt_ids"] == prompt
    for tp_size in (1, 2):
        with make_engine(tiny.path, tp_size=tp_size, random_seed=1, **SMALL) as engine:
            first, second = from_all_ranks(engine.generate(None, {}, [1, 2])["output_ids"])
        assert first != second


def check_gathers(rank, tiny):
    """Only rank 0 has an engine."""
    from deepspeed.runtime import zero

    from sidecar.integrations.deepspeed import generating, sync_weights
    from sidecar.integrations.trl.sharing import SharedEngine

    trainer = make_trainer(tiny.model, 3)
    step(trainer, rank)
    engine = None if rank else sidecar.Engine(tiny.path, **SMALL)
    parameters, gathers = list(trainer.module.parameters()), []

    class Noted(zero.GatheredParameters):
        def __enter__(self):
            super().__enter__()
            whole = sum(each.nbytes for each in parameters if each.ds_numel > 100)
            gathers.append(([each.ds_id for each in self.params], whole))

    with mock.patch.object(zero, "GatheredParameters", Noted):
        sync_weights(engine, trainer, bucket_bytes=BUCKET_BYTES)
    assert len(gathers) > 8 and max(whole for _, whole in gathers) <= BUCKET_BYTES
    assert from_all_ranks(gathers) == [gathers] * 2
    assert parameters[0].numel() == 0

    expected = Tiny(plain_copy(trainer.module, tiny.model), None)
    if rank:
        sync_weights(None, trainer)
        with generating(None, trainer):
            pass
        sync_weights(None, trainer)  # for the handover
        return sync_weights(None, trainer)  # for TRL's
    expected.assert_served_by(engine)
    with pytest.raises(sidecar.WeightUpdateError, match="gather it first"):
        engine.update_weights_from_tensor(trainer.module.named_parameters())
    engine.release_memory_occupation()
    with pytest.raises(sidecar.EngineStateError, match="released"):
        sync_weights(engine, trainer)  # and the other rank is not left waiting
    engine.resume_memory_occupation = mock.Mock(side_effect=sidecar.EngineStateError("no room"))
    failing = partial(pytest.raises, sidecar.EngineStateError, match="no room")
    with failing(), generating(engine, trainer):
        pass  # nor when the resume fails
    with failing(), engine.handover(trainer.module):
        pass
    with failing():
        SharedEngine(engine, None).take_weights(trainer.module, "1")


def check_rollouts(rank, tiny):
    from deepspeed.runtime.rollout import RolloutEngine, RolloutRequest, SamplingConfig

    from sidecar.integrations.deepspeed import SidecarRollout

    trainer = make_trainer(tiny.model, 3)
    engine = sidecar.Engine(tiny.path, random_seed=rank, **SMALL)
    rollout = SidecarRollout(engine, trainer, pad_token_id=0)
    assert isinstance(rollout, RolloutEngine)
    prompts = torch.tensor([[0, 0, 7, 0], [5, 6, 7, 8]])
    request = RolloutRequest(prompts, torch.tensor([[0, 0, 1, 1], [1, 1, 1, 1]]))
    sampling = SamplingConfig([2, 300][rank], 0.7, top_k=0, n_samples_per_prompt=4)
    step(trainer, rank)
    if rank == 0:
        impatient = mock.patch("sidecar.integrations.deepspeed.rollout.BARRIER_S", 0.1)
        with impatient, pytest.raises(sidecar.EngineStateError, match="sync_weights on all"):
            rollout.generate(request, sampling)
    rollout.sync_weights(1)
    if rank == 0:  # with the current weights, it needs no other rank
        rollout.generate(request, sampling)
    rollout.engine.update_weights_from_model(trainer)  # the engine numbers this version 2
    step(trainer, 2 + rank)
    ended = abort_next_calls(engine)
    batch = rollout.generate(request, sampling)
    assert ended == [8]
    rollout.sync_weights(2)

    oracle = Tiny(plain_copy(trainer.module, tiny.model), None)
    assert torch.equal(batch.input_ids[:, :4], prompts.repeat_interleave(4, 0))
    assert batch.response_start_idx.tolist() == [4] * 8
    assert batch.attention_mask[:, 4:].all() == (rank == 0)
    for ids, mask, logprobs in zip(
        batch.input_ids, batch.attention_mask.bool(), batch.logprobs, strict=True
    ):
        output = ids[4:][mask[4:]].tolist()
        assert output[-1] == EOS or len(output) == sampling.max_new_tokens
        reply = {"prompt_ids": ids[:4][mask[:4]].tolist(), "output_ids": output}
        expected = oracle.output_logprobs(reply, 0.7)[range(len(output)), output]
        assert logprobs[mask[4:]].tolist() == pytest.approx(expected.tolist(), abs=1e-4)
        assert not ids[4:][~mask[4:]].any() and not logprobs[~mask[4:]].any()
    logprobs = rollout.logprobs(batch, 0.7)
    torch.testing.assert_close(logprobs, batch.logprobs, atol=1e-4, rtol=0)
    trainer.backward(-logprobs.mean())
    trainer.step()
    assert (rollout.logprobs(batch, 0.7) - logprobs).abs().max() > 0.1
    with pytest.raises(sidecar.RequestError, match="max_running_requests"):
        rollout.generate(request, SamplingConfig(1, continuous_batch_size=2))
    rollout.shutdown()


def check_all(rank, tiny, mixture):
    start_deepspeed()
    for check in (check_syncs, check_tensor_parallel, check_gathers, check_rollouts):
        check(rank, tiny)
    check_experts(rank, mixture)


def test_syncs_gathers_and_rollouts(tinies, tmp_path):
    """One start of the ranks serves all, as importing takes longer than any of them."""
    mixture = tinies("qwen3-moe", num_experts=4)  # a shared one may have hooks, which do not pickle
    on_ranks(check_all, tmp_path, tinies("qwen3-tied"), mixture)
