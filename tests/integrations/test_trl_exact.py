"""TRL's real trainers on the engine's forward pass, against the same trainers on their own."""

import copy
import gc
import weakref
from unittest import mock

import peft
import pytest
import torch

import sidecar
from sidecar import lang
from sidecar.integrations.trl import exact_pass, live_engine, make_rollout_func, use_sidecar
from sidecar.training import backends
from sidecar.training.policy import Policy
from tests.integrations.watched import (
    QUESTIONS,
    SMALL,
    make_tokenizer,
    make_trainer,
    tool_calling,
    trl,
)
from tests.tiny import WIDE_LAYERS
from tests.training.answers import assert_same_gradients, one_layer

pytestmark = pytest.mark.filterwarnings("ignore:.*(experimental|pin_memory)")

GAP = "sampling/sampling_logp_difference/max"
# Three micro-batches of four, from three groups. Samples have uneven lengths.
STEP = {
    "gradient_accumulation_steps": 3, "num_generations": 4, "max_steps": 2, "optim": "sgd",
    "generation_kwargs": {"stop_token_ids": [*range(0, 256, 5)]},
}  # fmt: skip
LORA = peft.LoraConfig(r=4, target_modules="all-linear")


@pytest.fixture
def tokenizer(tmp_path):
    return make_tokenizer(tmp_path / "tokenizer")


@pytest.fixture
def passes(monkeypatch):
    """The rows that each of our passes got, and whether it had gradients."""
    seen, score = [], exact_pass.score_padded

    def noted(policy, ids, mask, width, *settings):
        prompts = {
            tuple(row[:-width][kept[:-width] > 0].tolist())
            for row, kept in zip(ids, mask, strict=True)
        }
        seen.append((torch.is_grad_enabled(), len(prompts)))
        return score(policy, ids, mask, width, *settings)

    monkeypatch.setattr(exact_pass, "score_padded", noted)
    return seen


@pytest.fixture
def train(tiny, tokenizer, tmp_path):
    def run(kind="grpo", exact=True, tiny=tiny, engine_args=(), **settings):
        """The logs, and how far each parameter has moved."""
        model = copy.deepcopy(tiny.model)
        model.config.name_or_path = str(tiny.path)  # from which TRL loads the reference
        torch.manual_seed(0)
        trainer = make_trainer(kind, model, tokenizer, tmp_path, **STEP | settings)
        trained = {n: p for n, p in trainer.model.named_parameters() if p.requires_grad}
        before = copy.deepcopy(trained)
        with use_sidecar(trainer, exact=exact, **SMALL | dict(engine_args)):
            trainer.train()
        return trainer.state.log_history[:-1], {n: (p - before[n]).data for n, p in trained.items()}

    return run


def assert_same_training(train, kind, **settings):
    (logs, moves), (expected_logs, expected) = (train(kind, on, **settings) for on in (True, False))
    assert_same_gradients(moves, expected, 2e-3)
    for ours, theirs in zip(logs, expected_logs, strict=True):
        for key in {"grad_norm", "reward", "aux_loss"} & theirs.keys():
            assert ours[key] == pytest.approx(theirs[key], rel=1e-3), key
        assert ours["grad_norm"] > 0 and ours.get(GAP, 0) < 1e-4
    return logs


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("grpo", {}),
        ("grpo", {"loss_type": "grpo", "beta": 0.5, "mask_truncated_completions": False}),
        ("grpo", {"loss_type": "dr_grpo", "num_iterations": 2}),
        ("grpo", {"loss_type": "luspo", "importance_sampling_level": "sequence"}),
        ("grpo", {"loss_type": "cispo", "beta": 0.5, "extras": {"peft_config": LORA}}),
        ("grpo", {"top_k": 5, "beta": 0.5, "num_iterations": 2}),
        ("rloo", {"beta": 0.5}),
    ],
)
def test_each_micro_batch_is_one_group_and_the_steps_are_the_same(train, passes, kind, settings):
    assert_same_training(train, kind, **settings)
    assert [prompts for has_grad, prompts in passes if has_grad] == [1] * 6


@pytest.mark.parametrize("exact", [True, False])
def test_the_policy_and_its_reference_are_quantized_as_the_engine_is(train, exact):
    fp8 = {"quantization": "fp8", "kv_cache_dtype": "fp8_e4m3"}
    logs, _ = train(exact=exact, engine_args=fp8, beta=0.5)
    gaps = [each[GAP.replace("max", "mean")] for each in logs]
    assert max(gaps) < 1e-3 if exact else min(gaps) > 1e-2
    assert logs[0]["kl"] == 0 and all(each["grad_norm"] > 0 for each in logs)


def test_weights_are_quantized_once_for_each_optimizer_step(train, tiny, monkeypatch, request):
    quantize, made = backends.quantize, []

    def noted(*arguments):
        values, scales = quantize(*arguments)
        if torch.is_grad_enabled():
            made.append(weakref.ref(values))
        return values, scales

    monkeypatch.setattr(backends, "quantize", noted)
    settings = {"engine_args": {"quantization": "fp8"}, "num_iterations": 2, "learning_rate": 0.2}
    settings["gradient_checkpointing"] = False
    gc.disable()
    request.addfinalizer(gc.enable)
    _, moves = train(**settings)
    assert len(made) == STEP["max_steps"] * 4 * tiny.model.config.num_hidden_layers
    assert all(each() is None for each in made)
    monkeypatch.setattr(Policy, "is_sharded", True)  # of which nothing is kept
    torch.testing.assert_close(train(**settings)[1], moves, atol=0, rtol=0)


@pytest.mark.parametrize("family", ["qwen3.5", "deepseek3"])
def test_hybrids_and_latent_attention_train_alike(train, tinies, passes, family):
    assert_same_training(train, "grpo", tiny=tinies(family), max_steps=1)
    assert any(has_grad for has_grad, _ in passes)


def test_samples_stay_within_their_optimizer_step(train, passes):
    sizes = {"steps_per_generation": 4, "gradient_accumulation_steps": 2, "num_generations": 8}
    assert_same_training(train, "grpo", **sizes, learning_rate=0.2)
    assert sum(has_grad for has_grad, _ in passes) == 4


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("llama", {"loss_type": "bnpo"}, "loss_type='bnpo'"),
        ("llama", {"top_entropy_quantile": 0.5}, "top_entropy_quantile"),
        ("llama", {"entropy_coef": 0.5}, "entropy bonus"),
        ("qwen3-moe", {"router_aux_loss_coef": 0.5}, "router_aux_loss_coef"),
    ],
)
def test_a_loss_over_the_micro_batch_keeps_trls_order(
    train, tinies, passes, caplog, family, settings, reason
):
    assert_same_training(train, "grpo", tiny=tinies(family), **settings)
    assert max(prompts for has_grad, prompts in passes if has_grad) > 1
    assert sum(reason in each.message for each in caplog.records) == 1


@pytest.mark.filterwarnings("ignore:.*does not correct")
def test_tool_turns_and_samples_that_are_masked_whole(train, tinies, tokenizer):
    some_end = {"generation_kwargs": {"logit_bias": {tokenizer.eos_token_id: 2}}, "max_steps": 1}
    (logs,) = assert_same_training(train, "grpo", mask_truncated_completions=True, **some_end)
    assert 0 < logs["completions/clipped_ratio"] < 1
    _, settings = tool_calling(tokenizer)
    chats = [[{"role": "user", "content": each}] for each in QUESTIONS]
    roomy = tinies("llama", max_position_embeddings=2048)
    (logs,), _ = train(tiny=roomy, prompts=chats, max_steps=1, **settings)
    assert logs["tools/call_frequency"] > 0 and logs[GAP] < 1e-4


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("gpt-neox", {}, "does not run on the engine's own layers"),
        ("llama", {"neftune_noise_alpha": 1.0}, "neftune_noise_alpha"),
        ("llama", {"engine_args": {"dtype": "bfloat16"}}, "engine computes in torch.bfloat16"),
        ("llama", {"extras": {"peft_config": peft.LoraConfig(lora_dropout=0.1)}}, "dropout"),
        ("llama", {"extras": {"peft_config": peft.LoraConfig(use_dora=True)}}, "variant of LoRA"),
    ],
)
def test_trl_keeps_its_pass_where_ours_cannot_serve(
    train, tinies, passes, caplog, family, settings, reason
):
    logs, _ = train(tiny=tinies(family), **settings)
    assert len(logs) == 2 and not passes
    (message,) = (each.message for each in caplog.records if each.name == "sidecar")
    assert "keeps TRL's forward pass" in message and reason in message


@pytest.mark.parametrize(
    ("method", "message"),
    [(exact_pass.SCORE, "keeps TRL's forward pass"), ("_compute_loss", "a loss of its own")],
)
def test_a_subclass_keeps_what_it_replaces(train, caplog, monkeypatch, method, message):
    calls, original = [], getattr(trl.GRPOTrainer, method)

    def own(*arguments, **options):
        calls.append(torch.is_grad_enabled())
        return original(*arguments, **options)

    subclass = type("Mine", (trl.GRPOTrainer,), {method: own, "__module__": __name__})
    monkeypatch.setattr(trl, "GRPOTrainer", subclass)
    train(max_steps=1)
    assert sum(calls) == 3 and message in caplog.text


def test_the_copies_of_a_prompt_are_tokenized_once(tiny, tokenizer, tmp_path):
    trainer = make_trainer("grpo", copy.deepcopy(tiny.model), tokenizer, tmp_path)
    expected = trainer._tokenize_prompts(prompts := [*"aabbba"])
    spy = mock.patch.object(tokenizer, "_encode_plus", wraps=tokenizer._encode_plus)
    with use_sidecar(trainer, **SMALL), spy as encode:
        assert (actual := trainer._tokenize_prompts(prompts)) == expected
    assert encode.call_args.kwargs["text"] == [*"aba"] and actual[0][0] is not actual[0][1]


def test_a_programs_steps_are_the_same_on_both_passes(tiny, tokenizer, start_on_cpu, tmp_path):
    @lang.function
    def two_turns(s, question):
        s += question + lang.gen() + " Are you sure?" + lang.gen()

    moves = []
    for exact in (True, False):
        model = copy.deepcopy(tiny.model)
        rollout = make_rollout_func(start_on_cpu(tiny), program=two_turns, exact=exact)
        extras = {"rollout_func": rollout}
        make_trainer("grpo", model, tokenizer, tmp_path, extras=extras, **STEP).train()
        before = dict(tiny.model.named_parameters())
        moves.append({name: (p - before[name]).data for name, p in model.named_parameters()})
    assert_same_gradients(*moves, 2e-3)


def test_exact_must_be_a_boolean(train):
    with pytest.raises(sidecar.ConfigError, match="exact must be True or False"):
        train(exact="no")


@pytest.mark.parametrize(
    ("arguments", "is_deterministic"),
    [
        ({}, True),
        ({"speculative_algorithm": "EAGLE", "speculative_eagle_topk": 4}, True),
        ({"quantization": "fp8", "attention_backend": "triton"}, True),
        ({"attention_backend": "flashinfer"}, False),
        ({"tp_size": 2}, False),
        ({"torchao_config": "int8wo"}, False),
    ],
)
def test_a_gpu_engine_is_deterministic_where_that_gives_the_trainers_bits(
    arguments, is_deterministic
):
    assert live_engine._can_be_exact(torch.device("cuda"), arguments) == is_deterministic


def test_with_the_same_bits_the_gap_is_zero_and_the_old_pass_is_cut_short(
    train, tmp_path, passes, interpreted, sums_in_order
):
    engine_args = {"enable_deterministic_inference": True, "attention_backend": "triton"}
    logs, _ = train(
        tiny=one_layer(tmp_path / "model", "qwen3"), engine_args=engine_args, prompts=["a", "b"],
        per_device_train_batch_size=2, num_generations=2, gradient_accumulation_steps=2,
        num_iterations=2, max_completion_length=2, max_steps=1,
    )  # fmt: skip
    assert logs[0][GAP] == logs[0]["sidecar/logprob_gap"] == 0
    assert logs[0]["sampling/importance_sampling_ratio/mean"] == 1
    assert [has_grad for has_grad, _ in passes] == [False, False, True, True]  # the gap's is first


def test_with_other_bits_the_old_pass_is_whole(train, passes):
    train(num_iterations=2, max_steps=1)
    assert [has_grad for has_grad, _ in passes] == [False] * 4 + [True] * 3


def test_a_row_that_the_engine_did_not_sample_is_not_known():
    reply = {
        "prompt_ids": [1],
        "output_ids": [2],
        "meta_info": {"output_token_logprobs": [(-3.0, 2, None)]},
    }
    ids, mask = (
        torch.tensor([[0, 1, 2, 0], [0, 1, 2, 2]]),
        torch.tensor([[0, 1, 1, 0], [0, 1, 1, 1]]),
    )
    expected = torch.tensor([[-3, 0], [torch.nan] * 2])
    torch.testing.assert_close(exact_pass._sampled([reply], ids, mask, 2), expected, equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "extras"),
    [("qwen3-tied", {}), ("qwen3", {"peft_config": LORA}), ("qwen3-moe", {}), ("qwen3.5", {})],
)
def test_on_a_gpu_the_gap_is_zero_at_every_step(train, tinies, family, extras):
    tiny = tinies(family, **WIDE_LAYERS, moe_intermediate_size=256)
    with mock.patch.object(tiny, "model", copy.deepcopy(tiny.model).cuda()):
        logs, _ = train(
            tiny=tiny, extras=extras, use_cpu=False, bf16=True, max_completion_length=40,
            optim="adamw_torch", learning_rate=1e-4, max_steps=3,
        )  # fmt: skip
    assert [each[GAP] for each in logs] == [0, 0, 0] and all(each["grad_norm"] for each in logs)
