"""TRL's trainers on two gloo ranks, with an engine on each, or one engine or server for both."""

import copy
import os
from functools import partial
from unittest import mock

import pytest
from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState

import sidecar
from sidecar.integrations.trl import use_sidecar
from tests.integrations.sharded import from_all_ranks, plain_copy, start_deepspeed
from tests.integrations.test_trl_distillation import make_distiller
from tests.integrations.watched import (
    KINDS,
    QUESTIONS,
    Watch,
    make_tokenizer,
    make_trainer,
    tool_calling,
)
from tests.ranks import on_ranks
from tests.server.threaded import ThreadedServer

SPLIT = "one engine over both ranks"
EXACT = "an engine on each rank, whose forward pass the trainer takes"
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
        yield strategy, "grpo", EXACT
        if strategy in SHARING_A_SERVER:
            yield strategy, "grpo", url
        if strategy in ("fsdp2", "zero3"):
            yield strategy, "grpo", SPLIT


def train_with_tools_on_one_rank(rank, tiny, folder):
    """The rank without tool calls must still join the engine's second turn."""
    tokenizer, settings = tool_calling(make_tokenizer(folder / f"tools-{rank}"))
    if rank:
        settings["generation_kwargs"] = {"max_tokens": 1, "logit_bias": {5: 100}}
    model, chats = copy.deepcopy(tiny.model), [[{"role": "user", "content": "Go."}]] * 8
    trainer = make_trainer("grpo", model, tokenizer, folder, chats, max_steps=1, **settings)
    with use_sidecar(trainer, tp_size=2, max_total_tokens=8192) as engine:
        generate = engine.generate = mock.Mock(wraps=engine.generate)
        trainer.train()
    assert [len(call.args[2]) for call in generate.call_args_list] == [4, 1 if rank else 4]
    assert trainer.state.log_history[0]["sampling/sampling_logp_difference/max"] < 1e-4


def checkpoint_a_head(rank, tiny, folder, tp_size):
    """A rank that asked alone would wait for the rest of its engine."""
    model, tokenizer = copy.deepcopy(tiny.model), make_tokenizer(folder / f"words-{rank}")
    trainer = make_trainer("grpo", model, tokenizer, folder, max_steps=1, save_strategy="steps")
    arguments = {"speculative_algorithm": "EAGLE", "max_total_tokens": 2048}
    with use_sidecar(trainer, tp_size=tp_size, **arguments) as engine:
        trainer.train()
        trainer.accelerator.wait_for_everyone()
        update = engine.update_draft_weights = mock.Mock(wraps=engine.update_draft_weights)
        trainer.train(resume_from_checkpoint=True)
    update.assert_called_once()


def train_each(rank, tiny, roomy, folder, strategies, url):
    if "ddp" in strategies:
        train_with_tools_on_one_rank(rank, roomy, folder)
        for tp_size in (1, 2):
            checkpoint_a_head(rank, tiny, folder / f"head-{tp_size}", tp_size)
    tokenizer = make_tokenizer(folder / f"tokenizer-{rank}")
    for strategy, kind, server in cases(strategies, url):
        AcceleratorState._reset_state(reset_partial_state=True)
        model, prompts = copy.deepcopy(tiny.model), QUESTIONS[:1] * 16
        settings = settings_for(strategy)
        if server == EXACT:  # with an old pass in two parts
            settings |= {"steps_per_generation": 2, "max_steps": 4}
        trainer = make_trainer(kind, model, tokenizer, folder, prompts, **settings)
        arguments = {"max_total_tokens": 2048, "tp_size": 2 if server == SPLIT else 1}
        if is_shared := server == url:
            arguments = {"engine": sidecar.Client(url)}
        with use_sidecar(trainer, exact=server == EXACT, verify_every=1, **arguments) as engine:
            watched = Watch(trainer, engine, partial(plain_copy, model, tiny.model))
            trainer.train()
        assert watched.steps == ([0, 2] if server == EXACT else [0, 1, 2]), (strategy, kind)
        assert watched.sync_steps == ([] if is_shared and rank else watched.steps)
        assert ("_get_per_token_logps_and_entropies" in vars(trainer)) == (server == EXACT)
        assert trainer.state.log_history[2]["sidecar/logprob_gap"] < 1e-4
        ours, theirs = from_all_ranks(watched.outputs)
        assert ours != theirs, "both ranks drew the same samples of one prompt"

        weight = model.model.embed_tokens.weight
        assert hasattr(weight, "full_tensor") == (strategy == "fsdp2")
        assert hasattr(weight, "ds_id") == (strategy == "zero3")
        wrapper = {"dd": "DistributedDataParallel", "fs": "FSDP", "ze": "DeepSpeedEngine"}
        assert wrapper[strategy[:2]] in type(trainer.model_wrapped).__name__
        assert (plain_copy(model, tiny.model).lm_head.weight != tiny.model.lm_head.weight).any()
    if "zero3" in strategies:  # the last, whose settings still hold
        AcceleratorState._reset_state(reset_partial_state=True)
        model, settings = copy.deepcopy(tiny.model), settings_for("zero3")
        trainer = make_distiller(
            model, tiny.path, tokenizer, folder, "Distillation", gradient_accumulation_steps=1,
            **settings,
        )  # fmt: skip
        with use_sidecar(trainer, max_total_tokens=2048) as engine:
            watched = Watch(trainer, engine, partial(plain_copy, model, tiny.model))
            trainer.train()
        assert watched.steps == [0, 1]


@pytest.mark.parametrize(
    "strategies", [["ddp", "fsdp2"], ["zero1", "zero2", "zero3"]], ids="-".join
)
def test_every_rollout_is_on_policy_on_every_rank(tiny, tinies, tmp_path, strategies):
    if "zero1" in strategies:
        pytest.importorskip("deepspeed")
    with ThreadedServer(tiny.path, device="cpu", max_total_tokens=2048) as server:
        roomy = tinies("llama", max_position_embeddings=2048)
        on_ranks(train_each, tmp_path, tiny, roomy, tmp_path, strategies, server.url)
