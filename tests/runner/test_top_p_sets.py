"""On request, a reply has each draw's candidates, and logprobs among them alone, as slime needs."""

import pytest
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import sidecar
from tests.runner.top_p_sets import assert_truncated, top_p_sets
from tests.tiny import GREEDY, random_prompt

ASKED = {
    "custom_params": {"return_top_p_token_ids": True},
    "max_new_tokens": 12,
    "ignore_eos": True,
}


def test_sets_and_logprobs_are_those_of_transformers_warpers(start, tiny):
    engine = start(tiny, max_total_tokens=96)  # so that some are preempted
    cases = [
        ({"top_p": 0.6}, [TopPLogitsWarper(0.6)]),
        ({"top_k": 7, "top_p": 0.8}, [TopKLogitsWarper(7), TopPLogitsWarper(0.8)]),
        ({"min_p": 0.2}, [MinPLogitsWarper(0.2)]),
        ({"temperature": 0}, [TopKLogitsWarper(1)]),
    ]
    params = [GREEDY] + [ASKED | {"temperature": 0.7} | each for each, _ in cases]
    prompts = [random_prompt(10, seed) for seed in range(len(params))]
    plain, *replies = engine.generate(None, params, prompts, return_logprob=True)
    for reply, (_, warpers) in zip(replies, cases, strict=True):
        assert_truncated(tiny, reply, 0.7, warpers)
    assert "top_p_token_ids" not in plain["meta_info"]
    tiny.assert_greedy(plain)


def test_sets_follow_a_grammar_and_a_stream(start, tiny):
    engine = start(tiny, incremental_streaming_output=True)
    params = ASKED | {"top_p": 0.9, "regex": "[0-9]{5}", "stream_interval": 2}
    chunks = list(engine.generate("a", params, stream=True))
    assert [len(top_p_sets(chunk)) for chunk in chunks] == [2, 2, 2]
    digits = set(engine.get_tokenizer().encode("0123456789"))
    for token, kept in zip(chunks[0]["output_ids"], top_p_sets(chunks[0]), strict=True):
        assert token in kept
        assert set(kept) < digits


def test_without_truncation_there_are_no_sets(cpu_engine, tiny):
    reply = cpu_engine.generate("a", ASKED, return_logprob=True)
    assert "top_p_token_ids" not in reply["meta_info"]
    tiny.assert_logprobs(reply)


def test_sets_have_a_limit(cpu_engine, monkeypatch):
    monkeypatch.setattr("sidecar.runner.top_p_sets.MAX_IDS_PER_SAMPLE", 100)
    with pytest.raises(sidecar.RequestError, match="over 100 ids"):
        cpu_engine.generate("a", ASKED | {"top_p": 0.99})
