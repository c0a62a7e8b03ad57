import pytest
import torch

import sidecar
from tests.internals import core_of
from tests.tiny import GREEDY, assert_idle, random_prompt

PROMPT = random_prompt(70)


def assert_rows(rows, logprobs, ids):
    assert [row[1] for row in rows] == list(ids)
    assert [row[0] for row in rows] == pytest.approx(logprobs.tolist(), abs=1e-4)


@pytest.mark.parametrize(
    "params",
    [
        {"top_p": 0.8},
        {"top_k": 2},
        {"top_k": 1, "temperature": 0.6},
        {"temperature": 0.6},
        {"temperature": 1.5, "min_p": 0.3, "logit_bias": {"7": 4}, "frequency_penalty": 1},
    ],
    ids=str,
)
def test_logprobs_are_temperature_scaled_and_cover_the_whole_vocabulary(engine, tiny, params):
    params = params | {"n": 3, "max_new_tokens": 15}
    for reply in engine.generate(None, params, PROMPT, return_logprob=True):
        tiny.assert_logprobs(reply, params.get("temperature", 1))


@pytest.mark.parametrize("first", [0, 1, 16, 41, 69, 70])
@pytest.mark.parametrize("chunk", [9, 1024])
def test_prompt_logprobs_are_complete_twice_and_for_all_samples(start, tiny, first, chunk):
    engine = start(tiny, chunked_prefill_size=chunk)
    expected = tiny.logits(PROMPT).log_softmax(1)[range(69), PROMPT[1:]]
    params = {"temperature": 0.5, "n": 2, "max_new_tokens": 3}
    for _ in range(2):
        for reply in engine.generate(
            None, params, PROMPT, return_logprob=True, logprob_start_len=first
        ):
            rows = reply["meta_info"]["input_token_logprobs"]
            assert rows[:1] == [(None, token, None) for token in PROMPT[first : first + 1]]
            assert_rows(rows[1:], expected[first:], PROMPT[first + 1 :])
            tiny.assert_logprobs(reply, 0.5)
    assert_idle(engine)


def test_top_and_named_logprobs_for_prompt_and_output(engine, tiny):
    prompt = random_prompt(300)  # more than one block of rows
    replies = engine.generate(
        input_ids=[prompt, PROMPT, PROMPT],
        sampling_params={"temperature": 0.7, "max_new_tokens": 4},
        return_logprob=[True, False, True],
        logprob_start_len=[0, -1, -1],
        top_logprobs_num=[3, 0, 1],
        token_ids_logprob=[[9, 2], None, None],
    )
    meta = replies[0]["meta_info"]
    assert meta["input_top_logprobs"][0] is meta["input_token_ids_logprobs"][0] is None
    for side, skipped, expected in [
        ("input", 1, tiny.logits(prompt)[:-1].log_softmax(1)),
        ("output", 0, tiny.output_logprobs(replies[0], 0.7)),
    ]:
        tops, named = (meta[f"{side}_{kind}_logprobs"][skipped:] for kind in ("top", "token_ids"))
        for top_rows, named_rows, logprobs in zip(tops, named, expected, strict=True):
            assert_rows(top_rows, logprobs.topk(3).values, logprobs.topk(3).indices.tolist())
            assert_rows(named_rows, logprobs[[9, 2]], [9, 2])
    assert "output_token_logprobs" not in replies[1]["meta_info"]
    assert [len(rows) for rows in replies[2]["meta_info"]["output_top_logprobs"]] == [1] * 4
    assert replies[2]["meta_info"]["input_token_logprobs"] == []


def test_no_new_tokens_scores_a_prompt_that_fills_the_context(start, tiny):
    engine = start(tiny, context_length=70)
    reply = engine.generate(
        None, {"max_new_tokens": 0}, PROMPT, logprob_start_len=0, top_logprobs_num=1
    )
    meta = reply["meta_info"]
    assert reply["output_ids"] == meta["output_token_logprobs"] == meta["output_top_logprobs"] == []
    assert meta["finish_reason"] == {"type": "length", "length": 0}
    expected = tiny.logits(PROMPT).log_softmax(1)[range(69), PROMPT[1:]]
    assert_rows(meta["input_token_logprobs"][1:], expected, PROMPT[1:])


@pytest.mark.parametrize("position", ["prompt", "output"])
def test_a_row_that_is_not_finite_fails_only_its_own_call(start, tiny, position):
    engine = start(tiny)
    with core_of(engine).borrow() as core:  # an update would refuse this
        core.weights.tensors["model.embed_tokens.weight"][260] = torch.nan
        core.weights.wait_for_writes()
    healthy = engine.generate(
        None, GREEDY | {"max_new_tokens": 60}, [1, 2, 3], return_logprob=True, stream=True
    )
    with pytest.raises(sidecar.RequestError, match="NaN or infinite"):
        if position == "prompt":
            engine.generate(None, {"n": 2}, [1, 260, 3], logprob_start_len=0)
        else:
            engine.generate(None, {"logit_bias": {260: 100}, "top_p": 0.5}, [1, 2])
    tiny.assert_greedy(list(healthy)[-1])
    assert_idle(engine)
