"""A bad call fails at once, names its cause, and disturbs nobody."""

import math

import pytest

import sidecar
from tests.tiny import GREEDY, VOCAB, assert_idle, random_prompt

BAD_CALLS = [
    ({"prompt": ""}, "prompt has no tokens"),
    ({"prompt": ["fine", ""]}, r"prompt 1: prompt has no tokens"),
    ({"prompt": []}, "non-empty list"),
    ({"prompt": [1, 2]}, "go in input_ids"),
    ({"prompt": [{"role": "user", "content": "hi"}]}, "apply_chat_template"),
    ({"prompt": "\ud800"}, "not valid Unicode"),
    ({"prompt": "x" * 200_000}, "200000 characters"),
    ({}, "either (prompt|text) or input_ids"),
    ({"prompt": "a", "input_ids": [1]}, "either prompt or input_ids"),
    ({"input_ids": []}, "input_ids has no tokens"),
    ({"input_ids": [[1], []]}, r"prompt 1: input_ids has no tokens"),
    ({"input_ids": [1, -1]}, "token id -1"),
    (
        {"input_ids": [[1], [VOCAB]]},
        rf"prompt 1: input_ids has token id {VOCAB}.*vocabulary of {VOCAB}",
    ),
    ({"input_ids": [2**40]}, "list of token ids"),
    ({"input_ids": [1.5]}, "list of token ids"),
    ({"input_ids": [1, None]}, "list of token ids"),
    ({"input_ids": [[[1]]]}, "list of token ids"),
    ({"input_ids": "text"}, "list of token ids"),
    ({"input_ids": b"text"}, "input_ids .*bytes"),
    ({"prompt": ["a", "b"], "sampling_params": [{}]}, "1 entries for 2 prompts"),
    ({"prompt": "a", "sampling_params": 3}, "must be a dict"),
    (
        {"prompt": ["a"] * 20, "sampling_params": {"n": 65_536}},
        "1310720 samples in one call; the limit is",
    ),
    ({"prompt": "a", "logprob_start_len": 2}, "logprob_start_len must be from -1 to 1"),
    ({"prompt": "a", "top_logprobs_num": VOCAB + 1}, "top_logprobs_num"),
    ({"prompt": "a", "top_logprobs_num": 1.5}, "must be an integer"),
    ({"prompt": "a", "token_ids_logprob": [VOCAB]}, "token_ids_logprob has token id"),
    ({"prompt": ["a", "b"], "rid": ["x", "x"]}, "'x' is given to 2"),
    ({"prompt": "a", "rid": 4}, "rid must be"),
    ({"prompt": "a", "return_logprobs": True}, "did you mean 'return_logprob'"),
    ({"text": "a"}, "unsupported argument 'text'(?!; did you mean 'text')"),
    ({"prompt": "a", "lora_path": 4}, "lora_path must be the name"),
    ({"prompt": "a", "logprob_start_len": "0"}, "must be an integer"),
    ({"prompt": "a", "routed_experts_start_len": 0.5}, "must be an integer"),
    ({"prompt": "a", "lora_path": "adapter"}, "enable_lora"),
    ({"prompt": "a", "audio_data": "x"}, "unsupported argument 'audio_data'"),
]

BAD_PARAMS = [
    ({"stop_token_ids": [None]}, "stop_token_ids"),
    ({"stop_token_ids": [-1]}, "stop_token_ids has token id -1"),
    ({"stop_token_ids": [VOCAB]}, "stop_token_ids has token id"),
    ({"logit_bias": {-1: 1}}, "logit_bias has token id -1"),
    ({"logit_bias": {str(VOCAB): 1}}, "logit_bias has token id"),
    ({"logit_bias": {"cat": 1}}, "logit_bias"),
    ({"logit_bias": {1: math.nan}}, r"logit_bias\[1\] is nan"),
    ({"logit_bias": {1: math.inf}}, r"logit_bias\[1\] is inf"),
    ({"logit_bias": dict.fromkeys(range(VOCAB), -math.inf)}, "no token to sample"),
    ({"stop_token_ids": range(VOCAB), "min_new_tokens": 1}, "no token to sample"),
    ({"temperature": -1}, "temperature=-1"),
    ({"temperature": math.nan}, "temperature=nan"),
    ({"temperature": "hot"}, "temperature='hot'"),
    ({"top_k": 0}, "top_k must be at least 1"),
    ({"top_p": 0}, "top_p=0"),
    ({"min_p": 2}, "min_p=2"),
    ({"n": 0}, "n=0"),
    ({"repetition_penalty": 0}, "repetition_penalty=0"),
    ({"frequency_penalty": 3}, "frequency_penalty=3"),
    ({"max_new_tokens": -1}, "max_new_tokens=-1"),
    ({"min_new_tokens": 9, "max_new_tokens": 8}, r"min_new_tokens \(9\) exceeds"),
    ({"stop": ""}, "stop="),
    ({"stop": [1]}, "stop="),
    ({"max_tokens": 5}, "'max_tokens'; did you mean 'max_new_tokens'"),
    ({"stop_regex": "a+"}, "unsupported sampling parameter 'stop_regex'"),
]


def test_bad_calls_leave_a_running_request_alone(cpu_engine, tiny):
    running = cpu_engine.generate(
        "hello", GREEDY | {"max_new_tokens": 400}, return_logprob=True, stream=True, rid="taken"
    )
    with pytest.raises(sidecar.RequestError, match="'taken' is in use"):
        cpu_engine.generate(["a", "b"], rid=["free", "taken"])
    params = [({"prompt": "a", "sampling_params": each}, cause) for each, cause in BAD_PARAMS]
    for arguments, cause in BAD_CALLS + params:
        with pytest.raises(sidecar.RequestError, match=cause):
            cpu_engine.generate(**arguments)
    reply = list(running)[-1]
    assert len(reply["output_ids"]) == 400
    tiny.assert_greedy(reply)
    assert_idle(cpu_engine)


def test_errors_are_also_pythons_own_kinds():
    for kind in (sidecar.ConfigError, sidecar.RequestError, sidecar.WeightUpdateError):
        assert issubclass(kind, sidecar.SidecarError) and issubclass(kind, ValueError)
    assert issubclass(sidecar.EngineStateError, sidecar.SidecarError)
    assert issubclass(sidecar.EngineStateError, RuntimeError)


@pytest.mark.parametrize(("name", "unit"), [("prompt", "a"), ("input_ids", [5])])
def test_prompts_around_the_context_length(start, tiny, name, unit):
    engine = start(tiny, context_length=48)
    for length in (48, 49):
        with pytest.raises(sidecar.RequestError, match=f"{length} tokens.*context length of 48"):
            engine.generate(**{name: unit * length})
    reply = engine.generate(**{name: unit * 47}, sampling_params=GREEDY, return_logprob=True)
    assert reply["meta_info"]["finish_reason"] == {"type": "length", "length": 1}
    tiny.assert_greedy(reply)
    tiny.assert_served_by(engine)


def test_what_each_sample_gets_a_copy_of_is_bounded(cpu_engine, monkeypatch):
    monkeypatch.setattr("sidecar.frontend.prompts.MAX_TOKENS_PER_CALL", 1000)
    long, session = "a" * 2**20, {"id": cpu_engine.open_session()}
    cpu_engine.generate("a" * 100, GREEDY, rid="first", session_params=session)
    for arguments, cause in [
        ({"rid": long}, "rid has 1048576 characters"),
        ({"lora_path": long}, "lora_path has 1048576 characters"),
        ({"custom_logit_processor": long}, "processor has 1048576 characters"),
        ({"token_ids_logprob": [5] * 2**16}, "once for each sample"),
        ({"prompt": "abc"}, "1500 tokens"),
        ({"session_params": session | {"rid": "first"}}, "54000 tokens"),
    ]:
        with pytest.raises(sidecar.RequestError, match=cause):
            cpu_engine.generate(**{"prompt": "a", "sampling_params": {"n": 500}} | arguments)


def test_truncation_is_only_on_request_and_warns(start_on_cpu, tiny):
    engine = start_on_cpu(tiny, context_length=48, allow_auto_truncate=True)
    with pytest.warns(UserWarning, match="60 tokens.*first 47"):
        reply = engine.generate(input_ids=random_prompt(60))
    assert reply["prompt_ids"] == random_prompt(60)[:47]


def test_a_prompt_larger_than_the_pool_is_refused(start_on_cpu, tiny):
    engine = start_on_cpu(tiny, max_total_tokens=64)
    with pytest.raises(sidecar.RequestError, match=r"65 tokens.*pool holds 64"):
        engine.generate(input_ids=[[1], random_prompt(65)])
    assert len(engine.generate(input_ids=random_prompt(64))["output_ids"]) == 1


def test_text_needs_a_tokenizer(start_on_cpu, tiny):
    engine = start_on_cpu(tiny, skip_tokenizer_init=True)
    with pytest.raises(sidecar.RequestError, match="pass input_ids"):
        engine.generate("a")
    with pytest.raises(sidecar.RequestError, match="stop strings need a tokenizer"):
        engine.generate(None, {"stop": "a"}, [1])
    with pytest.raises(sidecar.EngineStateError, match="no tokenizer"):
        engine.get_tokenizer()
    assert "text" not in engine.generate(None, GREEDY, [1])
