"""Where a sample ends, and what its text then is."""

import json
import shutil

import pytest

from tests.tiny import EOS, GREEDY, NUM_TOKENIZER_IDS, TOOL, assert_idle, random_prompt

PROMPT = random_prompt(10)


def saying(token, **params):
    return {"logit_bias": {token: 100}, "max_new_tokens": 5} | params


def letters(engine, **params):
    """Seeded parameters that give text over a small alphabet."""
    bias = dict.fromkeys(engine.get_tokenizer().encode("abc "), 50)
    return {"logit_bias": bias, "temperature": 3, "sampling_seed": 0, "max_new_tokens": 60} | params


def test_every_eos_of_the_generation_config_and_the_tokenizer_stops(start, tiny, tmp_path):
    shutil.copytree(tiny.path, tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"eos_token_id": 10}))
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [10, 11]}))
    engine = start(tmp_path)
    for token in (10, 11, EOS):
        reply = engine.generate(None, saying(token), PROMPT, return_logprob=True)
        assert (reply["output_ids"], reply["text"]) == ([token], "")
        assert reply["meta_info"]["finish_reason"] == {"type": "stop", "matched": token}
        tiny.assert_logprobs(reply)
        reply = engine.generate(None, saying(token, ignore_eos=True), PROMPT)
        assert reply["output_ids"] == [token] * 5
        assert reply["meta_info"]["finish_reason"] == {"type": "length", "length": 5}


def test_an_eos_from_the_overrides_stops(start_on_cpu, tiny):
    engine = start_on_cpu(tiny, json_model_override_args={"eos_token_id": 12})
    reply = engine.generate(None, saying(12), PROMPT)
    assert reply["meta_info"]["finish_reason"] == {"type": "stop", "matched": 12}


def test_a_stop_token_in_mid_decode_ends_exactly_there(engine, tiny):
    params = {"max_new_tokens": 40, "ignore_eos": True, "sampling_seed": 0, "n": 6}
    free = [reply["output_ids"] for reply in engine.generate(None, params, PROMPT)]
    stops = {output[5 * sample + 3] for sample, output in enumerate(free)}
    replies = engine.generate(None, params | {"stop_token_ids": stops}, PROMPT, return_logprob=True)
    for output, reply in zip(free, replies, strict=True):
        end = next(step for step, token in enumerate(output) if token in stops)
        assert reply["output_ids"] == output[: end + 1]
        tiny.assert_logprobs(reply)
    assert_idle(engine)


@pytest.mark.parametrize(("token", "params"), [(EOS, {}), (40, {"stop_token_ids": [40]})])
def test_min_new_tokens_bans_stops_until_then(engine, tiny, token, params):
    reply = engine.generate(
        None, saying(token, min_new_tokens=3, **params), PROMPT, return_logprob=True
    )
    assert len(reply["output_ids"]) == 4
    assert reply["output_ids"].index(token) == 3
    tiny.assert_logprobs(reply)


@pytest.mark.parametrize("min_new_tokens", [0, 20])
def test_a_stop_string_trims_the_text_and_keeps_the_ids(engine, min_new_tokens):
    free = engine.generate("x", letters(engine))
    stop = free["text"][4:6]
    start = free["text"].index(stop, max(min_new_tokens - 1, 0))
    params = letters(engine, stop=["never", stop], min_new_tokens=min_new_tokens)
    reply = engine.generate("x", params)
    assert reply["meta_info"]["finish_reason"] == {"type": "stop", "matched": stop}
    assert reply["output_ids"] == free["output_ids"][: start + 2]
    assert reply["text"] == free["text"][:start]
    assert (
        engine.generate("x", params | {"no_stop_trim": True})["text"] == free["text"][: start + 2]
    )
    texts = [chunk["text"] for chunk in engine.generate("x", params, stream=True)]
    assert all(reply["text"].startswith(text) for text in texts)
    assert texts[-1] == reply["text"]


def test_special_tokens_are_skipped_unless_asked_for(cpu_engine):
    def text(token, **params):
        return cpu_engine.generate("x", saying(token, max_new_tokens=2, **params))["text"]

    assert text(TOOL) == ""
    assert text(TOOL, skip_special_tokens=False) == "<tool><tool>"
    assert text(EOS, skip_special_tokens=False) == ""
    assert text(EOS, skip_special_tokens=False, no_stop_trim=True) == "</s>"
    assert cpu_engine.generate("x", saying(TOOL, stop="<tool>"))["output_ids"] == [TOOL]


@pytest.mark.parametrize(
    ("said", "stop", "text"),
    [
        ("ak<tool>b", "k<tool>", "a"),
        ("a<tool>kb", "<tool>k", "a"),
        ("<tool>ak<tool>kk<tool>b", "kk<tool>", "ak"),
        ("ak</s>", "k</s>", "a"),  # its last token would have stopped the sample anyway
    ],
)
@pytest.mark.in_process
def test_a_stop_string_with_a_special_token_is_trimmed(cpu_engine, said, stop, text):
    ids = cpu_engine.get_tokenizer().encode(said)

    def say(logits, params):
        logits[0, ids[min(len(params[0]["__req__"].output_ids), len(ids) - 1)]] = 1e4
        return logits

    call = {"prompt": "x", "sampling_params": {"stop": stop}, "custom_logit_processor": say}
    reply = cpu_engine.generate(**call)
    assert (reply["text"], reply["meta_info"]["finish_reason"]["matched"]) == (text, stop)
    assert cpu_engine.get_tokenizer().decode(reply["output_ids"]) == said.removesuffix("b")
    chunks = [each["text"] for each in cpu_engine.generate(**call, stream=True)]
    assert chunks[-1] == text and all(map(text.startswith, chunks))


def test_ids_beyond_the_tokenizer_decode_and_are_valid_input(engine, tiny):
    token = NUM_TOKENIZER_IDS + 2
    reply = engine.generate(None, saying(token, stop="zzz"), PROMPT, return_logprob=True)
    assert (reply["output_ids"], reply["text"]) == ([token] * 5, "")
    tiny.assert_logprobs(reply)
    tiny.assert_greedy(
        engine.generate(None, GREEDY, PROMPT + reply["output_ids"], return_logprob=True)
    )


def test_a_request_that_outgrows_the_pool_ends_with_length(start, tiny):
    engine = start(tiny, max_total_tokens=64)
    params = GREEDY | {"max_new_tokens": None, "n": 2}
    for reply in engine.generate(None, params, PROMPT, return_logprob=True):
        assert reply["meta_info"]["finish_reason"] == {"type": "length", "length": 55}
        tiny.assert_greedy(reply)
    assert_idle(engine)


def test_a_stop_string_does_not_match_within_a_skipped_special_token(cpu_engine):
    params = GREEDY | {"logit_bias": {TOOL: 99}, "stop": "o"}
    for skips, ending in [(True, "length"), (False, "stop")]:
        reply = cpu_engine.generate("a", params | {"skip_special_tokens": skips})
        assert reply["meta_info"]["finish_reason"]["type"] == ending
