"""Grammars and logit processors decide what is drawn, and leave logprobs the model's own."""

import json
import math
import re

import jsonschema
import pytest
import torch

import sidecar
from tests.internals import backend_of
from tests.processors import REGISTERED, count_up
from tests.tiny import EOS, GREEDY, VOCAB, assert_idle, random_prompt

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 4},
        "age": {"type": "integer", "minimum": 3, "maximum": 120},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "maxItems": 2},
    },
    "required": ["name", "age", "tags"],
    "additionalProperties": False,
    "$defs": {"tag": {"enum": ["é", None, 1.5]}},
}
PATTERN = r"(\d{2,4}/[a-f]\w\s){9,12}日"
SUMS = 'root ::= term ("+" term){1,2}\nterm ::= [0-9] | "(" [a-c] ")"'


def test_each_kind_of_grammar_holds_in_one_batch_with_free_requests(start, tiny):
    engine = start(tiny, max_total_tokens=176, chunked_prefill_size=16)
    common = {"n": 4, "max_new_tokens": 150, "temperature": 0.8}
    grammars = [{"json_schema": SCHEMA}, {"json_schema": json.dumps(SCHEMA)}, {"regex": PATTERN}]
    params = [common | each for each in [*grammars, {"ebnf": SUMS}]] + [GREEDY]
    prompts = [random_prompt(20, seed) for seed in range(len(params))]
    *guided, free = engine.generate(None, params, prompts, return_logprob=True)
    texts = [reply["text"] for reply in guided]
    for text in texts[:8]:
        jsonschema.validate(json.loads(text), SCHEMA)
    assert all(re.fullmatch(PATTERN, text, re.ASCII) for text in texts[8:12])
    assert all(re.fullmatch(r"(\d|\([a-c]\))(\+(\d|\([a-c]\))){1,2}", text) for text in texts[12:])
    assert len(set(texts)) > 12
    assert any(reply["meta_info"]["num_retractions"] for reply in guided)
    for reply in guided:
        assert reply["meta_info"]["finish_reason"] == {"type": "stop", "matched": EOS}
        tiny.assert_logprobs(reply, 0.8)
    tiny.assert_greedy(free)
    assert_idle(engine)


def test_each_greedy_token_is_the_likeliest_that_the_grammar_allows_at_that_point(engine, tiny):
    letters, digits = (engine.get_tokenizer().encode(text) for text in ("abcdefgh", "0123456789"))
    params = GREEDY | {"regex": "([a-h][0-9]){6}", "max_new_tokens": 20}
    for reply in engine.generate(["x", "yy", "zzz"], params):
        rows = tiny.output_logprobs(reply)
        allowed = [letters, digits] * 6 + [[EOS]]  # which ends it even under ignore_eos
        best = [ids[row[ids].argmax()] for row, ids in zip(rows, allowed, strict=True)]
        assert reply["output_ids"] == best


def test_a_bound_beyond_exact_floats_is_drawn_in(cpu_engine):
    schema = {"type": "integer", "minimum": 2**53 - 1, "maximum": 2**63 - 1}
    for reply in cpu_engine.generate("a", {"json_schema": schema, "n": 8}):
        jsonschema.validate(json.loads(reply["text"]), schema)


def test_a_request_that_breaks_a_processor_fails_no_other(start, tiny):
    engine = start(tiny, custom_logit_processors=REGISTERED)
    engine.pause_generation()
    good, bad = (
        engine.generate(
            None,
            GREEDY | {"custom_params": each},
            [10],
            custom_logit_processor="count",
            stream=True,
        )
        for each in ({"step": 1}, {})
    )
    engine.continue_generation()
    assert list(good)[-1]["output_ids"] == list(range(11, 19))
    with pytest.raises(sidecar.RequestError, match="KeyError"):
        list(bad)


def test_a_req_slot_forgets_its_grammar(start, tiny):
    engine = start(tiny, max_running_requests=1)
    engine.generate("a", {"regex": "b"})
    tiny.assert_greedy(engine.generate("a", GREEDY | {"logit_bias": {0: 0}}, return_logprob=True))


def test_a_grammar_is_compiled_once(cpu_engine):
    for _ in range(2):
        cpu_engine.generate("a", {"regex": "[ab]", "n": 3})
    assert backend_of(cpu_engine).requests.grammars._compiled.cache_info().misses == 1


def test_a_long_chain_of_references_does_not_overflow_the_stack(cpu_engine, monkeypatch):
    monkeypatch.delattr("threading.stack_size")  # which would reach the trainer's threads too
    chain = {str(i): {"items": {"items": {"$ref": f"#/$defs/{i + 1}"}}} for i in range(1500)}
    schema = {"$ref": "#/$defs/0", "$defs": chain | {"1500": {}}}
    assert cpu_engine.generate("a", {"json_schema": schema, "max_new_tokens": 4})["output_ids"]


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


def test_bad_grammars_and_processors_fail_alone(start, tiny):
    engine = start(tiny, custom_logit_processors=REGISTERED)
    running = engine.generate(
        "a", GREEDY | {"max_new_tokens": 300}, stream=True, return_logprob=True
    )
    for params, processor, cause in [
        ({"regex": "(a"}, None, "cannot use this regex"),
        ({"regex": r"[^\s\S]"}, None, "cannot use this regex"),
        ({"regex": "a" * 20_000}, None, "regex.*length"),
        ({"ebnf": "root ::= missing"}, None, "cannot use this ebnf"),
        ({"json_schema": "{"}, None, "json_schema is not JSON"),
        ({"json_schema": "[]"}, None, "cannot use this json_schema"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, None, "uniqueItems"),
        ({"json_schema": {"enum": [1, {"id": 2**53 + 1}]}}, None, "beyond 2"),
        ({"json_schema": {"type": "integer", "minimum": 1e19}}, None, "beyond 2"),
        ({"json_schema": {"type": "object", "minProperties": 2}}, None, "repeated key"),
        ({"json_schema": {"$ref": "#"}}, None, "nothing matches it"),
        ({"regex": "a\\"}, None, "lone backslash"),
        ({"json_schema": nested(64)}, None, "more than 64 levels"),
        ({"json_schema": "[" * 100_000}, None, "more than 64 levels"),
        ({"regex": "a", "ebnf": SUMS}, None, "only one of regex and ebnf"),
        ({"regex": "a", "min_new_tokens": 3}, None, "no token to sample"),
        ({"custom_params": {"step": 1}}, None, "no custom_logit_processor"),
        ({}, "cuont", "did you mean 'count'"),
        ({}, "tests.processors:count_up", "not among the names registered"),
        ({}, 3, "custom_logit_processor"),
        ({}, "broken", "ZeroDivisionError"),
        ({"custom_params": {"cuts": True}}, "broken", "tensor of shape"),
        ({"custom_params": {"token_ids": list(range(VOCAB))}}, "ban", "no token to sample"),
    ]:
        with pytest.raises(sidecar.RequestError, match=cause):
            engine.generate("a", params, custom_logit_processor=processor)
    tiny.assert_greedy(list(running)[-1])


def test_a_grammar_needs_a_tokenizer(start_on_cpu, tiny):
    with pytest.raises(sidecar.RequestError, match="needs a tokenizer"):
        start_on_cpu(tiny, skip_tokenizer_init=True).generate(None, {"regex": "a"}, [1])


def test_registered_processors_see_each_token_in_time(start, tiny):
    engine = start(tiny, custom_logit_processors=REGISTERED)
    likeliest = engine.generate(None, GREEDY, [10])["output_ids"][0]
    params = [
        {"max_new_tokens": 6, "temperature": 0.5, "custom_params": {"step": 3}},
        {"max_new_tokens": 4, "temperature": 0.5, "custom_params": {"step": -1}},
        GREEDY | {"custom_params": {"token_ids": [likeliest]}},
        GREEDY,
    ]
    up, down, banned, free = engine.generate(
        None, params, [[10]] * 4, custom_logit_processor=["count", "count", "ban", None],
        top_logprobs_num=1,
    )  # fmt: skip
    assert (up["output_ids"], down["output_ids"]) == ([13, 16, 19, 22, 25, 28], [9, 8, 7, 6])
    tiny.assert_logprobs(up, 0.5)
    rows = tiny.output_logprobs(banned).index_fill(1, torch.tensor(likeliest), -math.inf)
    assert banned["output_ids"] == rows.argmax(1).tolist()
    assert banned["meta_info"]["output_top_logprobs"][0][0][1] == likeliest
    tiny.assert_logprobs(banned)
    tiny.assert_greedy(free)


@pytest.mark.in_process
def test_a_processor_may_be_any_callable_with_any_parameters(start, tiny, device):
    engine = start(tiny, dtype="float16" if device == "cuda" else "float32")
    params = {"max_new_tokens": 3, "custom_params": {"step": torch.tensor(2)}}
    reply = engine.generate(None, params, [10], custom_logit_processor=count_up)
    assert reply["output_ids"] == [12, 14, 16]


def test_a_processor_that_cannot_be_loaded_stops_the_start(start_on_cpu, tiny):
    with pytest.raises(sidecar.ConfigError, match="tests.processors:absent"):
        start_on_cpu(tiny, custom_logit_processors={"a": "tests.processors:absent"})
