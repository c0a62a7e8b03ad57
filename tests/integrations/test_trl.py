"""TRL's real trainers, in one process."""

import copy
import math
import types
from functools import partial
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import transformers
from transformers.trainer_jit_checkpoint import CheckpointManager

import sidecar
from sidecar.integrations.trl import make_reward_func, make_rollout_func, use_sidecar
from sidecar.speculative.training.folder import SavedHead
from tests.integrations.aborting import abort_next_calls
from tests.integrations.watched import (
    CHATS,
    KINDS,
    QUESTIONS,
    SMALL,
    TEMPERATURE,
    Watch,
    make_tokenizer,
    make_trainer,
    tool_calling,
    trl,
)
from tests.server.threaded import ThreadedServer
from tests.tiny import BOS, EOS, Tiny, state_of

pytestmark = pytest.mark.filterwarnings("ignore:.*(experimental|pin_memory|rollout_func)")

ACCUMULATING = {"gradient_accumulation_steps": 2}


@pytest.fixture
def tokenizer(tmp_path):
    return make_tokenizer(tmp_path / "tokenizer")


@pytest.fixture
def new_trainer(tiny, tokenizer, tmp_path):
    def make(kind="grpo", model=None, **options):
        model = tiny.trained().model if model is None else model
        return make_trainer(kind, model, tokenizer, tmp_path, **options)

    return make


@pytest.fixture
def watch(request):
    def attach(trainer, **arguments):
        engine = use_sidecar(trainer, **SMALL | arguments)
        request.addfinalizer(engine.shutdown)
        watched = Watch(trainer, engine)
        watched.engine = engine
        return watched

    return attach


def test_a_failed_release_does_not_hide_why_a_rollout_failed(new_trainer, watch):
    trainer = new_trainer()
    engine = watch(trainer).engine
    engine.generate = lambda *_, **__: engine.shutdown() or 1 / 0
    with pytest.raises(ZeroDivisionError):
        trainer.train()


def test_a_new_draft_head_learns_as_the_trainer_runs_and_is_in_its_checkpoints(
    new_trainer, watch, start_on_cpu, tiny, monkeypatch, tmp_path
):
    monkeypatch.setattr("sidecar.speculative.training.trainer._FIRST_SECONDS", 0)
    trainer = new_trainer(max_steps=2, max_completion_length=32, save_strategy="steps")
    engine = watch(trainer, speculative_algorithm="EAGLE").engine
    trainer.train()
    assert state_of(engine)["draft_training"]["steps"] > 0

    monkeypatch.setattr("sidecar.speculative.training.trainer._FIRST_SECONDS", math.inf)
    resumed = watch(again := new_trainer(max_steps=3), speculative_algorithm="EAGLE").engine
    again.train(resume_from_checkpoint=True)
    learnt, loaded = (
        SavedHead.read(Path(each.save_draft_head(tmp_path / name)))
        for name, each in (("learnt", engine), ("loaded", resumed))
    )
    torch.testing.assert_close(loaded.tensors, learnt.tensors, rtol=0, atol=0)
    assert loaded.num_steps == learnt.num_steps > 0

    own = start_on_cpu(tiny, speculative_algorithm="EAGLE")
    extras = {"rollout_func": make_rollout_func(own)}
    own.update_draft_weights = update = mock.Mock(wraps=own.update_draft_weights)
    new_trainer(max_steps=3, extras=extras).train(
        resume_from_checkpoint=str(tmp_path / "checkpoint-2")
    )
    assert update.call_args.kwargs == {"training_steps": learnt.num_steps}

    (tmp_path / "checkpoint-2/draft_head/model.safetensors").write_text("cut short")
    watched = watch(again := new_trainer(max_steps=3), speculative_algorithm="EAGLE")
    with pytest.warns(UserWarning, match="checkpoint-2/draft_head is not used"):
        again.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert watched.steps == [2]


def test_a_checkpoint_at_a_signal_has_the_head_in_place_of_an_earlier_runs(
    new_trainer, watch, tmp_path
):
    (folder := tmp_path / "checkpoint-1/draft_head").mkdir(parents=True)
    (folder / "config.json").write_text('{"hidden_size": 1}')
    watch(trainer := new_trainer(max_steps=1), speculative_algorithm="EAGLE")
    trainer.train()
    CheckpointManager(trainer).execute_jit_checkpoint()
    assert SavedHead.read(folder).config["hidden_size"] == trainer.model.config.hidden_size


def test_the_head_of_a_server_that_ends_with_the_trainer_is_in_its_checkpoints(
    new_trainer, tiny, tmp_path
):
    trainer, own = new_trainer(max_steps=1, save_strategy="steps"), tmp_path / "heads"
    arguments = {"speculative_algorithm": "EAGLE", "disable_adaptive_speculation": True, **SMALL}
    with sidecar.Runtime(tiny.path, device="cpu", draft_head_dir=str(own), **arguments) as server:
        use_sidecar(trainer, server)
        trainer.train()
        assert not [*own.iterdir()]
        saved = SavedHead.read(folder := tmp_path / "checkpoint-1/draft_head")
        halved = {name: each / 2 for name, each in saved.tensors.items()}
        SavedHead(saved.config, halved, 7).write(str(folder))
        trainer.train(resume_from_checkpoint=True)
        loaded = SavedHead.read(Path(server.save_draft_head("loaded")))
    torch.testing.assert_close(loaded.tensors, halved, rtol=0, atol=0)
    assert loaded.num_steps == 7
    assert 1 <= trainer.state.log_history[0]["sidecar/spec_accept_length"] <= 4


def test_grpo_trains_against_two_servers(new_trainer, tiny):
    trainer = new_trainer(max_steps=4)
    before = copy.deepcopy(trainer.model.lm_head.weight)
    start = partial(ThreadedServer, tiny.path, device="cpu", **SMALL)
    with start() as one, start() as two, sidecar.Router([one.url, two.url]) as router:
        watched = Watch(trainer, use_sidecar(trainer, router, verify_every=1))
        trainer.train()
        for server in (one, two):
            assert server.get_server_info()["weight_version"] == "3"
            assert state_of(server)["totals"]["completion_tokens"]
    assert watched.steps == watched.sync_steps == [0, 1, 2, 3]
    assert (trainer.model.lm_head.weight != before).any()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("prompts", [QUESTIONS, CHATS], ids=["plain", "chat"])
def test_every_rollout_is_on_policy(new_trainer, watch, tokenizer, kind, prompts):
    trainer = new_trainer(kind, prompts=prompts)
    watched, states = watch(trainer), []
    trainer.model.model.norm.weight.register_hook(lambda _: states.append(state_of(watched.engine)))
    trainer.train()
    assert watched.steps == watched.sync_steps == [0, 1, 2]
    assert {tuple(each["released_tags"]) for each in states} == {
        ("weights", "kv_cache", "cuda_graph")
    }

    if prompts is CHATS:
        expected = tokenizer.apply_chat_template(CHATS, add_generation_prompt=True)["input_ids"]
    else:  # as each trainer tokenizes for its own generation
        expected = tokenizer(QUESTIONS, add_special_tokens=kind != "online-dpo")["input_ids"]
    for reply in (reply for _, replies in watched.rollouts for reply in replies):
        assert reply["prompt_ids"] in expected and reply["prompt_ids"].count(BOS) <= 1
    for logs in trainer.state.log_history[:3]:
        assert 0 < logs["sidecar/logprob_gap"] < 1e-4
        assert logs["sidecar/cache_hit_rate"] >= 0.5
        assert logs["sidecar/tokens_per_second"] > 0 < logs["sidecar/sync_seconds"]
        if kind == "grpo":
            assert 0 < logs["sampling/sampling_logp_difference/max"] < 1e-4


@pytest.mark.parametrize("family", ["qwen3-moe", "qwen3.5-moe"])
def test_a_mixture_of_experts_stays_on_policy(new_trainer, watch, tinies, family):
    trainer = new_trainer(model=tinies(family).trained().model, max_steps=2)
    experts = trainer.model.model.layers[0].mlp.experts.down_proj
    watched, before = watch(trainer, verify_every=1), experts.clone()
    trainer.train()
    assert watched.steps == watched.sync_steps == [0, 1] and (experts != before).any()


@pytest.mark.parametrize("kind", KINDS)
def test_the_check_fails_when_the_sync_is_off(new_trainer, kind, monkeypatch):
    for is_watched, error, cause in [
        (True, AssertionError, "from the trainer"),
        (False, sidecar.EngineStateError, "at step 2, the engine sampled from other weights"),
    ]:
        trainer = new_trainer(kind)
        with use_sidecar(
            trainer, verify_every=2, enable_weights_cpu_backup=True, **SMALL
        ) as engine:
            engine.resume_memory_occupation()
            engine.update_weights_from_model(trainer.model)
            monkeypatch.setattr(engine, "update_weights_from_model", lambda *_, **__: None)
            if is_watched:
                Watch(trainer, engine)
            with pytest.raises(error, match=cause):
                trainer.train()


def test_online_dpo_gets_the_batch_that_its_own_generation_would_give(new_trainer, watch):
    greedy = {"generation_kwargs": {"top_k": 1}, "max_new_tokens": 40}
    trainer = new_trainer("online-dpo", **greedy)
    trainer.eos_token_ids += list(range(20))
    expected = trainer._generate(trainer.model, CHATS[::3])
    trainer.generation_kwargs["eos_token_id"] = trainer.eos_token_ids
    watch(trainer)
    batch = trainer._generate(trainer.model, CHATS[::3])
    width = batch[2].shape[1]
    assert not batch[3].all() and not expected[3][:, width:].any()
    for ours, theirs in zip(batch[:4], expected[:4], strict=True):
        assert torch.equal(ours, theirs[:, : ours.shape[1]])


@pytest.mark.parametrize(
    ("kind", "settings", "steps", "syncs"),
    [
        ("grpo", ACCUMULATING, [0, 1, 2], [0, 1, 2]),
        ("grpo", ACCUMULATING | {"steps_per_generation": 1}, [0, 0, 1, 1, 2, 2], [0, 1, 2]),
        ("grpo", {"num_iterations": 2}, [0, 2], [0, 2]),
        ("online-dpo", ACCUMULATING, [0, 0, 1, 1, 2, 2], [0, 1, 2]),
        ("rloo", {"eval_strategy": "steps", "eval_steps": 3}, [0, 1, 2, 3, 3], [0, 1, 2, 3]),
    ],
)
def test_one_sync_a_step_under_accumulation_reuse_and_evaluation(
    new_trainer, watch, kind, settings, steps, syncs
):
    trainer = new_trainer(kind, **settings)
    watched = watch(trainer)
    trainer.train()
    assert (watched.steps, watched.sync_steps) == (steps, syncs)
    assert "weights" in state_of(watched.engine)["released_tags"]
    has_eval_logs = any("eval_sidecar/logprob_gap" in logs for logs in trainer.state.log_history)
    assert has_eval_logs == ("eval_steps" in settings)


def test_weights_that_change_between_evaluations_are_synced(new_trainer, watch, tiny):
    trainer = new_trainer()
    watched = watch(trainer)
    for seed in (2, 3):
        trainer.model.load_state_dict(tiny.trained(seed).model.state_dict())
        trainer.evaluate()
    assert watched.sync_steps == [0, 0]


def test_a_callback_that_evaluates_after_a_step_gets_the_new_weights(new_trainer, watch):
    class Evaluating(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            trainer.evaluate()

    trainer = new_trainer(steps_per_generation=1, max_steps=1, **ACCUMULATING)
    trainer.add_callback(Evaluating())
    watched = watch(trainer)
    trainer.train()
    assert watched.sync_steps == [0, 1]
    keys = {key for logs in trainer.state.log_history for key in logs}
    assert {"sidecar/logprob_gap", "eval_sidecar/logprob_gap"} <= keys


def test_a_rollout_func_of_the_users_own_finds_the_engine_awake(new_trainer, watch):
    def rollout(prompts, _):
        replies = watched.engine.generate(prompts, {"temperature": 0.7}, return_logprob=True)
        keys = {"prompt_ids": "prompt_ids", "completion_ids": "output_ids"}
        return {"logprobs": None} | {
            to: [each[key] for each in replies] for to, key in keys.items()
        }

    trainer = new_trainer(extras={"rollout_func": rollout})
    watched = watch(trainer)
    with pytest.raises(sidecar.ConfigError, match="gave no logprobs"):
        trainer.train()
    assert watched.steps == [0]


def test_a_resumed_run_samples_what_the_first_did(new_trainer, watch, tmp_path):
    runs = []
    for checkpoint in (None, str(tmp_path / "checkpoint-2")):
        trainer = new_trainer(save_strategy="steps", save_steps=2, max_steps=4)
        runs.append(watch(trainer))
        trainer.train(resume_from_checkpoint=checkpoint)
    assert runs[1].steps == [2, 3] and runs[1].outputs == runs[0].outputs[2:]


@pytest.mark.parametrize("saved", [None, ["lm_head"]], ids=["lora", "with-an-untied-head"])
@pytest.mark.filterwarnings("ignore:.*tie")
def test_peft_on_a_tied_model_with_resized_embeddings(new_trainer, watch, tinies, tokenizer, saved):
    model = tinies("qwen3-tied").trained().model
    tokenizer.add_tokens([f"number {7**power}" for power in range(8)])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    lora = peft.LoraConfig(target_modules=["q_proj", "up_proj"], modules_to_save=saved)
    trainer = new_trainer(model=model, extras={"peft_config": lora}, beta=0.1)
    watched = watch(trainer)
    trainer.train()
    assert watched.steps == [0, 1, 2]
    assert (
        max(max(reply["prompt_ids"]) for _, replies in watched.rollouts for reply in replies) > 263
    )
    assert len(watched.engine.get_tokenizer()) == len(tokenizer) == 267


@pytest.mark.filterwarnings("ignore:.*does not correct")
def test_tool_calling_turns(new_trainer, watch, tinies, tokenizer):
    calls = []
    _, settings = tool_calling(tokenizer, calls)
    model = tinies("llama", max_position_embeddings=2048).trained().model
    trainer = new_trainer(model=model, prompts=CHATS, max_steps=2, **settings)
    watched = watch(trainer)
    trainer.train()
    assert calls and watched.steps == [0, 0, 1, 1] and watched.sync_steps == [0, 1]
    (_, firsts), (_, seconds) = watched.rollouts[:2]
    for first, second in zip(firsts, seconds, strict=True):
        turn = first["prompt_ids"] + first["output_ids"]
        assert second["prompt_ids"][: len(turn)] == turn
        assert second["meta_info"]["cached_tokens"] > len(turn) - 16
    assert trainer.state.log_history[0]["sampling/sampling_logp_difference/max"] < 1e-4


@pytest.mark.parametrize("kind", KINDS)
def test_an_abort_changes_nothing_that_is_trained(new_trainer, kind):
    weights = []
    for count in (0, 2):
        trainer = new_trainer(kind, max_steps=1)
        with use_sidecar(trainer, **SMALL) as engine:
            ended = abort_next_calls(engine, count)
            trainer.train()
        assert len(ended) == count and all(ended)
        weights.append(trainer.model.state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_a_sample_that_is_always_aborted_ends_the_training(new_trainer):
    trainer = new_trainer()
    with use_sidecar(trainer, **SMALL) as engine:
        abort_next_calls(engine, 99)
        with pytest.raises(sidecar.EngineStateError, match="each attempt.*abort_request"):
            trainer.train()


@pytest.mark.parametrize("way", ["grpo", "rloo", "rollout_func"])
def test_templated_text_has_one_bos_for_engine_and_trainer(new_trainer, watch, cpu_engine, way):
    options = {"prompts": [f"<s>{question}" for question in QUESTIONS], "max_steps": 1}
    if way == "rollout_func":
        trainer = new_trainer(extras={"rollout_func": make_rollout_func(cpu_engine)}, **options)
        watched = Watch(trainer, cpu_engine)
    else:
        watched = watch(trainer := new_trainer(way, **options))
    batches, compute_loss = [], trainer.compute_loss

    def noting_loss(model, inputs, **options):
        batches.append(inputs)
        return compute_loss(model, inputs, **options)

    trainer.compute_loss = noting_loss
    trainer.train()
    pairs = zip(batches[0]["prompt_ids"], batches[0]["prompt_mask"], strict=True)
    trained = sorted(ids[mask.bool()].tolist() for ids, mask in pairs)
    assert trained == sorted(reply["prompt_ids"] for reply in watched.rollouts[0][1])
    assert all(ids[0] == BOS and ids.count(BOS) == 1 for ids in trained)


@pytest.mark.filterwarnings("error:.*importance ratio")
def test_with_top_k_the_trainer_computes_the_distribution_that_was_sampled(new_trainer):
    kwargs = {"suppress_tokens": [*range(100)], "min_tokens": 2}
    trainer = new_trainer(top_k=3, top_p=0.99, generation_kwargs=kwargs, max_steps=2)
    with use_sidecar(trainer, **SMALL) as engine:
        generate, checked = engine.generate, []

        def checked_generate(*arguments, **options):
            for reply in (replies := generate(*arguments, **options)):
                whole = Tiny(trainer.model, None).output_logprobs(reply, TEMPERATURE)
                whole[:, :100] = whole[:2, EOS] = -math.inf
                for row, (logprob, token, _) in zip(
                    whole, reply["meta_info"]["output_token_logprobs"], strict=True
                ):
                    best = row.topk(3).values
                    shares = best.softmax(0)
                    kept = best[shares.cumsum(0) - shares < 0.99]
                    assert logprob == pytest.approx(float(row[token] - kept.logsumexp(0)), abs=1e-4)
                    checked.append(token)
            return replies

        engine.generate = checked_generate
        trainer.train()
    assert checked
    for logs in trainer.state.log_history[:2]:
        assert logs["sampling/sampling_logp_difference/max"] < 1e-4
        assert logs["sidecar/logprob_gap"] < 1e-4


def test_generation_settings_take_effect(new_trainer, watch):
    allowed = [EOS, 3, 4, 5]
    kwargs = {
        "suppress_tokens": [token for token in range(264) if token not in allowed],
        "stop_token_ids": [3], "min_tokens": 2, "max_tokens": 9,
    }  # fmt: skip
    trainer = new_trainer(generation_kwargs=kwargs, vllm_max_model_length=99)
    with pytest.warns(UserWarning, match="logit_bias, min_new_tokens.*does not correct"):
        watched = watch(trainer)
    trainer.train()
    assert watched.engine.get_server_info()["context_length"] == 99
    for output in (output for outputs in watched.outputs for output in outputs):
        assert len(output) > 2 and {*output[:-1]} <= {4, 5}
        assert output[-1] in (EOS, 3) or len(output) == 9


@pytest.mark.parametrize(
    ("settings", "arguments", "cause"),
    [
        ({"generation_kwargs": {"num_beams": 2}}, {}, "num_beams=2"),
        ({"generation_kwargs": {"do_sample": False}}, {}, "do_sample=False"),
        ({"generation_kwargs": {"temperature": 1.5}}, {}, "changes the temperature"),
        ({"generation_kwargs": {"top_pp": 0.5}}, {}, "did you mean 'top_p'"),
        ({"vllm_tensor_parallel_size": 3}, {}, "tp_size=3"),
        ({"vllm_mode": "server"}, {}, "vllm_mode='server'"),
        ({"vllm_structured_outputs_regex": "a+"}, {}, "needs each draw's set"),
        ({"generation_kwargs": {"structured_outputs": {"choice": []}}}, {}, "not a dict with one"),
        ({}, {"teacher": object()}, "would not ask teacher"),
        ({"cache_implementation": "static"}, {}, "cache_implementation"),
        ({}, {"enable_fp32_lm_head": True}, "needs enable_fp32_lm_head=False"),
        ({"loss_type": "vespo"}, {}, "token_truncate"),
        ({"top_p": 2.0}, {}, "top_p=2.0"),
        ({}, {"verify_every": -1}, "verify_every"),
        ({}, {"max_total_token": 1}, "did you mean 'max_total_tokens'"),
    ],
)
def test_what_cannot_be_honoured_is_refused(new_trainer, watch, settings, arguments, cause):
    trainer = new_trainer(**settings)
    with pytest.raises(sidecar.ConfigError, match=cause):
        watch(trainer, **arguments)
    assert not trainer.use_vllm


def test_a_trainer_with_tensor_parallelism_is_refused(new_trainer, watch, monkeypatch):
    trainer = new_trainer()
    split = types.SimpleNamespace(tp_size=2)
    monkeypatch.setattr(type(trainer.accelerator), "parallelism_config", split)
    with pytest.raises(sidecar.ConfigError, match="need the same samples"):
        watch(trainer)


def test_a_head_in_fp32_and_a_second_call(new_trainer, watch, cpu_engine):
    trainer = new_trainer(cast_lm_head_to_fp32=True)
    with pytest.raises(sidecar.ConfigError, match="would have no effect"):
        use_sidecar(trainer, cpu_engine, dtype="float32")
    watched = watch(trainer)
    with pytest.raises(sidecar.ConfigError, match="already"):
        watch(trainer)
    trainer.train()
    assert watched.steps == [0, 1, 2]


def test_a_16_bit_engine_follows_a_head_in_fp32(new_trainer):
    trainer = new_trainer(cast_lm_head_to_fp32=True, bf16=True)
    with use_sidecar(trainer, dtype="bfloat16", **SMALL) as engine:
        trainer.train()
        engine.resume_memory_occupation()
        engine.update_weights_from_model(trainer.model)
        for name, dtype in (
            ("lm_head", torch.float32),
            ("model.layers.0.mlp.up_proj", torch.bfloat16),
        ):
            weight = trainer.model.get_submodule(name).weight.to(dtype)
            assert engine.get_weights_by_name(f"{name}.weight", 300) == weight.tolist()


def test_hooks_that_have_moved_name_the_supported_versions(new_trainer, watch, monkeypatch):
    with pytest.raises(sidecar.ConfigError, match="expected one of TRL's"):
        use_sidecar(object())
    trainer = new_trainer()
    with monkeypatch.context() as patch:
        patch.setattr(trl.GRPOTrainer, "_generate", lambda self, prompts, new: None)
        with pytest.raises(sidecar.ConfigError, match="have moved.*known for trl>="):
            watch(trainer)
    watch(trainer)
    trainer._generate_single_turn = lambda prompts, *_: ([[1]] * len(prompts), None, None)
    with pytest.raises(sidecar.ConfigError, match="without calling vllm_generation"):
        trainer.train()


@pytest.mark.parametrize(("prompts", "is_corrected"), [(QUESTIONS, False), (CHATS, True)])
def test_a_rollout_func_does_what_use_sidecar_does(
    new_trainer, watch, cpu_engine, prompts, is_corrected
):
    settings = {"prompts": prompts, "vllm_importance_sampling_correction": is_corrected}
    hooked = new_trainer(**settings)
    expected = watch(hooked)
    hooked.train()
    trainer = new_trainer(extras={"rollout_func": make_rollout_func(cpu_engine)}, **settings)
    watched = Watch(trainer, cpu_engine)
    trainer.train()
    assert watched.outputs == expected.outputs and watched.sync_steps == [0, 1, 2]
    logs = trainer.state.log_history[0]
    assert ("sampling/sampling_logp_difference/max" in logs) == is_corrected
    assert logs["sidecar/logprob_gap"] < 1e-4


@pytest.mark.parametrize(
    ("kind", "prompts"),
    [("grpo", QUESTIONS), ("grpo", CHATS), ("rloo", CHATS)],
    ids=["plain", "chat", "rloo-chat"],
)
def test_a_reward_func_gives_what_trl_gets_from_the_model(
    new_trainer, watch, start_on_cpu, tinies, tokenizer, tmp_path, kind, prompts
):
    judge = tinies(
        "qwen3", auto_class=transformers.AutoModelForSequenceClassification, num_labels=1
    )
    tokenizer.chat_template = "{{ tone }}" + tokenizer.chat_template
    if kind == "rloo":  # so TRL pads with the EOS, in which each text ends
        tokenizer.pad_token = None
    tokenizer.save_pretrained(tmp_path / "judge")
    function = make_reward_func(start_on_cpu(judge, tokenizer_path=tmp_path / "judge"), name="ours")
    extras = {
        "reward_funcs": [function, copy.deepcopy(judge.model)],
        "reward_processing_classes": [None, tokenizer],
    }
    trainer = new_trainer(
        kind,
        prompts=prompts,
        extras=extras,
        max_steps=1,
        chat_template_kwargs={"tone": "Be brief."},
    )
    watch(trainer)
    trainer.train()
    ours, theirs = (list(rewards) for rewards in trainer._logs["rewards"].values())
    assert ours == pytest.approx(theirs, abs=1e-4)
    assert math.isfinite(trainer.state.log_history[0]["rewards/ours/mean"])
