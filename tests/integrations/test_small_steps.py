"""Real trainers take one small step, and a bf16 engine moves as they do."""

import copy
import importlib.util

import peft
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import sidecar
from tests.integrations.sharded import start_deepspeed
from tests.integrations.watched import make_tokenizer, make_trainer
from tests.ranks import on_ranks
from tests.small_steps import (
    LORA,
    assert_moved_alike,
    engine_logprob,
    make_published,
    mean_logprob,
    step,
    with_new_adapter,
)

SMALL = {"device": "cpu", "dtype": "bfloat16", "max_total_tokens": 1024, "max_running_requests": 4}


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    return make_published(tmp_path_factory.mktemp("published"))


@pytest.mark.parametrize(
    ("kind", "rate"), [("fp32", 1e-6), ("autocast", 1e-5), ("lora", 2e-6), ("autocast-lora", 5e-6)]
)
@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_trl(published, tmp_path, kind, rate):
    from accelerate.state import AcceleratorState

    from sidecar.integrations.trl import use_sidecar

    extras = {"peft_config": peft.LoraConfig(**LORA)} if "lora" in kind else {}
    trainer = make_trainer(
        "grpo", copy.deepcopy(published.model), make_tokenizer(tmp_path), tmp_path, extras=extras,
        learning_rate=rate, max_steps=2, bf16="autocast" in kind,
    )  # fmt: skip
    # The step's gradient is that of the measured tokens, so that it stands out from bf16's noise.
    trainer.compute_loss = lambda model, *_, **__: -mean_logprob(model)
    engines, trainers = [], []
    with use_sidecar(trainer, **SMALL) as engine:
        generate = engine.generate

        @torch.no_grad()
        def measuring(*arguments, **options):
            engines.append(engine_logprob(engine))
            trainers.append(mean_logprob(trainer.model).item())
            return generate(*arguments, **options)

        engine.generate = measuring
        trainer.train()
    AcceleratorState._reset_state(True)
    assert_moved_alike(engines[1] - engines[0], trainers[1] - trainers[0])


def check_fsdp(published):
    for model, dtype, rate in [
        (copy.deepcopy(published.model), None, 1e-6),
        (copy.deepcopy(published.model), torch.bfloat16, 1e-5),
        (with_new_adapter(copy.deepcopy(published.model)), torch.bfloat16, 2e-5),
    ]:
        fully_shard(
            model,
            mesh=init_device_mesh("cpu", (2,)),
            mp_policy=MixedPrecisionPolicy(dtype),
        )
        move = step(model, rate)  # before the engine has seen any pass
        with sidecar.Engine(published.path, process_group=dist.group.WORLD, **SMALL) as engine:
            before = engine_logprob(engine)
            engine.update_weights_from_model(model)
            assert_moved_alike(engine_logprob(engine) - before, move)
            assert engine.verify_weights(model) == []


def check_deepspeed(published):
    from sidecar.integrations.deepspeed import sync_weights

    for stage, precision, rate in [
        (3, {}, 1e-6),
        (2, {"bf16": {"enabled": True}}, 1e-5),
        (2, {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}, 1e-5),
    ]:
        model = copy.deepcopy(published.model)
        config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": stage}}
        trainer = start_deepspeed().initialize(
            model=model, optimizer=torch.optim.Adam(model.parameters(), rate),
            config=config | precision,
        )[0]  # fmt: skip
        trainer.backward(loss := -mean_logprob(trainer))
        trainer.step()
        with sidecar.Engine(published.path, **SMALL) as engine, torch.no_grad():
            before = engine_logprob(engine)
            sync_weights(engine, trainer)
            move = mean_logprob(trainer) + loss
            assert_moved_alike(engine_logprob(engine) - before, move.item())


def check_ranks(rank, published):
    check_fsdp(published)
    if importlib.util.find_spec("deepspeed"):
        start_deepspeed()
        check_deepspeed(published)


def test_fsdp_with_tensor_parallelism_and_deepspeed(published, tmp_path):
    on_ranks(check_ranks, tmp_path, published)


def test_a_broadcast(published):
    model = copy.deepcopy(published.model)
    with (
        sidecar.Engine(published.path, trainer_dtype="float32", **SMALL) as engine,
        sidecar.Broadcaster(engine, backend="gloo") as sender,
    ):
        before, move = engine_logprob(engine), step(model, 1e-6)
        sender.send(model.state_dict())
        assert_moved_alike(engine_logprob(engine) - before, move)
