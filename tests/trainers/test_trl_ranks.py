"""TRL's trainers on two gloo ranks, with an engine on each, or one server for both."""

import copy
import os
from functools import partial

import pytest
from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState

import sidecar
from sidecar.integrations.trl import use_sidecar
from tests.ranks import on_ranks
from tests.server.threaded import ThreadedServer
from tests.trainers.sharded import from_all_ranks, plain_copy, start_deepspeed
from tests.trainers.watched import KINDS, QUESTIONS, Watch, make_tokenizer, make_trainer

SHARING_A_SERVER = ("ddp", "fsdp2", "zero3")


def settings_for(strategy):
    """accelerate shards only on accelerators, so it is told that these CPU ranks are some."""
    if strategy == "ddp":
        return {}
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    kind = DistributedType.MULTI_GPU if strategy == "fsdp2" else DistributedType.MULTI_CPU
    PartialState._prepare_backend = lambda *_: ("gloo", kind)
    if strategy == "fsdp2":
        return {"use_cpu": False, "fsdp": True, "fsdp_config": {"version": 2}}
    start_deepspeed()
    zero = {"stage": int(strategy[-1]), "stage3_param_persistence_threshold": 100}
    config = {"zero_optimization": zero, "train_micro_batch_size_per_gpu": "auto"}
    return {"use_cpu": False, "deepspeed": config}


def cases(strategies, url):
    """Strategy by strategy, since accelerate keeps each one's settings in the environment."""
    for strategy in strategies:
        yield from ((strategy, kind, None) for kind in KINDS)
        if strategy in SHARING_A_SERVER:
            yield strategy, "grpo", url


def train_each(rank, tiny, folder, strategies, url):
    tokenizer = make_tokenizer(folder / f"tokenizer-{rank}")
    for strategy, kind, server in cases(strategies, url):
        AcceleratorState._reset_state(reset_partial_state=True)
        model, prompts = copy.deepcopy(tiny.model), QUESTIONS[:1] * 16
        trainer = make_trainer(kind, model, tokenizer, folder, prompts, **settings_for(strategy))
        arguments = {"engine": sidecar.Client(server)} if server else {"max_total_tokens": 2048}
        with use_sidecar(trainer, verify_every=1, **arguments) as engine:
            watched = Watch(trainer, engine, partial(plain_copy, model, tiny.model))
            trainer.train()
        assert watched.steps == [0, 1, 2], (strategy, kind)
        assert watched.sync_steps == ([] if server and rank else [0, 1, 2])
        assert trainer.state.log_history[2]["sidecar/logprob_gap"] < 1e-4
        ours, theirs = from_all_ranks(watched.outputs)
        assert ours != theirs, "both ranks drew the same samples of one prompt"

        weight = model.model.embed_tokens.weight
        assert hasattr(weight, "full_tensor") == (strategy == "fsdp2")
        assert hasattr(weight, "ds_id") == (strategy == "zero3")
        wrapper = {"dd": "DistributedDataParallel", "fs": "FSDP", "ze": "DeepSpeedEngine"}
        assert wrapper[strategy[:2]] in type(trainer.model_wrapped).__name__
        assert (plain_copy(model, tiny.model).lm_head.weight != tiny.model.lm_head.weight).any()


@pytest.mark.parametrize(
    "strategies", [["ddp", "fsdp2"], ["zero1", "zero2", "zero3"]], ids="-".join
)
def test_every_rollout_is_on_policy_on_every_rank(tiny, tmp_path, strategies):
    if "zero1" in strategies:
        pytest.importorskip("deepspeed")
    with ThreadedServer(tiny.path, device="cpu", max_total_tokens=2048) as server:
        on_ranks(train_each, tmp_path, tiny, tmp_path, strategies, server.url)
