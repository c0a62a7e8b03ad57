"""By default, the training pass follows the settings that its rollouts were sampled with."""

import copy
import pickle
from itertools import compress

import peft
import pytest
import torch

import sidecar
from sidecar import lang, training
from sidecar.protocol.replies import output_logprobs
from sidecar.protocol.sampling_params import TOP_P_SETS
from tests.tiny import with_adapter

PLAIN = {"max_new_tokens": 7, "ignore_eos": True}
NARROW = {"dtype": "bfloat16", "trainer_dtype": "float32"}


def assert_sampled(rows, replies):
    sampled = [torch.tensor(output_logprobs(each)) for each in replies]
    torch.testing.assert_close([each.cpu() for each in rows], sampled, atol=1e-4, rtol=0)


def test_each_reply_is_scored_at_its_own_temperature(start, tiny, device, monkeypatch):
    monkeypatch.setattr("sidecar.training.forward.LOGITS_AT_ONCE", 10 * 264)  # blocks of 10 rows
    sets = {"top_p": 0.9, "custom_params": {TOP_P_SETS: True}}
    params = [PLAIN | {"temperature": each} for each in (0.7, 0, 1.3, 0.5)]
    params[3] |= sets
    replies = start(tiny, dtype="float32").generate(["Hi"] * 4, params, return_logprob=True)
    model = copy.deepcopy(tiny.model).to(device)

    def loss_and_gradients(calls):
        results = [training.logprobs(model, *each, return_entropy=True) for each in calls]
        loss = sum(row.sum() for each in results for column in each for row in column)
        return loss, torch.autograd.grad(loss, [*model.parameters()])

    assert_sampled(training.logprobs(model, replies), replies)
    one_by_one = [([x], each["temperature"]) for x, each in zip(replies, params, strict=True)]
    torch.testing.assert_close(
        loss_and_gradients([(replies,)]), loss_and_gradients(one_by_one), atol=1e-3, rtol=1e-3
    )
    (told,) = training.logprobs(model, replies[:1], temperature=2.0)
    expected = tiny.output_logprobs(replies[0], 2.0)[range(7), replies[0]["output_ids"]]
    assert told.tolist() == pytest.approx(expected.tolist(), abs=1e-4)


def test_a_program_may_change_its_temperature_from_turn_to_turn(serve_on_threads, tiny):
    @lang.function
    def dialogue(s):
        s += "One" + lang.gen(max_tokens=4) + ", two" + lang.gen(max_tokens=3, temperature=1.5)

    state = dialogue.run(backend=serve_on_threads(tiny), temperature=0.6, ignore_eos=True)
    trajectory = state.trajectory()
    _, mask, logprobs, _ = trajectory
    sampled = [*compress(logprobs, mask)]
    last = trajectory._replace(mask=[0] * (len(mask) - 3) + [1] * 3)
    whole, part = training.logprobs(tiny.model, [pickle.loads(pickle.dumps(trajectory)), last])
    assert len(sampled) == 7 and whole.tolist() == pytest.approx(sampled, abs=1e-4)
    assert part.tolist() == pytest.approx(sampled[4:], abs=1e-4)
    with pytest.raises(sidecar.RequestError, match="does not say at which temperature"):
        training.logprobs(tiny.model, [trajectory._replace(mask=[0] + [1] * (len(mask) - 1))])


def test_a_head_in_fp32_is_followed(start_on_cpu, tiny):
    model = copy.deepcopy(tiny.model)
    engines = (start_on_cpu(tiny, **NARROW, enable_fp32_lm_head=x) for x in (True, False))
    wide, narrow = (each.generate("Hi", PLAIN) for each in engines)

    def scored(replies, **told):
        return torch.cat(training.logprobs(model, replies, dtype=torch.bfloat16, **told))

    assert torch.equal(scored([wide]), scored([wide], fp32_head=True))
    assert not torch.equal(scored([wide]), scored([wide], fp32_head=False))
    with pytest.raises(sidecar.RequestError, match="sampled with fp32_head=True and with None"):
        scored([wide, narrow])


def test_the_model_must_have_the_adapter_that_sampled(start_on_cpu, tiny):
    config = peft.LoraConfig(r=4, target_modules=["q_proj"])
    model = with_adapter(tiny.model, config, other=copy.deepcopy(config))
    engine = start_on_cpu(tiny, enable_lora=True)
    tensors = peft.get_peft_model_state_dict(model, adapter_name="other")
    engine.load_lora_adapter_from_tensors("other", tensors, config.to_dict())
    replies = engine.generate(["Hi"] * 2, PLAIN, lora_path=["other", None], return_logprob=True)
    for policy, rollouts, cause in [
        (tiny.model, replies[:1], "'other', and the model has no LoRA adapter"),
        (model, replies[:1], "'other', and the model's active one is 'default'"),
        (model, replies, "lora_path='other' and with None"),
    ]:
        with pytest.raises(sidecar.RequestError, match=cause):
            training.logprobs(policy, rollouts)
    assert_sampled(training.logprobs(tiny.model, replies, ignore_lora_path=True)[1:], replies[1:])
    model.set_adapter("other")
    assert_sampled(training.logprobs(model, replies[:1]), replies[:1])
    with model.disable_adapter():
        training.logprobs(model, replies[:1])
