"""A 16-bit engine whose head and logits are in fp32."""

import pytest
import torch

import sidecar
from tests.tiny import GREEDY, random_prompt


def assert_head_in_fp32(engine, model):
    """The layers' rounding would hide the head's, so this starts from the engine's own states."""
    reply = engine.generate(
        None, GREEDY, random_prompt(20), logprob_start_len=0, return_hidden_states=True
    )
    info, targets = reply["meta_info"], reply["prompt_ids"][1:] + reply["output_ids"]
    states = torch.tensor(info["hidden_states"][0] + info["hidden_states"][1:], dtype=torch.float64)
    expected = (states @ model.lm_head.weight.double().T).log_softmax(1)
    rows = info["input_token_logprobs"][1:] + info["output_token_logprobs"]
    assert [row[0] for row in rows] == pytest.approx(
        expected[range(len(targets)), targets].tolist(), abs=1e-5
    )
    return reply


@pytest.mark.parametrize("family", ["qwen3", "qwen3-tied"])
def test_neither_the_head_nor_its_logits_are_rounded(start, tinies, family):
    tiny, options = tinies(family), {"dtype": "bfloat16", "enable_return_hidden_states": True}
    engine, trained = start(tiny, enable_fp32_lm_head=True, **options), tiny.trained()
    assert_head_in_fp32(engine, tiny.model)
    with torch.autocast("cpu", torch.bfloat16):
        engine.update_weights_from_model(trained.model)
        assert engine.verify_weights(trained.model) == []
    assert trained.gaps(assert_head_in_fp32(engine, trained.model)).median() < 0.1
    with pytest.raises(AssertionError):
        assert_head_in_fp32(start(tiny, **options), tiny.model)


def test_beside_quantized_layers_and_kv(start, tinies):
    tiny, narrow = tinies("qwen3-tied"), {"kv_cache_dtype": "fp8_e4m3", "quantization": "w8a8_int8"}
    options = {"enable_fp32_lm_head": True, "enable_return_hidden_states": True}
    assert_head_in_fp32(start(tiny, dtype="bfloat16", **options | narrow), tiny.model)


@pytest.mark.in_process
def test_it_needs_our_own_layers(start_on_cpu, tinies):
    with pytest.raises(sidecar.ConfigError, match="enable_fp32_lm_head needs"):
        start_on_cpu(tinies("gpt2"), enable_fp32_lm_head=True)
