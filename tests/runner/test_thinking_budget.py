"""A thought ends at its budget, and all else is sampled as without one."""

import pytest

import sidecar
from sidecar import training
from tests.speculative.drafters import NGRAM, total
from tests.tiny import GREEDY, TOOL, random_prompt, with_thinking_tags

OPEN, CLOSE = 259, 260


@pytest.fixture(scope="module")
def thinker(tinies, tmp_path_factory):
    return with_thinking_tags(tinies("llama"), tmp_path_factory.mktemp("thinker"))


def due_positions(reply, budget):
    ids, due, first = reply["prompt_ids"] + reply["output_ids"], [], len(reply["prompt_ids"])
    for end in range(first, len(ids)):
        ends = [place for place in range(end) if 256 <= ids[place] <= CLOSE and ids[place] != OPEN]
        opens = [place for place in range(max(ends, default=0), end) if ids[place] == OPEN]
        if opens and end - (first if first in opens else opens[0]) > budget:
            due.append(end - first)
    return due


@pytest.mark.parametrize("arguments", [{}, {"max_total_tokens": 160}, NGRAM])
def test_thoughts_end_exactly_where_they_are_due(start, thinker, arguments):
    engine, budgets = start(thinker, **arguments), [1, 2, 3, 5, 9]
    prompts = [random_prompt(20, n) + [OPEN] * (n % 2) + [7, 8] for n in budgets]
    params = {"max_new_tokens": 60, "ignore_eos": True, "logit_bias": {OPEN: 4}, "sampling_seed": 1}
    each = [params | {"thinking_budget": budget} for budget in budgets]
    engine.generate(None, each, prompts)  # for the drafts
    replies = engine.generate(None, each, prompts, return_logprob=True)
    assert bool(total(replies, "spec_num_correct_drafts")) == (arguments == NGRAM)
    frees = engine.generate(None, params, prompts)
    for reply, budget, free in zip(replies, budgets, frees, strict=True):
        forced = reply["meta_info"]["forced_positions"]
        assert forced and forced == due_positions(reply, budget)
        assert {reply["output_ids"][place] for place in forced} == {CLOSE}
        assert reply["output_ids"][: forced[0]] == free["output_ids"][: forced[0]]
        thinker.assert_logprobs(reply)


def test_opening_a_thought_again_buys_no_more_tokens(start_on_cpu, thinker):
    params = GREEDY | {"thinking_budget": 2, "max_new_tokens": 4, "logit_bias": {OPEN: 100}}
    reply = start_on_cpu(thinker).generate(None, params, [7])
    assert reply["output_ids"] == [OPEN, OPEN, OPEN, CLOSE]


@pytest.mark.parametrize("mark", [CLOSE, TOOL])
def test_a_thought_that_the_prompt_has_closed(start, thinker, mark):
    params = GREEDY | {"thinking_budget": 1, "logit_bias": {OPEN: -100}}
    reply = start(thinker).generate(None, params, [OPEN, 1, 2, mark, 3], return_logprob=True)
    assert reply["meta_info"]["forced_positions"] == []
    thinker.assert_greedy(reply)


@pytest.mark.in_process
def test_the_budget_overrules_a_processor(start, thinker):
    def only_five(logits, _):
        logits[:, 5] += 100
        return logits

    params = GREEDY | {"thinking_budget": 2, "max_new_tokens": 4}
    reply = start(thinker).generate(
        None, params, [OPEN], custom_logit_processor=only_five, return_logprob=True
    )
    assert reply["output_ids"] == [5, 5, CLOSE, 5]
    thinker.assert_logprobs(reply)


def test_a_forced_token_is_not_trained_on(start_on_cpu, thinker):
    params = GREEDY | {"thinking_budget": 2, "max_new_tokens": 4, "logit_bias": {5: 100}}
    reply = start_on_cpu(thinker).generate(None, params, [OPEN], return_logprob=True)
    sampled = [row[0] for row in reply["meta_info"]["output_token_logprobs"] if row[1] == 5]
    (trained,) = training.logprobs(thinker.model, [reply])
    assert len(sampled) == 3 and trained.tolist() == pytest.approx(sampled, abs=1e-4)


@pytest.mark.parametrize(
    ("params", "cause"),
    [
        ({}, "a tokenizer with the tokens <think>"),
        ({"thinking_budget": 0}, "thinking_budget=0"),
        ({"regex": "a"}, "does not go with regex"),
        ({"top_k": 3, "custom_params": {"return_top_p_token_ids": True}}, "does not go with ret"),
    ],
)
def test_what_is_refused(cpu_engine, params, cause):
    with pytest.raises(sidecar.RequestError, match=cause):
        cpu_engine.generate("a", {"thinking_budget": 5} | params)
