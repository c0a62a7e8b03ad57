"""The forms that rollouts and models may take, and the errors for all others."""

import copy
from types import SimpleNamespace

import numpy as np
import peft
import pytest
import torch
import transformers

import sidecar
from sidecar import training
from sidecar.protocol.replies import output_logprobs
from sidecar.training.policy import Policy
from tests.tiny import VOCAB, with_adapter
from tests.tiny_vision import IMAGE, make_tiny_vision

AT_ONE = {"sampled_with": {"temperature": 1.0}}
GOOD = {"prompt_ids": [1, 2, 3], "output_ids": [4, 5], "meta_info": AT_ONE}


class WithValueHead(torch.nn.Module):
    def __init__(self, *models):
        super().__init__()
        self.models, self.value_head = torch.nn.ModuleList(models), torch.nn.Linear(64, 1)


def test_replies_and_pairs_give_the_sampled_values(cpu_engine, tiny):
    params = {"n": 3, "temperature": 0.7, "max_new_tokens": 9}
    replies = cpu_engine.generate(["Hello", "Help"], params, return_logprob=True)
    sampled = [torch.tensor(output_logprobs(each)) for each in replies]
    pairs = [
        (each["prompt_ids"] + each["output_ids"], [0] * len(each["prompt_ids"]) + [1] * len(row))
        for each, row in zip(replies, sampled, strict=True)
    ]
    tensors = [(np.array(ids), torch.tensor(mask).bool()) for ids, mask in pairs]
    for model, rollouts in [
        (tiny.model, replies),
        (tiny.model, iter(pairs)),
        (WithValueHead(tiny.model), tensors),
    ]:
        torch.testing.assert_close(
            training.logprobs(model, rollouts, 0.7), sampled, atol=1e-4, rtol=0
        )


def test_a_rollout_without_sampled_tokens_still_gives_gradients(tiny):
    """Or else its rank would miss the collectives of the others."""
    model = copy.deepcopy(tiny.model)
    (empty,) = training.logprobs(model, [GOOD | {"output_ids": []}])
    empty.sum().backward()
    assert not len(empty) and not any(each.grad.any() for each in model.parameters())


def test_a_compiled_function_may_call_it(tiny):
    def total():
        return training.logprobs(tiny.model, [GOOD])[0].sum()

    assert torch.compile(total, backend="eager")() == total()


def test_shards_that_fsdp2_offloads_are_computed_with_on_the_gpu(tiny, monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    model = copy.deepcopy(tiny.model)
    for each in model.parameters():
        each.device_mesh = SimpleNamespace(device_type="cuda")
    assert Policy(model).device == torch.device("cuda", 3)


def test_the_model_is_left_as_it_was(tiny):
    model, calls = copy.deepcopy(tiny.model), []
    model.model.layers[1].register_forward_pre_hook(lambda *_: calls.append(1))
    before = {name: {*vars(each)} for name, each in model.named_modules()}
    training.logprobs(model, [GOOD])
    assert calls == [1]
    model.model.layers[1].register_forward_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        training.logprobs(model, [GOOD])
    assert before == {name: {*vars(each)} for name, each in model.named_modules()}
    torch.testing.assert_close(model.state_dict(), tiny.model.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("rollouts", "cause"),
    [
        ([], "no rollouts"),
        (GOOD, "must be a list"),
        (None, "must be a list"),
        (["text"], "rollout 0: expected a reply"),
        ([GOOD, GOOD | {"output_ids": [VOCAB]}], f"rollout 1: token {VOCAB} is not in the vocab"),
        ([GOOD | {"prompt_ids": [-100]}], "token -100"),
        ([GOOD | {"prompt_ids": []}], "needs a prompt"),
        ([GOOD | {"prompt_ids": [1] * 512}], "exceed the 512 positions"),
        ([GOOD, ([1, 2], [0, 1])], "rollout 1 does not say at which temperature"),
        ([([1, 2], [0])], "2 ids and a mask of 1"),
        ([([1, 2], [1, 1])], "needs a prompt"),
        ([([1, 2], [0, 2])], "only 0 and 1"),
        ([([1.5, 2], [0, 1])], "integers"),
        ([([[1, 2], [3]], [0, 1])], "flat list"),
    ],
)
def test_a_bad_rollout_is_named(tiny, rollouts, cause):
    with pytest.raises(sidecar.RequestError, match=cause):
        training.logprobs(tiny.model, rollouts)


@pytest.mark.parametrize("temperature", [-1, float("nan"), "1", [1.0]])
def test_a_bad_temperature(tiny, temperature):
    with pytest.raises(sidecar.RequestError, match="temperature"):
        training.logprobs(tiny.model, [GOOD], temperature)


def changed(model, name, part):
    model = copy.deepcopy(model)
    model.set_submodule(name, part)
    return model


def test_a_model_that_we_would_compute_wrongly_is_refused(tiny, tinies):
    classifier = transformers.AutoModelForSequenceClassification.from_config(tiny.model.config)
    with_dropout = with_adapter(tiny.model, peft.LoraConfig(lora_dropout=0.1))
    prompt_tuning = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    mlp = "model.layers.1.mlp"
    for model, cause in [
        ("gpt2", "expected a torch.nn.Module"),
        (torch.nn.Linear(2, 2), "holds 0 models"),
        (WithValueHead(tiny.model, copy.deepcopy(tiny.model)), "holds 2 models"),
        (tinies("gpt2").model, "GPT2LMHeadModel does not run on the engine's own layers"),
        (classifier, "has no lm_head"),
        (copy.deepcopy(tinies("llama", attention_dropout=0.1).model).train(), "self_attn has drop"),
        (with_dropout.train(), "lora_dropout.default has dropout"),
        (with_adapter(tiny.model, peft.LoraConfig(use_dora=True)), "variant of LoRA"),
        (with_adapter(tiny.model, prompt_tuning), "PROMPT_TUNING|prompt"),
        (
            changed(tiny.model, f"{mlp}.up_proj", torch.nn.Linear(64, 96)),
            "differ in .*up_proj.bias",
        ),
        (changed(tiny.model, f"{mlp}.up_proj", torch.nn.Linear(64, 9, False)), r"shape \[9, 64\]"),
    ]:
        with pytest.raises(sidecar.ConfigError, match=cause):
            training.logprobs(model, [GOOD])
    training.logprobs(with_dropout.eval(), [GOOD])


def test_a_placeholder_is_refused_in_a_prompt_and_is_text_where_it_was_sampled(tmp_path):
    tiny, ids = make_tiny_vision(tmp_path, "qwen3_vl"), [1, IMAGE, 2]
    with pytest.raises(sidecar.RequestError, match="rollout 0: it has an image"):
        training.logprobs(tiny.model, [(ids, [0, 0, 1])])
    (row,) = training.logprobs(tiny.model, [(ids, [0, 1, 1])], 1.0)
    expected = tiny.logits(ids).log_softmax(1)[[0, 1], ids[1:]]
    assert row.tolist() == pytest.approx(expected.tolist(), abs=1e-4)
