"""Batches, held to transformers' forward pass over them."""

import copy
from contextlib import nullcontext

import pytest
import torch
import transformers

import sidecar
from sidecar import lang, training
from sidecar.rollouts import GroupSampler, collate
from tests.models.architectures import make_small
from tests.runner.test_thinking_budget import CLOSE, OPEN, thinker  # noqa: F401
from tests.tiny import random_prompt


@lang.function
def two_turns(s):
    s += lang.user("Hi") + lang.assistant(lang.gen(max_tokens=4))
    s += lang.user("More") + lang.assistant(lang.gen(max_tokens=2))


def distributions(model, batch):
    return model(**batch.model_inputs(model)).logits[:, :-1].log_softmax(-1)


@pytest.mark.parametrize("packed", [False, True])
def test_the_trainer_finds_the_sampled_logprobs(engine, policy, packed):
    replies = engine.generate(["a", "a longer one"], {"max_new_tokens": 5}, return_logprob=True)
    old = engine.get_server_info()["weight_version"]
    engine.update_weights_from_model(policy.model, weight_version="new")
    state = two_turns.run(backend=engine)
    trajectory = state.trajectory()
    rollouts = [*replies, trajectory, state, trajectory._asdict()]
    batch = collate(iter(rollouts), packed=packed, pad_token_id=258)

    scored = distributions(policy.model, batch).gather(2, batch.input_ids[:, 1:, None])[..., 0]
    expected = scored * batch.loss_mask[:, 1:]
    torch.testing.assert_close(batch.logprobs[:, 1:], expected, atol=1e-4, rtol=0)
    ours = torch.cat(training.logprobs(policy.model, [*replies, *[trajectory] * 3]))
    torch.testing.assert_close(batch.logprobs[batch.loss_mask], ours, atol=1e-4, rtol=0)

    sequences = [x["prompt_ids"] + x["output_ids"] for x in replies] + [trajectory.token_ids] * 3
    is_token = torch.ones_like(batch.loss_mask) if packed else batch.attention_mask.bool()
    for index, ids in enumerate(sequences):
        own = is_token & (batch.rollout_ids == index)
        assert batch.input_ids[own].tolist() == ids
        assert batch.position_ids[own].tolist() == [*range(len(ids))]
        names = {batch.weight_versions[x] for x in batch.version_ids[own & batch.loss_mask]}
        assert names == {old if index < 2 else "new"}
    assert batch.cu_seqlens.diff().tolist() == [*map(len, sequences)]
    assert (batch.input_ids[~is_token] == 258).all() and len(batch.input_ids) == (
        1 if packed else 5
    )
    assert torch.equal(batch.version_ids >= 0, batch.loss_mask)
    assert batch.rewards is batch.group_ids is batch.entropies is None


def test_groups_bring_their_rewards_and_entropies(engine, policy):
    options = {"reward": lambda row, reply: len(row), "return_entropy": True}
    with GroupSampler(engine, ["a", "bcd"], {"n": 2, "max_new_tokens": 3}, **options) as sampler:
        batch = collate(sampler.take(2))
    assert (batch.rewards.tolist(), batch.group_ids.tolist()) == ([1, 1, 3, 3], [0, 0, 1, 1])
    logprobs = distributions(policy.model, batch)
    expected = -(logprobs.exp() * logprobs).sum(-1) * batch.loss_mask[:, 1:]
    torch.testing.assert_close(batch.entropies[:, 1:], expected, atol=1e-4, rtol=0)


def test_a_token_that_a_budget_forces_is_not_trained_on(thinker, start_on_cpu):  # noqa: F811
    engine = start_on_cpu(thinker)
    params = {"max_new_tokens": 4, "thinking_budget": 2, "logit_bias": {5: 100}}
    state = lang.function(lambda s: s.__iadd__("<think>" + lang.gen(**params))).run(backend=engine)
    batch = collate([engine.generate("<think>", params, return_logprob=True), state])
    assert batch.input_ids.tolist() == [[OPEN, 5, 5, CLOSE, 5]] * 2
    assert batch.loss_mask.tolist() == [[False, True, True, False, True]] * 2
    assert torch.equal(batch.logprobs != 0, batch.loss_mask)
    assert torch.equal(batch.version_ids >= 0, batch.loss_mask)


def given(*sequences):
    return [lang.Trajectory(x, [0] * len(x), [0.0] * len(x), [None] * len(x)) for x in sequences]


@pytest.mark.parametrize("family", ["gpt2", "qwen3-moe", "qwen3.5", "bloom"])
def test_a_packed_batch_is_right_or_refused(tinies, tmp_path, family):
    tiny = make_small(family, tmp_path) if family == "bloom" else tinies(family)
    sequences = [random_prompt(9), random_prompt(5, 1)]
    model, batch = copy.deepcopy(tiny.model), collate(given(*sequences), packed=True)
    logits = model(batch.input_ids, position_ids=batch.position_ids, use_cache=False).logits[0]
    is_right = (logits - torch.cat([*map(tiny.logits, sequences)])).abs().max() < 1e-4
    assert is_right or family not in ("gpt2", "qwen3-moe")
    with nullcontext() if is_right else pytest.raises(sidecar.RequestError, match="than alone"):
        batch.model_inputs(model.train())  # in which GPT-2 has dropout
    assert all(each.training for each in model.modules())


def test_a_batch_with_an_image_needs_its_pixels():
    config = transformers.LlavaConfig(image_token_id=9)
    config.text_config.num_hidden_layers = config.vision_config.num_hidden_layers = 0
    with torch.device("meta"):
        model = transformers.LlavaForConditionalGeneration(config)
    rollouts, pixels = given([1, 9, 2]), {"pixel_values": torch.ones(1)}
    for packed, media in [(False, {}), (True, pixels)]:
        with pytest.raises(sidecar.RequestError, match="holds no pixels"):
            collate(rollouts, packed=packed).model_inputs(model, **media)
    inputs = collate(rollouts).model_inputs(model, **pixels)
    # Given positions, Qwen's models would not lay an image out in rows and columns.
    assert "pixel_values" in inputs and "position_ids" not in inputs


def test_logprobs_over_top_p_sets_are_refused(engine):
    params = {"max_new_tokens": 2, "top_p": 0.8, "custom_params": {"return_top_p_token_ids": True}}
    reply = engine.generate(None, params, random_prompt(5), return_logprob=True)
    with pytest.raises(sidecar.RequestError, match="rollout 0: .*top-p sets"):
        collate([reply])


def test_bad_rollouts_are_named(engine):
    reply = engine.generate("a", {"max_new_tokens": 2})
    assert collate([reply]).logprobs is None
    for rollouts, cause in [
        (reply, "even of one"),
        ([], "no rollouts"),
        ([reply, "text"], "rollout 1: expected"),
        ([{"output_ids": [1]}], "lacks 'prompt_ids'"),
        ([reply | {"prompt_ids": []}], "needs a prompt"),
        ([lang.Trajectory([1, 2], [0], [0.0], [None])], "differ in length"),
    ]:
        with pytest.raises(sidecar.RequestError, match=cause):
            collate(rollouts)
    with pytest.raises(sidecar.RequestError, match="pad_token_id"):
        collate([reply], pad_token_id=None)
