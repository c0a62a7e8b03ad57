"""Truncated and structured sampling in `GRPOTrainer`, and TRL's command."""

import copy
import json
import re

import pytest
import torch
import transformers

import sidecar
from sidecar.integrations.trl import use_sidecar
from sidecar.integrations.trl.__main__ import main
from tests.integrations.watched import (
    CHATS,
    QUESTIONS,
    SMALL,
    TEMPERATURE,
    Watch,
    make_tokenizer,
    make_trainer,
    tool_calling,
    trl,
)
from tests.tiny import Tiny

pytestmark = pytest.mark.filterwarnings("ignore:.*(experimental|pin_memory)")


@pytest.fixture
def tokenizer(tmp_path):
    return make_tokenizer(tmp_path / "tokenizer")


def nucleus_loss(model, batch, top_p):
    """The policy gradient's loss under top-p, by transformers' own warper."""
    total, keys = (
        0,
        ("prompt_ids", "prompt_mask", "completion_ids", "completion_mask", "advantages"),
    )
    for prompt, shown, output, kept, advantage in zip(*map(batch.get, keys), strict=True):
        prompt, output = prompt[shown.bool()], output[kept.bool()]
        logits = model(torch.cat([prompt, output])[None]).logits[0, len(prompt) - 1 : -1]
        logprobs = transformers.TopPLogitsWarper(top_p)(None, logits / TEMPERATURE).log_softmax(1)
        total -= advantage * logprobs[range(len(output)), output].sum()
    return total / batch["completion_mask"].sum()


@pytest.mark.filterwarnings("error:.*importance ratio")
@pytest.mark.parametrize("exact", [True, False])
def test_with_top_p_the_gradient_is_that_of_the_distribution_that_was_sampled(
    tiny, tokenizer, tmp_path, exact, caplog
):
    settings = {"top_p": 0.6, "max_steps": 1, "max_grad_norm": 0, "optim": "sgd"}
    trainer = make_trainer("grpo", tiny.trained().model, tokenizer, tmp_path, **settings)
    batches, compute_loss, plain = [], trainer.compute_loss, tiny.trained().model
    trainer.compute_loss = lambda m, x, **rest: batches.append(x) or compute_loss(m, x, **rest)
    with use_sidecar(trainer, exact=exact, **SMALL):
        trainer.train()
    assert "keeps TRL's forward pass" not in caplog.text
    assert batches[0]["sampling_mask"].shape[2] == 2  # not the largest set's size
    nucleus_loss(plain, batches[0], 0.6).backward()
    for name in ("lm_head.weight", "model.norm.weight"):
        before, after = plain.get_parameter(name), trainer.model.get_parameter(name)
        assert before.grad.abs().max() > 1e-3
        assert ((before - after) / 0.02 - before.grad).abs().max() < 1e-4


def test_the_sets_outlast_an_evaluation_between_two_uses_of_a_rollout(tiny, tokenizer, tmp_path):
    trainer = make_trainer(
        "grpo", tiny.trained().model, tokenizer, tmp_path, min_p=0.2, num_iterations=2, max_steps=2,
        learning_rate=0.0, eval_strategy="steps", eval_steps=1, gradient_accumulation_steps=2,
    )  # fmt: skip
    score, gaps = trainer._compute_loss, []

    def noting(model, inputs):
        ids, mask = (
            torch.cat([inputs[f"prompt_{each}"], inputs[f"completion_{each}"]], 1)
            for each in ("ids", "mask")
        )
        logprobs = trainer._get_per_token_logps_and_entropies(
            model, ids, mask, inputs["completion_ids"].shape[1],
            sampling_mask=inputs["sampling_mask"],
        )[0]  # fmt: skip
        gaps.append((logprobs - inputs["sampling_per_token_logps"])[inputs["completion_mask"] > 0])
        return score(model, inputs)

    with use_sidecar(trainer, **SMALL):
        trainer._compute_loss = noting
        trainer.train()
    assert len(gaps) > 4 and torch.cat(gaps).abs().max() < 1e-4


@pytest.mark.filterwarnings("ignore:.*does not correct")
@pytest.mark.parametrize("exact", [True, False])
def test_sets_across_tool_calling_turns(tinies, tokenizer, tmp_path, exact):
    _, settings = tool_calling(tokenizer, calls := [])
    model = tinies("llama", max_position_embeddings=2048).trained().model
    trainer = make_trainer(
        "grpo", model, tokenizer, tmp_path, CHATS, max_steps=1, top_p=0.9, **settings
    )
    with use_sidecar(trainer, exact=exact, **SMALL):
        trainer.train()
    logs = trainer.state.log_history[0]
    assert calls and logs["sampling/sampling_logp_difference/max"] < 1e-4


@pytest.mark.parametrize("exact", [True, False])
def test_a_loss_that_leaves_the_sets_out_is_refused(tiny, tokenizer, tmp_path, exact):
    trainer = make_trainer("grpo", tiny.trained().model, tokenizer, tmp_path, top_p=0.9)
    trainer._compute_loss = lambda model, inputs: trainer._get_per_token_logps_and_entropies(
        model, inputs["prompt_ids"], inputs["prompt_mask"], 1
    )
    engine = use_sidecar(trainer, exact=exact, **SMALL)
    with engine, pytest.raises(sidecar.ConfigError, match="sampling_mask"):
        trainer.train()


def test_gmpo_is_on_policy_as_a_subclass_of_grpo(tiny, tokenizer, tmp_path, monkeypatch):
    gmpo = pytest.importorskip("trl.experimental.gmpo")
    monkeypatch.setattr(trl, "GRPOConfig", gmpo.GMPOConfig)
    monkeypatch.setattr(trl, "GRPOTrainer", gmpo.GMPOTrainer)
    trainer = make_trainer("grpo", tiny.trained().model, tokenizer, tmp_path, max_steps=2)
    with use_sidecar(trainer, **SMALL) as engine:
        watched = Watch(trainer, engine)
        trainer.train()
    assert watched.steps == [0, 1] and trainer.state.log_history[0]["grad_norm"] > 0


def structured(**wanted):
    return {"generation_kwargs": {"structured_outputs": wanted}}


@pytest.mark.parametrize(
    ("kind", "settings", "pattern"),
    [
        ("grpo", {"vllm_structured_outputs_regex": "[a-z]{3}", "top_k": 20}, "[a-z]{3}"),
        ("rloo", structured(choice=["a b", "1+\n"]), r"a b|1\+\n"),
        ("rloo", structured(json={"type": "boolean"}), r"\s*(true|false)\s*"),
    ],
)
def test_structured_output(tiny, tokenizer, tmp_path, kind, settings, pattern):
    trainer = make_trainer(kind, tiny.trained().model, tokenizer, tmp_path, max_steps=1, **settings)
    with use_sidecar(trainer, **SMALL):
        trainer.train()
    texts, logs = [*trainer._logs["completion"]], trainer.state.log_history[0]
    assert len(texts) == 4 and all(re.fullmatch(pattern, each) for each in texts)
    assert logs["completions/clipped_ratio"] == 0
    assert kind == "rloo" or logs["sampling/sampling_logp_difference/max"] < 1e-4


def test_trls_command_trains_on_an_engines_samples(tiny, tokenizer, tmp_path, monkeypatch):
    copy.deepcopy(tiny.model).save_pretrained(model := tmp_path / "tokenizer")
    tokenizer.save_pretrained(model)
    (data := tmp_path / "data").mkdir()
    (data / "train.jsonl").write_text("\n".join(json.dumps({"prompt": x}) for x in QUESTIONS))
    watches, train = [], trl.GRPOTrainer.train

    def watched(trainer, **options):
        watches.append(Watch(trainer, trainer.rollout_engine))
        with trainer.rollout_engine:
            train(trainer, **options)

    monkeypatch.setattr(trl.GRPOTrainer, "train", watched)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.syspath_prepend(tmp_path)  # which undoes what TRL adds to the path
    flags = f"""grpo --model_name_or_path {model} --dataset_name {data} --use_vllm true
        --reward_funcs tests.integrations.watched.reward --output_dir {tmp_path}/out --max_steps 2
        --per_device_train_batch_size 4 --num_generations 2 --max_completion_length 6 --use_cpu
        --temperature {TEMPERATURE} --learning_rate 0.02 --bf16 false --report_to none"""
    main([*flags.split(), "--sidecar", json.dumps(SMALL)])
    trained = Tiny(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out"), None)
    assert watches[0].steps == [0, 1]
    assert (trained.model.lm_head.weight != tiny.model.lm_head.weight).any()
    with pytest.raises(SystemExit, match="did you mean 'max_total_tokens'"):
        main([*flags.split(), "--sidecar", '{"max_total_token": 1}'])
