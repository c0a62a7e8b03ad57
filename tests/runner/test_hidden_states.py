"""Hidden states, entropies and values, against transformers' forward pass."""

import pytest
import torch
import transformers

import sidecar
from tests.speculative.drafters import NGRAM, total
from tests.tiny import BOS, GREEDY, make_tiny, random_prompt

STATES = {"enable_return_hidden_states": True}
PROMPTS = [random_prompt(70), random_prompt(70)[:40] + [5] * 9, [3]]


def assert_states(tiny, reply):
    ids = torch.tensor([reply["prompt_ids"] + reply["output_ids"][:-1]])
    expected = tiny.model.base_model(ids, use_cache=False).last_hidden_state[0]
    prompt, *later = reply["meta_info"]["hidden_states"]
    assert len(prompt) == len(reply["prompt_ids"])
    torch.testing.assert_close(torch.tensor(prompt + later), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["llama", "qwen3.5", "gpt2"])
def test_states_in_groups_chunks_and_after_preemption(start, tinies, family):
    small = {"max_total_tokens": 208, "chunked_prefill_size": 30}
    engine = start(tiny := tinies(family), **STATES | small)
    engine.generate(None, GREEDY, PROMPTS[0])  # a cached prompt has no states
    params = {"n": 2, "max_new_tokens": 60, "ignore_eos": True}
    replies = engine.generate(None, params, PROMPTS, return_hidden_states=[True, True, False])
    assert total(replies, "num_retractions")
    for reply in replies[:4]:
        assert_states(tiny, reply)
        assert "output_token_logprobs" not in reply["meta_info"]
    assert "hidden_states" not in replies[4]["meta_info"]


@pytest.mark.parametrize("penalty", [0, 1e-6])
def test_states_along_drafts(start, tiny, penalty):
    engine, params = start(tiny, **STATES | NGRAM), GREEDY | {"presence_penalty": penalty}
    engine.generate(None, params, PROMPTS)
    replies = engine.generate(None, params, PROMPTS, return_hidden_states=True)
    assert total(replies, "spec_num_correct_drafts")
    for reply in replies:
        assert_states(tiny, reply)


def test_states_beside_logprobs_in_a_stream_and_without_new_tokens(start, tiny):
    engine, options = start(tiny, **STATES), {"logprob_start_len": 60, "top_logprobs_num": 2}
    plain = engine.generate(None, GREEDY, PROMPTS[0], **options)["meta_info"]
    *early, last = engine.generate(
        None, GREEDY, PROMPTS[0], stream=True, return_hidden_states=True, **options
    )
    assert_states(tiny, last)
    assert not any("hidden_states" in each["meta_info"] for each in early)
    for key in ("input_token_logprobs", "input_top_logprobs"):
        rows = [torch.tensor(numbers(x[key][1:])) for x in (last["meta_info"], plain)]
        torch.testing.assert_close(*rows, atol=1e-4, rtol=0)
    for reply in engine.generate(None, {"max_new_tokens": 0}, PROMPTS, return_hidden_states=True):
        assert_states(tiny, reply)


def numbers(rows):
    return [numbers(row) if isinstance(row, list) else row[:2] for row in rows]


def test_states_that_cannot_be_given_are_refused(start_on_cpu, cpu_engine, tiny):
    with pytest.raises(sidecar.RequestError, match="needs enable_return_hidden_states"):
        cpu_engine.generate(None, GREEDY, [1], return_hidden_states=True)
    engine = start_on_cpu(tiny, **STATES)
    with pytest.raises(sidecar.RequestError, match="return_hidden_states.*last"):
        engine.generate(None, GREEDY, [1], return_hidden_states="last")
    with pytest.raises(sidecar.RequestError, match="could give 294912000 numbers"):
        engine.generate(None, {"n": 9000, "max_new_tokens": None}, [1], return_hidden_states=True)


def test_entropies_are_those_of_the_logprobs(engine, tiny):
    params = {"temperature": 0.6, "top_k": 3, "max_new_tokens": 6, "ignore_eos": True}
    reply = engine.generate(None, params, PROMPTS[1], return_entropy=True, logprob_start_len=44)
    info, of_prompt = reply["meta_info"], tiny.logits(PROMPTS[1]).log_softmax(1)[44:-1]
    assert info["input_token_entropies"][0] is None
    for actual, rows in [
        (info["output_token_entropies"], tiny.output_logprobs(reply, 0.6)),
        (info["input_token_entropies"][1:], of_prompt),
    ]:
        assert actual == pytest.approx((-rows.exp() * rows).sum(1).tolist(), abs=1e-4)


def test_texts_in_logprobs(engine):
    ids = [BOS, *engine.get_tokenizer().encode("ab")]
    options = {"logprob_start_len": 0, "token_ids_logprob": ids[:2]}
    info = engine.generate(None, GREEDY, ids, return_text_in_logprobs=True, **options)["meta_info"]
    assert [row[2] for row in info["input_token_logprobs"]] == ["<s>", "a", "b"]
    assert [row[2] for row in info["output_token_ids_logprobs"][0]] == ["<s>", "a"]
    info = engine.generate(None, GREEDY, ids, return_text_in_logprobs=True)["meta_info"]
    assert "output_token_logprobs" not in info


@pytest.mark.parametrize("family", ["qwen3", "qwen3-next"])
def test_a_critics_values(start, tmp_path, family):
    kind = transformers.AutoModelForSequenceClassification
    tiny = make_tiny(tmp_path, family, kind, num_labels=1, pad_token_id=259)
    engine = start(tiny, skip_tokenizer_init=True, chunked_prefill_size=30)
    sequences, starts = [*PROMPTS, PROMPTS[0], [*PROMPTS[1], 259, 259]], [50, 1, 1, 69, 45]
    for critic in (tiny.model, tiny.trained().model):
        engine.update_weights_from_model(critic)
        for ids, first, actual in zip(
            sequences, starts, engine.values(sequences, starts), strict=True
        ):
            hidden = critic.model(torch.tensor([ids]), use_cache=False).last_hidden_state
            expected = critic.score(hidden)[0, first - 1 : -1, 0]
            assert actual == pytest.approx(expected.tolist(), abs=1e-4)


def test_values_need_a_critic(start_on_cpu, cpu_engine, tmp_path):
    with pytest.raises(sidecar.RequestError, match="values needs a classifier"):
        cpu_engine.values([1, 2])
    tiny = make_tiny(tmp_path, "qwen3", transformers.AutoModelForSequenceClassification)
    with pytest.raises(sidecar.RequestError, match="has one label"):
        start_on_cpu(tiny, skip_tokenizer_init=True).values([1, 2])
