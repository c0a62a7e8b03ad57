"""Padding and a second BOS are refused, and what the engine itself sampled is not."""

import pytest
import transformers

import sidecar
from tests.tiny import BOS, EOS, GREEDY, TOOL, save_byte_tokenizer

PAD = TOOL


@pytest.fixture
def padding_engine(start_on_cpu, tiny, tmp_path):
    save_byte_tokenizer(tmp_path, adds_bos=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path, pad_token="<tool>")
    tokenizer.save_pretrained(tmp_path)
    return start_on_cpu(tiny, tokenizer_path=tmp_path)


@pytest.mark.parametrize("pad", ["<tool>", "</s>"])
def test_what_a_tokenizer_pads_is_refused(padding_engine, tmp_path, pad):
    engine = padding_engine
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path, pad_token=pad)
    left, right = (
        tokenizer(["abcd", short], padding=True, padding_side=side)["input_ids"]
        for side, short in [("left", "abc" if pad == "<tool>" else "ab"), ("right", "ab")]
    )
    session = {"id": engine.open_session()}
    after = session | {"rid": engine.generate("a", session_params=session)["meta_info"]["id"]}
    for call, cause in [
        (lambda: engine.generate(None, GREEDY, left), "at its start"),
        (lambda: engine.generate(None, GREEDY, right), "at its end"),
        (lambda: engine.generate(f"ab{pad}{pad}", GREEDY), "at its end"),
        (lambda: engine.generate(f"{pad}{pad}ab", GREEDY), "at its start"),
        (lambda: engine.generate(f"{pad}{pad}ab", GREEDY, session_params=after), "at its start"),
        (lambda: engine.logprobs(left), "at its start"),
        (lambda: engine.score(right[1], [[]], [5]), "at its end"),
    ]:
        with pytest.raises(sidecar.RequestError, match=f"padded with .* {cause}.*verbatim"):
            call()
    # Padding at the end changes no logprob before it.
    assert engine.logprobs(right)[1][:2] == pytest.approx(engine.logprobs(right[1][:3]), abs=1e-5)


def test_a_chat_may_be_cut_at_a_turns_end(padding_engine, tiny):
    tiny.assert_greedy(padding_engine.generate(None, GREEDY, [EOS, 5], return_logprob=True))


def test_an_eos_that_separates_texts_is_no_padding(start_on_cpu, tiny, tmp_path):
    save_byte_tokenizer(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path, sep_token="</s>")
    tokenizer.save_pretrained(tmp_path)
    engine = start_on_cpu(tiny, tokenizer_path=tmp_path)
    tiny.assert_greedy(engine.generate("q</s></s></s>", GREEDY, return_logprob=True))


def test_a_second_bos_is_refused(padding_engine):
    for arguments in ({"prompt": "<s>a"}, {"input_ids": [[BOS, 5], [BOS, BOS, 5]]}):
        with pytest.raises(sidecar.RequestError, match="two BOS"):
            padding_engine.generate(**arguments)


@pytest.mark.parametrize("token", [PAD, EOS, BOS])
def test_what_was_sampled_is_valid_input(padding_engine, tiny, token):
    engine, params = padding_engine, GREEDY | {"logit_bias": {token: 99}, "max_new_tokens": 3}
    prompt = [BOS] if token == BOS else [BOS, 5]
    assert engine.generate(None, params, prompt)["output_ids"] == [token] * 3
    for more in ([token] * 3, [token] * 3 + [6]):
        tiny.assert_greedy(engine.generate(None, GREEDY, prompt + more, return_logprob=True))
    with pytest.raises(sidecar.RequestError, match="verbatim"):
        engine.generate(None, GREEDY, [BOS, BOS, 6] if token == BOS else [BOS, 6, token, token])


def test_a_pad_token_with_another_meaning_may_stand_alone(start_on_cpu, tiny):
    engine = start_on_cpu(tiny, json_model_override_args={"pad_token_id": 0})
    assert engine.get_tokenizer().decode([0]) == "!"
    assert len(engine.generate(["Hi!", "!ls", "a</s>"], GREEDY)) == 3
    with pytest.raises(sidecar.RequestError, match="padded with 0"):
        engine.generate(None, GREEDY, [0, 0, 5])
