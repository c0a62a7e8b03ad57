"""Drafts may change how many steps a sample takes, and nothing else."""

import itertools
import json
import random
from collections import Counter

import peft
import pytest
import scipy.stats
import torch

import sidecar
from sidecar.core.engine_core import EngineCore
from sidecar.speculative.draft_length import DraftLengthTuner
from tests.eagle_head import Head
from tests.internals import core_of
from tests.speculative.drafters import NGRAM, eagle, recorded_drafts, total, with_oracle
from tests.tiny import (
    GREEDY,
    assert_idle,
    make_tiny,
    random_prompt,
    with_adapter,
    with_thinking_tags,
)
from tests.tiny_vision import FIRST, make_tiny_vision

PROMPTS = [random_prompt(37) + random_prompt(length, seed=length) for length in (1, 11, 30)] + [[5]]


def assert_some_accepted_and_some_not(replies):
    assert (
        0 < total(replies, "spec_num_correct_drafts") < total(replies, "spec_num_proposed_drafts")
    )


@pytest.fixture(scope="module")
def few_words(tmp_path_factory):
    """A model of four tokens, whose sequences can be listed, and a head that is trained on it."""
    path = tmp_path_factory.mktemp("few-words")
    tiny = make_tiny(path, "llama", vocab_size=4, bos_token_id=None, eos_token_id=None)
    sequences = torch.randint(4, (32, 12), generator=torch.Generator().manual_seed(0))
    head = Head(tiny.model).fit(tiny.model, sequences, steps=120)
    return tiny, head, str(head.save(tmp_path_factory.mktemp("head")))


def arguments_for(drafter, folder):
    drafters = {"ngram": NGRAM, "head": eagle(folder)}
    return drafters[drafter] | {"skip_tokenizer_init": True}


@pytest.mark.parametrize("drafter", ["ngram", "head"])
def test_greedy_output_is_that_of_transformers(start, few_words, drafter):
    tiny, _, folder = few_words
    engine = start(tiny, **arguments_for(drafter, folder), chunked_prefill_size=20)
    prompts = [[token % 4 for token in each] for each in PROMPTS]
    replies = engine.generate(None, GREEDY | {"max_new_tokens": 50}, prompts, return_logprob=True)
    for reply in replies:
        assert len(reply["output_ids"]) == 50
        tiny.assert_greedy(reply)
    assert total(replies, "spec_num_correct_drafts") > 50


@pytest.mark.parametrize("drafter", ["ngram", "head"])
def test_sampled_sequences_follow_the_exact_probabilities(start, few_words, drafter):
    tiny, _, folder = few_words
    engine = start(tiny, **arguments_for(drafter, folder), max_running_requests=24)
    prompt, count, temperature = [0, 1, 2, 3, 1, 0], 1500, 1.5
    params = {"n": count, "max_new_tokens": 4, "temperature": temperature}
    replies = engine.generate(None, params, prompt)
    assert_some_accepted_and_some_not(replies)
    sequences = torch.tensor([*itertools.product(range(4), repeat=4)])
    with torch.no_grad():
        logits = tiny.model(torch.cat([torch.tensor([prompt] * 256), sequences], 1)).logits.double()
    logprobs = (logits[:, -5:-1] / temperature).log_softmax(2).gather(2, sequences[..., None])
    expected = count * logprobs.sum((1, 2)).exp()
    counts = Counter(tuple(reply["output_ids"]) for reply in replies)
    seen = torch.tensor([counts[tuple(each)] for each in sequences.tolist()]).double()
    is_rare = expected < 5
    cells = [torch.cat([each[~is_rare], each[is_rare].sum()[None]]) for each in (seen, expected)]
    assert len(cells[0]) > 30 and scipy.stats.chisquare(*cells).pvalue > 0.001


def assert_same(ours, theirs):
    if isinstance(theirs, dict):
        for name in theirs.keys() - {"e2e_latency", "num_retractions", "cached_tokens"}:
            assert_same(ours[name], theirs[name])
    elif isinstance(theirs, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    else:
        assert ours == pytest.approx(theirs, abs=1e-4)


def a_processor(logits, _):
    return logits * 0.5


EVERY_KIND = [
    {"n": 3},
    {"n": 2, "temperature": 0, "repetition_penalty": 1.5},
    {"frequency_penalty": 0.8, "presence_penalty": 0.5, "top_k": 6, "logit_bias": {7: 3.0}},
    {"n": 2, "stop_token_ids": [*range(0, 256, 12)], "min_new_tokens": 5},
    {"stop": ["a", "e", "1", "#"], "min_p": 0.05},
    {"regex": "[ab]{20,30}"},
    {"top_p": 0.7, "custom_params": {"return_top_p_token_ids": True}},
    {"max_new_tokens": 2},
    {},
]


@pytest.mark.parametrize(
    ("family", "has_head", "has_penalties", "arguments"),
    [
        ("llama", False, True, {"enable_lora": True}),
        ("llama", True, True, {"max_total_tokens": 400, "chunked_prefill_size": 25}),
        ("qwen2", True, True, {"speculative_num_draft_tokens": 64, "max_running_requests": 2}),
        ("mixtral", True, False, {"enable_return_routed_experts": True}),
        ("gpt2", False, False, {}),
        ("qwen3.5", False, True, {"max_total_tokens": 400, "enable_lora": True}),
        ("qwen3.5", True, False, {}),
        ("granite4", False, True, {}),
        ("deepseek3", True, False, {}),
    ],
)
def test_any_draft_leaves_every_reply_as_it_was(
    start, tinies, tmp_path, family, has_head, has_penalties, arguments
):
    tiny, count = tinies(family), len(EVERY_KIND)
    steps = arguments.get("speculative_num_draft_tokens", 5) - 1
    drafter = (
        eagle(str(Head(tiny.model).save(tmp_path)), speculative_num_steps=steps)
        if has_head
        else NGRAM
    )
    plain = start(tiny, **{k: v for k, v in arguments.items() if not k.startswith("spec")})
    engine = start(tiny, **drafter | arguments)
    call = {
        "input_ids": (PROMPTS * 3)[:count],
        "sampling_params": [
            {"max_new_tokens": 80, "sampling_seed": seed}
            | {k: v for k, v in each.items() if has_penalties or "penalty" not in k}
            for seed, each in enumerate(EVERY_KIND)
        ],
        "custom_logit_processor": [None] * (count - 1) + [a_processor],
        "return_logprob": True,
        "top_logprobs_num": [2, 0, 1] * 3,
        "return_routed_experts": "enable_return_routed_experts" in arguments,
        "rid": "same",
    }
    if "enable_lora" in arguments:
        config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"])
        tensors = peft.get_peft_model_state_dict(with_adapter(tiny.model, config))
        for each in (plain, engine):
            each.load_lora_adapter_from_tensors("a", tensors, config.to_dict())
        call["lora_path"] = ["a", None, None] * 3
    expected = plain.generate(**call)
    replies = with_oracle(engine, expected).generate(**call)
    assert_same(replies, expected)
    assert_some_accepted_and_some_not(replies)
    assert total(replies, "num_retractions") or "max_total_tokens" not in arguments
    assert_idle(engine)

    # What the cache now holds came through drafts.
    turns = [each["prompt_ids"] + each["output_ids"] + [9] for each in replies[3:]]
    nexts = engine.generate(None, GREEDY | {"max_new_tokens": 1}, turns, return_logprob=True)
    assert (
        max(each["meta_info"]["cached_tokens"] for each in nexts) > 80
        or "max_total_tokens" in arguments
    )
    for reply in nexts:
        tiny.assert_greedy(reply)


def test_drafts_may_start_and_stop_at_any_step(start, tiny, monkeypatch):
    small = {"max_total_tokens": 256, "max_running_requests": 4, "chunked_prefill_size": 25}
    params = [
        {"max_new_tokens": 40, "sampling_seed": n} | kind for n, kind in enumerate(EVERY_KIND)
    ]
    call = (None, params, (PROMPTS * 3)[: len(params)])
    expected = start(tiny).generate(*call, return_logprob=True, rid="same")
    monkeypatch.setattr("sidecar.speculative.speculator._QUIET_STEPS", 2)
    engine = with_oracle(start(tiny, speculative_algorithm="NGRAM", **small), expected)
    rng, step = random.Random(0), EngineCore.step

    def disturbed(core):
        if rng.random() < 0.15:
            core.pause(rng.choice(["in_place", "in_place", "retract"]))
            if rng.random() < 0.2:
                core.release({"kv_cache"})
                core.resume({"kv_cache"})
            core.continue_generation()
        step(core)

    monkeypatch.setattr(EngineCore, "step", disturbed)
    monkeypatch.setattr(DraftLengthTuner, "choose", lambda *_: rng.choice([0, 0, 1, 7]))
    replies = engine.generate(*call, return_logprob=True, rid="same")
    assert_same(replies, expected)
    assert_some_accepted_and_some_not(replies)


@pytest.mark.parametrize(
    ("family", "limits"),
    [
        ("llama", {"context_length": 48}),
        ("llama", {"max_total_tokens": 48}),
        ("gemma3", {"max_total_tokens": 96}),
        ("qwen3.5", {"max_total_tokens": 96}),
    ],
)
def test_drafts_stop_at_each_limit_of_length(start, tinies, family, limits):
    tiny, rng = tinies(family), random.Random(1)
    prompts = [random_prompt(rng.randrange(1, 34), seed) for seed in range(12)]
    params = [
        {"max_new_tokens": rng.choice([None, rng.randrange(1, 48 - len(each))]), "sampling_seed": 0}
        for each in prompts
    ]
    expected = start(tiny, **limits).generate(None, params, prompts, rid="same")
    engine = with_oracle(start(tiny, **NGRAM, **limits), expected)
    replies = engine.generate(None, params, prompts, rid="same")
    assert_same(replies, expected)
    assert_some_accepted_and_some_not(replies)
    assert_idle(engine)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_5"])
def test_drafts_turn_by_the_positions_behind_an_image(start, tmp_path, family):
    seer = make_tiny_vision(tmp_path, family)
    call = (None, GREEDY | {"max_new_tokens": 40}, seer.prompt_with([FIRST]))
    options = {"image_data": FIRST, "return_logprob": True, "rid": "same"}
    expected = start(seer, enable_multimodal=True).generate(*call, **options)
    engine = with_oracle(start(seer, enable_multimodal=True, **NGRAM), [expected])
    seer.seeing([FIRST]).assert_greedy(reply := engine.generate(*call, **options))
    assert_some_accepted_and_some_not([reply])


def test_drafts_past_a_stop_token_are_not_counted(start, tiny):
    engine, params = start(tiny, **NGRAM), GREEDY | {"max_new_tokens": 40}
    tokens = engine.generate(None, params, PROMPTS[0])["output_ids"]  # the next are drafted from it
    stops = sorted(set(tokens[2:20]) - set(tokens[:2]))
    stopping = [params | {"stop_token_ids": [each], "ignore_eos": False} for each in stops]
    replies = [engine.generate(None, each, PROMPTS[0]) for each in stopping]
    accepted = total(replies, "spec_num_correct_drafts")
    decoded = total(replies, "completion_tokens") - len(replies)
    assert 0 < accepted == decoded - total(replies, "spec_verify_ct")


def test_streams_pauses_and_updates_go_on_between_drafts(start, tiny):
    engine, trained = start(tiny, **NGRAM), tiny.trained()
    params = GREEDY | {"max_new_tokens": 300}
    engine.generate(None, params, PROMPTS[0])  # the next rollout is drafted from this one
    stream = engine.generate(None, params, PROMPTS[0], return_logprob=True, stream=True)
    assert [len(next(stream)["output_ids"]) for _ in range(12)] == [*range(1, 13)]
    engine.pause_generation("retract")
    with engine.handover(trained.model):
        pass
    engine.continue_generation()
    *_, reply = stream
    assert reply["meta_info"]["spec_num_correct_drafts"] > 12
    for model, span in zip((tiny, trained), reply["meta_info"]["weight_versions"], strict=False):
        assert model.gaps(reply)[span["start"] : span["end"]].max() < 1e-4
    trained.assert_served_by(engine)


def test_the_deterministic_mode_is_exact_with_drafts_too(start, tiny):
    exact = {"enable_deterministic_inference": True}
    call = (None, {"max_new_tokens": 30, "sampling_seed": 1, "n": 2}, PROMPTS[0])
    expected = start(tiny, **exact).generate(*call, return_logprob=True, rid="same")
    engine = with_oracle(start(tiny, **exact, **NGRAM), expected)
    replies = engine.generate(*call, return_logprob=True, rid="same")
    assert_some_accepted_and_some_not(replies)
    for ours, theirs in zip(replies, expected, strict=True):
        assert (
            ours["meta_info"]["output_token_logprobs"]
            == theirs["meta_info"]["output_token_logprobs"]
        )


def assert_greedy_drafts(drafts, head, tiny):
    checked = [each for each in drafts if each[2] and each[1] <= len(each[0].tokens)]
    assert checked
    for request, first, draft in checked[::3]:
        assert draft == head.greedy_draft(tiny.model, request.tokens[:first], len(draft))


def test_the_heads_drafts_are_those_of_a_plain_reference(start, tiny, tmp_path):
    head, other = Head(tiny.model, has_bias=False), Head(tiny.model)
    for each, scale in ((head, 3), (other, -4)):  # or the context would hardly count
        for parameter in each.layers[0].self_attn.parameters():
            parameter.data *= scale
    arguments = eagle(str(head.save(tmp_path)), speculative_num_steps=4, speculative_eagle_topk=3)
    engine = start(tiny, **arguments, chunked_prefill_size=20)
    drafts = recorded_drafts(engine)

    def assert_drafts_as(head, seed=0):
        prompts = [random_prompt(length, seed) for length in (38, 53)]
        drafts.clear()
        engine.generate(None, GREEDY | {"n": 2, "max_new_tokens": 14, "ignore_eos": True}, prompts)
        assert len(drafts) > 8
        assert_greedy_drafts(drafts, head, tiny)

    assert_drafts_as(head)
    engine.update_draft_weights(other)  # with the prompts still cached
    with pytest.raises(sidecar.WeightUpdateError, match="fc.bias.*unchanged"):
        engine.update_draft_weights(iter([*head.state_dict().items(), ("fc.bias", torch.ones(1))]))
    assert_drafts_as(other)
    with engine.handover(tiny.model), pytest.raises(sidecar.EngineStateError, match="released"):
        engine.update_draft_weights(head)
    assert_drafts_as(other, seed=1)  # on pages that held other tokens


def test_a_head_for_mixtral_is_dense_as_eagles_config_has_it(start_on_cpu, tinies, tmp_path):
    tiny = tinies("mixtral")
    file = (head := Head(tiny.model)).save(tmp_path) / "config.json"
    published = {"model_type": "mixtral", "architectures": ["LlamaForCausalLM"]}
    file.write_text(json.dumps(json.loads(file.read_text()) | published))
    engine = start_on_cpu(tiny, **eagle(str(tmp_path)))
    drafts = recorded_drafts(engine)
    tiny.assert_served_by(engine)
    assert_greedy_drafts(drafts, head, tiny)


def test_a_head_goes_on_from_the_models_states_of_what_was_accepted(start, few_words):
    tiny, head, folder = few_words
    drafts = recorded_drafts(engine := start(tiny, **arguments_for("head", folder)))
    replies = engine.generate(None, GREEDY | {"max_new_tokens": 50}, [[0], [1, 2], [3, 3, 1]])
    assert_some_accepted_and_some_not(replies)
    assert_greedy_drafts(drafts, head, tiny)


def test_a_head_keeps_up_while_a_budget_ends(start, tiny, tmp_path, resumed_memory_is_nan):
    """Those steps have no draft, and more tokens than the head's next pass would read."""
    head, thinker = Head(tiny.model), with_thinking_tags(tiny, tmp_path / "model")
    arguments = eagle(str(head.save(tmp_path)), speculative_num_steps=1)
    drafts = recorded_drafts(engine := start(thinker, **arguments))
    params = GREEDY | {"max_new_tokens": 30, "thinking_budget": 12}
    reply = engine.generate(None, params, [5, 259, 6])
    assert reply["meta_info"]["forced_positions"] == [11]
    assert_greedy_drafts([each for each in drafts if each[1] > 3 + 11], head, tiny)


def test_a_head_rests_while_every_request_has_a_grammar(start, tiny):
    drafts = recorded_drafts(engine := start(tiny, **eagle(None)))
    replies = engine.generate(None, {"regex": "[ab]{20}", "n": 2}, PROMPTS[0])
    assert [len(each["text"]) for each in replies] == [20, 20] and not drafts


def test_a_head_guesses_among_the_tokens_that_were_sampled_most(start, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("sidecar.runner.resolved_config._LARGE_VOCAB", 0)
    head, size = Head(tiny.model), tiny.model.config.vocab_size
    drafts = recorded_drafts(engine := start(tiny, **eagle(str(head.save(tmp_path)))))

    def assert_drafts_among(ids, policy):
        drafts.clear()
        engine.generate(None, GREEDY | {"max_new_tokens": 12}, PROMPTS[0])
        for request, first, draft in drafts[:2]:
            tokens = request.tokens[:first]
            assert draft and draft == head.greedy_draft(policy.model, tokens, len(draft), ids)

    assert_drafts_among([*range(size // 3)], tiny)
    favoured = [*range(100, 100 + size // 3)]
    params = {"temperature": 5.0, "logit_bias": dict.fromkeys(favoured, 100), "n": 100}
    engine.generate(None, params | {"max_new_tokens": 1}, [[token] for token in range(20)])
    with engine.handover((trained := tiny.trained()).model):
        pass
    assert_drafts_among(favoured, trained)


def test_a_head_draws_with_the_noise_of_the_sample(start, few_words):
    """Of four tokens that are about as likely, a guess with other noise hits one in four."""
    tiny, _, folder = few_words
    engine = start(tiny, **arguments_for("head", folder))
    replies = engine.generate(None, {"n": 8, "temperature": 50.0, "max_new_tokens": 40}, [0, 1])
    proposed = total(replies, "spec_num_proposed_drafts")
    assert total(replies, "spec_num_correct_drafts") > 0.8 * proposed > 0


@pytest.mark.parametrize("drafter", ["ngram", "head"])
def test_a_drafting_step_is_launched_before_the_last_is_collected(start, few_words, drafter):
    tiny, _, folder = few_words
    engine = start(tiny, **arguments_for(drafter, folder))
    runner, slacks = core_of(engine).call(lambda core: core.executor.runner), []
    launch = runner.launch_with_drafts

    def noting(batch, sizes, slack, *rest):
        slacks.append((int(slack[0]), int(sizes[0])))
        return launch(batch, sizes, slack, *rest)

    runner.launch_with_drafts = noting
    engine.generate(None, {"max_new_tokens": 60}, [0, 1])
    unseen, drafted = zip(*slacks, strict=True)
    assert unseen[1:] == drafted[:-1] and max(unseen) >= 3


def test_a_trained_head_is_accepted_more_often_than_a_random_one(start, few_words):
    tiny, head, folder = few_words
    engine = start(tiny, **arguments_for("head", folder), speculative_draft_load_format="dummy")
    prompts = torch.randint(4, (24, 3), generator=torch.Generator().manual_seed(1))

    def rate():
        replies = engine.generate(None, GREEDY, prompts)
        return total(replies, "spec_num_correct_drafts") / total(replies, "spec_verify_ct")

    before = rate()
    engine.update_draft_weights(head.named_parameters())
    assert rate() > before + 0.5


@pytest.mark.parametrize("seconds_per_row", [0.0, 1.0])
def test_it_drafts_only_while_that_pays(start_on_cpu, tiny, monkeypatch, seconds_per_row):
    """The clock is made up: a step takes a second, and perhaps one more for each row."""
    engine = start_on_cpu(tiny, speculative_algorithm="NGRAM")
    runner, now = core_of(engine).call(lambda core: core.executor.runner), [0.0]
    launch = runner.launch_decode

    def timed(batch, *rest):
        now[0] += 1 + seconds_per_row * 2 * (len(batch.req_slots) - 1)
        return launch(batch, *rest)

    monkeypatch.setattr(runner, "launch_decode", timed)
    monkeypatch.setattr("sidecar.speculative.speculator.perf_counter", lambda: now[0])

    def steps_with_drafts(params):
        reply = engine.generate(None, params | {"max_new_tokens": 300, "ignore_eos": True}, [1])
        return reply["meta_info"].get("spec_verify_ct", 0), reply["meta_info"].get(
            "spec_num_correct_drafts", 0
        )

    steps, _ = steps_with_drafts({"temperature": 9.0})  # nothing repeats, as it finds out twice
    assert steps < 80
    steps_with_drafts(GREEDY)
    steps, accepted = steps_with_drafts(GREEDY)
    assert steps <= 4 if seconds_per_row else accepted > 150


def test_bad_arguments_are_refused_by_name(start_on_cpu, tinies, tiny, few_words):
    for arguments, cause in [
        ({"speculative_algorithm": "STANDALONE"}, "speculative_algorithm"),
        ({"speculative_num_steps": 3}, "needs speculative_algorithm EAGLE"),
        (NGRAM | {"speculative_num_draft_tokens": 65}, "speculative_num_draft_tokens"),
        (NGRAM | {"is_embedding": True}, "generates"),
        ({"speculative_algorithm": "EAGLE3"}, "needs speculative_draft_model_path"),
        (eagle(few_words[2]), "vocab_size is 4"),
        (eagle(str(tiny.path)), "is no EAGLE head: .*unknown tensor"),
    ]:
        with pytest.raises(sidecar.ConfigError, match=cause):
            start_on_cpu(tiny, **arguments)
    with pytest.raises(sidecar.WeightUpdateError, match="no draft head"):
        start_on_cpu(tiny).update_draft_weights(Head(tiny.model))
