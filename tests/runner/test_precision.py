"""Weights and KV in 8 or 4 bits."""

import copy
import json

import pytest
import torch

import sidecar
from tests.runner.rounding import is_explained_by_rounding, round_rows
from tests.tiny import GREEDY, Tiny, random_prompt

SHAPE = {"intermediate_size": 128, "initializer_range": 0.06}
PROMPTS = [random_prompt(45), random_prompt(20, seed=1)]
SAMPLED = {"n": 3, "max_new_tokens": 20, "ignore_eos": True}


def sample(engine):
    return engine.generate(None, SAMPLED, PROMPTS, return_logprob=True)


def mean_gap(engine, tiny):
    return torch.cat([tiny.gaps(reply) for reply in sample(engine)]).mean().item()


def rounded(engine, tiny, form, rounds_inputs):
    """transformers with the engine's weights, which are the formula's but for a rare tie."""
    model, num_ties = copy.deepcopy(tiny.model), 0
    for name, parameter in model.named_parameters():
        if "_proj" in name and parameter.ndim > 1:
            held = torch.tensor(engine.get_weights_by_name(name, len(parameter)))
            num_ties += ((held - round_rows(parameter.data, form)).abs() > 1e-6).sum()
            parameter.data = held
    assert num_ties < 10
    for module in model.model.layers.modules():
        if rounds_inputs and isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(lambda _, inputs: round_rows(inputs[0], form))
    return Tiny(model, None)


@pytest.mark.parametrize(
    ("family", "arguments", "form", "rounds_inputs"),
    [
        ("llama-biased", {"quantization": "fp8"}, "fp8", True),
        ("llama-biased", {"quantization": "w8a8_int8"}, "int8", True),
        ("qwen3-tied", {"torchao_config": "int8dq"}, "int8", True),
        ("qwen3-tied", {"torchao_config": "fp8dq-per_row"}, "fp8", True),
        ("qwen3-moe", {"torchao_config": "int8wo"}, "int8", False),
        ("mixtral", {"torchao_config": "fp8wo"}, "fp8", False),
        ("qwen3-moe", {"torchao_config": "int4wo-32"}, "int4", False),
    ],
)
def test_weights_are_quantized_anew_in_each_update(
    start, tinies, family, arguments, form, rounds_inputs
):
    tiny = tinies(family, **SHAPE)
    engine = start(tiny, enable_memory_saver=True, **arguments)
    for step in range(2):
        # A last bit may move an input to its next step, so the two differ by part of the rounding.
        limit = 0.6 * mean_gap(engine, tiny) if rounds_inputs else 1e-4
        assert mean_gap(engine, rounded(engine, tiny, form, rounds_inputs)) < limit
        assert engine.verify_weights(tiny.model) == []
        name = "model.layers.1.self_attn.k_proj.weight"
        tiny = tiny.trained(step)
        assert name in engine.verify_weights(tiny.model)
        with engine.handover(tiny.model):
            pass


def with_values_times(tiny, factor):
    """The same function, with other values in its cache."""
    model = copy.deepcopy(tiny.model)
    for layer in model.model.layers:
        layer.self_attn.v_proj.weight.data *= factor
        layer.self_attn.o_proj.weight.data /= factor
    return model


@pytest.mark.parametrize("kind", ["fp8_e4m3", "fp8_e5m2"])
@pytest.mark.parametrize("family", ["llama", "stablelm"])
def test_the_scales_of_kv_follow_the_weights(start, tinies, family, kind):
    tiny = tinies(family, **SHAPE, use_qkv_bias=False)
    engine = start(tiny, kv_cache_dtype=kind, enable_memory_saver=True)
    assert is_explained_by_rounding(sample(engine), tiny, kind)
    for factor in (2.0**20, 2.0**-24):
        with engine.handover(with_values_times(tiny, factor)):
            pass
        assert is_explained_by_rounding(sample(engine), tiny, kind)


def test_kv_that_was_kept_in_place_is_computed_again_under_other_scales(start, tinies):
    tiny = tinies("llama", **SHAPE)
    engine = start(tiny, kv_cache_dtype="fp8_e4m3")
    params = GREEDY | {"max_new_tokens": 400}
    stream = engine.generate(None, params, PROMPTS[0], return_logprob=True, stream=True)
    next(stream)
    engine.pause_generation("in_place")
    keys_moved = copy.deepcopy(tiny.model)
    for layer in keys_moved.model.layers:
        layer.self_attn.k_proj.weight.data *= 64
        layer.self_attn.q_proj.weight.data /= 64
    engine.update_weights_from_model(keys_moved)
    engine.continue_generation()
    *_, reply = stream
    assert reply["meta_info"]["num_retractions"] == 1
    assert is_explained_by_rounding([reply], tiny)


def scales_file(folder, factors, dtype="float8_e4m3fn", prefix=""):
    content = {"model_type": "llama", "kv_cache": {"dtype": dtype, "scaling_factor": factors}}
    (folder / "scales.json").write_text(prefix + json.dumps(content), encoding="utf-8")
    return {"kv_cache_dtype": "fp8_e4m3", "quantization_param_path": folder / "scales.json"}


def test_scales_from_a_file_take_effect(start, tinies, tmp_path):
    tiny = tinies("llama", **SHAPE)
    fitting = scales_file(tmp_path, {0: {0: 2**-5, 1: 2**-6}}, prefix="\ufeff")
    assert is_explained_by_rounding(sample(start(tiny, **fitting)), tiny)
    saturating = scales_file(tmp_path, {0: {0: 2**-5, 1: 1e-5}})
    assert not is_explained_by_rounding(sample(start(tiny, **saturating)), tiny)


@pytest.mark.parametrize(
    ("factors", "dtype", "cause"),
    [
        ({0: {0: 1}}, "float8_e4m3fn", "layers 0 to 1"),
        ({0: {0: 1, 1: 0}}, "float8_e4m3fn", "cannot read quantization_param_path"),
        ({0: {0: 1, 1: 1}}, "float8_e5m2", "is for float8_e5m2"),
    ],
)
def test_a_bad_file_of_scales(start_on_cpu, tiny, tmp_path, factors, dtype, cause):
    with pytest.raises(sidecar.ConfigError, match=cause):
        start_on_cpu(tiny, **scales_file(tmp_path, factors, dtype))


@pytest.mark.parametrize(
    ("family", "arguments", "cause"),
    [
        ("llama", {"torchao_config": "fp8dq-per_tensor"}, "depend on its batch"),
        ("llama", {"torchao_config": "int4wo-64"}, "down_proj.weight has 96 inputs"),
        ("llama", {"torchao_config": "int8wo", "quantization": "fp8"}, "does not go with"),
        ("llama", {"quantization_param_path": "x"}, "needs a kv_cache_dtype"),
        ("gpt2", {"quantization": "fp8"}, "quantization needs our own layers"),
    ],
)
def test_what_cannot_be_quantized(start_on_cpu, tinies, family, arguments, cause):
    with pytest.raises(sidecar.ConfigError, match=cause):
        start_on_cpu(tinies(family), **arguments)


def test_random_weights_are_quantized_too(start, tiny):
    engine = start(tiny, load_format="dummy", quantization="fp8")
    rows = torch.tensor(engine.get_weights_by_name("model.layers.0.mlp.up_proj.weight"))
    assert rows.std() == pytest.approx(0.02, rel=0.1)
    assert len(engine.generate(None, GREEDY, PROMPTS[0])["output_ids"]) == 8
