import random

import pytest

import sidecar
from tests.tiny import BOS, GREEDY, make_tiny, random_prompt, save_byte_tokenizer


def whole(reply):
    return reply["prompt_ids"] + reply["output_ids"]


def test_turns_keep_exact_ids_hit_the_cache_and_get_one_bos(start, tmp_path):
    tiny = make_tiny(tmp_path, "llama")
    save_byte_tokenizer(tmp_path, adds_bos=True)
    engine = start(tiny)
    session = engine.open_session(1000)
    first = engine.generate("a" * 40, GREEDY, session_params={"id": session})
    tokenizer = engine.get_tokenizer()
    assert tokenizer.encode(first["text"])[1:] != first["output_ids"]  # text would lose them
    after = {"id": session, "rid": first["meta_info"]["id"]}
    second = engine.generate("b", GREEDY, session_params=after, return_logprob=True)
    assert second["prompt_ids"] == whole(first) + tokenizer.encode("b", add_special_tokens=False)
    assert second["prompt_ids"][0] == BOS
    assert second["meta_info"]["cached_tokens"] == 48
    tiny.assert_greedy(second)
    assert engine.generate("", GREEDY, session_params=after)["prompt_ids"] == whole(first)


def test_random_branching_agrees_with_a_plain_record_of_each_turn(cpu_engine):
    draw, session = random.Random(0), cpu_engine.open_session()
    replies, parents = {}, {}

    def is_below(rid, ancestor):
        return rid is not None and (parents[rid] == ancestor or is_below(parents[rid], ancestor))

    for step in range(60):
        rid = draw.choice([None, *replies, *replies])
        drops, replaces = draw.random() < 0.3, draw.random() < 0.15
        history = (replies[rid]["prompt_ids"] if drops else whole(replies[rid])) if rid else []
        offset = draw.randint(-len(history), len(history)) * (draw.random() < 0.3)
        options = {"rid": rid, "offset": offset, "drop_previous_output": drops, "replace": replaces}
        new, params = random_prompt(3, step), {"max_new_tokens": 2, "n": 2}
        samples = cpu_engine.generate(None, params, new, session_params={"id": session} | options)
        for gone in [each for each in replies if replaces and is_below(each, rid)]:
            del replies[gone]
            with pytest.raises(sidecar.RequestError, match="no finished turn"):
                cpu_engine.generate("a", session_params={"id": session, "rid": gone})
        for reply in samples:
            assert reply["prompt_ids"] == history[: offset or None] + new
            replies[reply["meta_info"]["id"]], parents[reply["meta_info"]["id"]] = reply, rid


def test_a_first_turn_may_ask_to_cut_the_last_token(cpu_engine):
    session = {"id": cpu_engine.open_session(), "offset": -1}
    first = cpu_engine.generate(None, GREEDY, [1, 2], session_params=session)
    after = session | {"rid": first["meta_info"]["id"]}
    second = cpu_engine.generate(None, GREEDY, [3], session_params=after)
    assert (first["prompt_ids"], second["prompt_ids"]) == ([1, 2], [*whole(first)[:-1], 3])


def test_a_batch_may_replace_turns_under_their_own_names(cpu_engine):
    session = {"id": cpu_engine.open_session(), "replace": True}
    for prompts in ([[1], [2]], [[3], [4]]):
        replies = cpu_engine.generate(None, GREEDY, prompts, rid=["x", "y"], session_params=session)
    for rid, reply in zip("xy", replies, strict=True):
        after = cpu_engine.generate("", GREEDY, session_params=session | {"rid": rid})
        assert after["prompt_ids"] == whole(reply)


def test_misuse_is_refused_and_loses_no_turn(cpu_engine, monkeypatch):
    monkeypatch.setattr("sidecar.frontend.sessions.MAX_SESSIONS", 2)
    monkeypatch.setattr("sidecar.frontend.sessions.MAX_TURNS", 3)
    assert [cpu_engine.open_session(9, name) for name in "aab"] == ["a", None, "b"]
    with pytest.raises(sidecar.EngineStateError, match="2 sessions are open"):
        cpu_engine.open_session()
    first = cpu_engine.generate("a", GREEDY, rid="one", session_params={"id": "a"})
    for arguments, cause in [
        ({"session_params": {"id": "c"}}, "no open session"),
        ({"session_params": {"id": "b", "rid": "one"}}, "no finished turn"),
        ({"session_params": {"id": "a", "rid": "one", "offset": 10}}, "has 9 tokens"),
        ({"session_params": {"id": "a", "replce": True}}, "did you mean 'replace'"),
        ({"session_params": "a"}, "must be a dict"),
        ({"session_params": {"id": "a"}, "rid": "one"}, "names an earlier turn"),
        ({"session_params": {"id": "a"}, "sampling_params": {"n": 3}}, "at most 3 turns"),
        ({"session_params": {"id": "a", "replace": True}, "top_logprobs_num": -1}, "top_logprobs"),
    ]:
        with pytest.raises(sidecar.RequestError, match=cause):
            cpu_engine.generate("a", **arguments)
    batch = cpu_engine.generate(
        None, GREEDY, [[1], [2]], session_params=[{"id": "a", "rid": "one"}, None]
    )
    assert [reply["prompt_ids"] for reply in batch] == [[*whole(first), 1], [2]]
    cpu_engine.close_session("a")
    with pytest.raises(sidecar.RequestError, match="no open session"):
        cpu_engine.close_session("a")
    assert cpu_engine.open_session(9, "a") == "a"


def test_at_a_limit_a_new_turn_is_refused_and_no_old_one_is_lost(cpu_engine, monkeypatch):
    monkeypatch.setattr("sidecar.frontend.sessions.MAX_TOKENS_IN_ALL", 18)
    monkeypatch.setattr("sidecar.frontend.sessions.MAX_TURNS_IN_ALL", 4)
    monkeypatch.setattr("sidecar.frontend.sessions.MAX_TURNS", 3)
    old, new = ({"id": cpu_engine.open_session(9, name)} for name in ("old", "new"))
    with pytest.raises(sidecar.RequestError, match="at most 3 turns"):
        cpu_engine.generate(["a"] * 4, GREEDY, session_params=old)
    first, _ = cpu_engine.generate(["a", "b"], GREEDY, rid=["x", "y"], session_params=old)
    with pytest.raises(sidecar.EngineStateError, match="18 tokens; close some.*old, new"):
        cpu_engine.generate("a", GREEDY, session_params=new)
    cpu_engine.close_session("new")
    monkeypatch.setattr("sidecar.frontend.sessions.MAX_TOKENS_IN_ALL", 27)
    second = cpu_engine.generate("", GREEDY, session_params=old | {"rid": "x"})
    assert second["prompt_ids"] == whole(first)
    new = {"id": cpu_engine.open_session()}
    with pytest.raises(sidecar.EngineStateError, match="at most 4 turns"):
        cpu_engine.generate(["a", "b"], GREEDY, session_params=new)
    cpu_engine.close_session("old")
    assert len(cpu_engine.generate(["a", "b", "c"], GREEDY, session_params=new)) == 3
