"""Which tokens come out, held to transformers' logits processors."""

import math
from collections import Counter

import pytest
import torch
import transformers
from scipy import stats

import sidecar
from tests.tiny import GREEDY, random_prompt

PROMPT = random_prompt(20)


def exact_distribution(tiny, prompt, output, params):
    ids = torch.tensor([prompt + output])
    logits = tiny.logits(prompt + output)[-1:]
    if "repetition_penalty" in params:
        penalty = transformers.RepetitionPenaltyLogitsProcessor(params["repetition_penalty"])
        logits = penalty(ids, logits)
    for token, count in Counter(output).items():
        logits[0, token] -= params.get("presence_penalty", 0)
        logits[0, token] -= params.get("frequency_penalty", 0) * count
    for token, bias in params.get("logit_bias", {}).items():
        logits[0, token] += bias
    logits /= params.get("temperature") or 1
    for name, warper in [
        ("top_k", transformers.TopKLogitsWarper),
        ("top_p", transformers.TopPLogitsWarper),
        ("min_p", transformers.MinPLogitsWarper),
    ]:
        if name in params:
            logits = warper(params[name])(ids, logits)
    return logits[0].softmax(0)


def assert_frequencies(outcomes, probabilities):
    counts = torch.bincount(torch.tensor(outcomes), minlength=len(probabilities)).double()
    assert not counts[probabilities == 0].any()
    expected = probabilities * len(outcomes)
    # Rare outcomes are pooled with their neighbours in rank, so each bin expects enough.
    order = expected.argsort()
    bins = (expected[order].cumsum(0) // 25).long().unique(return_inverse=True)[1]
    pooled = [torch.bincount(bins, each[order]) for each in (counts, expected)]
    is_possible = pooled[1] > 0
    assert is_possible.sum() > 1
    assert stats.chisquare(*(each[is_possible] for each in pooled)).pvalue > 1e-3


@pytest.mark.parametrize(
    "params",
    [
        {},
        {"temperature": 0.6},
        {"top_k": 7},
        {"top_p": 0.5},
        {"min_p": 0.2, "temperature": 1.4},
        {"top_k": 30, "top_p": 0.7, "min_p": 0.1, "temperature": 0.8},
        {"repetition_penalty": 1.8, "logit_bias": {3: 7.0, 5000: 6.0, 9: -math.inf}},
    ],
    ids=str,
)
def test_frequencies_pass_a_chi_square_test(start, tinies, params):
    tiny = tinies("llama", vocab_size=9000)  # three of the sampler's chunks
    engine = start(tiny, max_running_requests=256, max_total_tokens=8192)
    replies = engine.generate(None, params | {"n": 4000, "max_new_tokens": 1}, PROMPT)
    tokens = [reply["output_ids"][0] for reply in replies]
    assert_frequencies(tokens, exact_distribution(tiny, PROMPT, [], params))


def test_successive_draws_are_independent(engine, tiny):
    params = {"top_k": 3, "presence_penalty": 1.0, "ignore_eos": True}
    exact = {}
    first = exact_distribution(tiny, PROMPT, [], params)
    for a in first.nonzero()[:, 0].tolist():
        second = exact_distribution(tiny, PROMPT, [a], params)
        exact |= {(a, b): first[a] * second[b] for b in second.nonzero()[:, 0].tolist()}
    replies = engine.generate(None, params | {"n": 1500, "max_new_tokens": 2}, PROMPT)
    outcomes = [list(exact).index(tuple(reply["output_ids"])) for reply in replies]
    assert_frequencies(outcomes, torch.stack(list(exact.values())))


@pytest.mark.parametrize("max_total_tokens", [4096, 144], ids=["roomy", "preempting"])
def test_penalties_are_exact_at_every_step(start, tiny, max_total_tokens):
    few_tokens = {"logit_bias": dict.fromkeys(range(12), 6.0)}
    cases = [
        {"repetition_penalty": 1.7},
        few_tokens | {"frequency_penalty": 0.4},
        few_tokens | {"presence_penalty": 1.5},
        {},
        few_tokens | {"repetition_penalty": 0.8, "frequency_penalty": 0.9, "presence_penalty": -1},
    ]
    replies = start(tiny, max_total_tokens=max_total_tokens).generate(
        input_ids=[PROMPT] * len(cases),
        sampling_params=[GREEDY | {"max_new_tokens": 70} | case for case in cases],
        return_logprob=True,
    )
    retractions = sum(reply["meta_info"]["num_retractions"] for reply in replies)
    assert (retractions > 0) == (max_total_tokens < 4096)
    for case, reply in zip(cases, replies, strict=True):
        output = reply["output_ids"]
        for step, token in enumerate(output):
            assert token == exact_distribution(tiny, PROMPT, output[:step], case).argmax()
        tiny.assert_logprobs(reply)


def outputs(engine, prompts, **params):
    replies = engine.generate(None, {"max_new_tokens": 12, "ignore_eos": True} | params, prompts)
    return [tuple(reply["output_ids"]) for reply in replies]


def test_a_seeded_group_differs_within_and_repeats_as_a_whole(engine):
    group = outputs(engine, PROMPT, n=8, sampling_seed=1)
    assert len(set(group)) == 8
    assert outputs(engine, PROMPT, n=8, sampling_seed=1) == group
    assert set(outputs(engine, PROMPT, n=8, sampling_seed=2)).isdisjoint(group)


def test_copies_under_an_engine_seed_differ_and_repeat_across_runs(start, tiny):
    first, second, other = (start(tiny, random_seed=seed) for seed in (5, 5, 6))
    group = outputs(first, [PROMPT] * 8)
    assert len(set(group)) == 8
    assert outputs(second, [PROMPT] * 8) == group
    assert set(outputs(first, [PROMPT] * 8)).isdisjoint(group)
    assert set(outputs(other, [PROMPT] * 8)).isdisjoint(group)


def test_draws_do_not_depend_on_neighbours_or_preemption(start, tiny):
    params = {"sampling_seed": 3, "top_p": 0.9, "max_new_tokens": 70}
    prompts = [random_prompt(20, seed) for seed in range(5)]
    roomy = start(tiny)
    alone = [outputs(roomy, [prompt], **params)[0] for prompt in prompts]
    assert outputs(start(tiny, max_total_tokens=200), prompts, **params) == alone


def test_different_prompts_under_one_seed_draw_their_own_noise(cpu_engine):
    """At this temperature the logits count for nothing, so a sample shows only its noise."""
    params = {"sampling_seed": 1, "temperature": 1e6}
    prompts = [random_prompt(10, seed) for seed in range(6)]
    drawn = outputs(cpu_engine, prompts, **params)
    assert len(set(drawn)) == 6
    assert outputs(cpu_engine, prompts[::-1], **params) == drawn[::-1]
    assert outputs(cpu_engine, prompts[3:4], **params) == drawn[3:4]
    embeds = [*torch.randn(3, 10, 64, generator=torch.Generator().manual_seed(0))]
    replies = cpu_engine.generate(None, params | {"max_new_tokens": 12}, input_embeds=embeds)
    assert len({tuple(each["output_ids"]) for each in replies}) == 3


def test_copies_under_one_seed_never_draw_the_same_samples(cpu_engine):
    copies = outputs(cpu_engine, [PROMPT] * 3, sampling_seed=1, n=2)
    assert len(set(copies)) == 6
    mixed = outputs(cpu_engine, [[5], PROMPT, [6], PROMPT, PROMPT], sampling_seed=1, n=2)
    assert mixed[2:4] + mixed[6:] == copies
    assert outputs(cpu_engine, PROMPT, sampling_seed=1, n=2) == copies[:2]
    each = [{"sampling_seed": seed, "max_new_tokens": 2} for seed in (1, 2, 1)]
    with pytest.raises(sidecar.RequestError, match="prompts 0 and 2 .* same sampling_seed"):
        cpu_engine.generate(None, each, [PROMPT] * 3)
    assert len(cpu_engine.generate(None, [p | {"temperature": 0} for p in each], [PROMPT] * 3)) == 3
