"""The figures to log, against what the replies say and a clock that ticks once for each step."""

import itertools

import pytest

from tests.tiny import GREEDY, random_prompt


def test_each_call_covers_the_work_since_the_last(cpu_engine):
    assert not any(cpu_engine.stats().values())
    stopping = {"stop_token_ids": [*range(264)]}
    for params, share in ((GREEDY | {"n": 3}, 1), ([GREEDY | {"n": 3}, stopping], 0.75)):
        replies = cpu_engine.generate(None, params, [random_prompt(40), random_prompt(50)])
        stats, infos = cpu_engine.stats(), [each["meta_info"] for each in replies]
        tokens, cached, prompts = (
            sum(each[f"{kind}_tokens"] for each in infos)
            for kind in ("completion", "cached", "prompt")
        )
        assert (stats["samples"], stats["truncated_share"]) == (len(replies), share)
        assert (stats["generated_tokens"], stats["cache_hit_rate"]) == (tokens, cached / prompts)
        assert stats["tokens_per_second"] == pytest.approx(tokens / stats["seconds"])
    cpu_engine.logprobs(random_prompt(9))
    assert cpu_engine.stats()["samples"] == 0


def test_unfinished_tokens_count_once_and_are_not_truncated(cpu_engine):
    stream = cpu_engine.generate(None, GREEDY | {"max_new_tokens": 500}, [1], stream=True)
    next(stream)
    cpu_engine.pause_generation("in_place")
    before = cpu_engine.stats()["generated_tokens"]
    cpu_engine.abort_request(abort_all=True)
    cpu_engine.continue_generation()
    *_, reply = stream
    after = cpu_engine.stats()
    assert before == len(reply["output_ids"]) and after["generated_tokens"] == 0
    assert after["samples"] == (reply["meta_info"]["finish_reason"]["type"] != "abort")


def test_the_tail(cpu_engine, monkeypatch):
    monkeypatch.setattr("sidecar.core.engine_core.perf_counter_ns", itertools.count().__next__)
    lengths = [GREEDY | {"max_new_tokens": n} for n in (10, 10, 10, 40)]
    cpu_engine.generate(None, lengths, [[n] for n in range(4)])
    assert cpu_engine.stats()["tail_share"] == 30 / 41  # the last step only collects
    cpu_engine.generate(None, GREEDY, [1])
    assert cpu_engine.stats()["tail_share"] == 0
