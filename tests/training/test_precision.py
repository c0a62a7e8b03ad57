"""The training pass beside an engine with quantized weights or KV."""

import copy
import itertools
import random

import pytest
import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from sidecar import lang, training
from sidecar.errors import ConfigError
from sidecar.protocol.replies import output_logprobs
from sidecar.training.sampled_with import SampledSettings
from tests.tiny import WIDE_LAYERS, random_prompt
from tests.training import answers
from tests.training.answers import TEMPERATURE, one_layer
from tests.training.test_exact import assert_exact, sample, trainer_and_engine

WEIGHTS, KV = {"quantization": "fp8"}, {"kv_cache_dtype": "fp8_e4m3"}
SETTINGS = {
    "fp8": WEIGHTS | KV,
    "weights": WEIGHTS,
    "kv": KV,
    "int8": {"quantization": "w8a8_int8", "kv_cache_dtype": "fp8_e5m2"},
    "int8wo": {"torchao_config": "int8wo"},
    "int4wo": {"torchao_config": "int4wo-32"},
}
SCALES = 2**-4, 2**-6
RECORD = {"weights": "fp8", "kv_cache_dtype": "fp8_e4m3", "kv_scales": [SCALES]}


def in_e4m3(x, scale=None):
    scale = scale or x.abs().amax(-1, keepdim=True) / 448
    return (x / scale).to(torch.float8_e4m3fn).float() * scale


def passed_through(plain, rounded):
    return rounded.detach() + (plain - plain.detach())


def rounding_like_the_record(model):
    """transformers' own layers, whose products and KV are rounded on the way forward."""

    def product(module, inputs, out):
        return passed_through(out, in_e4m3(inputs[0]) @ in_e4m3(module.weight).T)

    def attend(module, q, k, v, *arguments, **options):
        k, v = (passed_through(x, in_e4m3(x, s)) for x, s in zip((k, v), SCALES, strict=True))
        return sdpa_attention_forward(module, q, k, v, *arguments, **options)

    model = copy.deepcopy(model)
    transformers.AttentionInterface.register("in_e4m3", attend)
    model.config._attn_implementation = "in_e4m3"
    for each in model.model.modules():
        if isinstance(each, torch.nn.Linear):
            each.register_forward_hook(product)
    return model


@pytest.mark.parametrize("kernels", ["reference", "triton"])
def test_gradients_pass_straight_through(tmp_path, kernels, request):
    """Our kernel attends in fp16, which moves some inputs of the next product by a whole step."""
    if kernels == "triton":
        request.getfixturevalue("interpreted")
    model, replies = one_layer(tmp_path, "qwen3").model, answers.rollouts()[1:3]
    actual = answers.ours(model, replies, precision=RECORD)
    expected = answers.theirs(theirs := rounding_like_the_record(model), replies)
    if kernels == "reference":
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    grads = answers.gradients(model, actual), answers.gradients(theirs, expected)
    answers.assert_same_gradients(*grads, 1e-4 if kernels == "reference" else 0.05)


@pytest.mark.parametrize(
    ("family", "kind", "setting"),
    [
        ("qwen3", "autocast", "fp8"),
        ("qwen3", "some lora", "int8"),
        ("qwen2-moe", "16 bits", "weights"),
        ("gemma4", "16 bits", "kv"),
    ],
)
def test_in_the_interpreter(
    start_on_cpu, tmp_path, family, kind, setting, interpreted, sums_in_order
):
    tiny, dtype = one_layer(tmp_path, family), torch.float16
    arguments = SETTINGS[setting] | {"context_length": 16}  # for a short trial of the scales
    model, scope, engine = trainer_and_engine(start_on_cpu, tiny, kind, dtype, "cpu", **arguments)
    replies = sample(engine, [random_prompt(5)], 1, 2)
    with scope:
        assert_exact(model, replies, dtype=dtype)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "kind", "setting"),
    [
        *(("qwen3", "16 bits", setting) for setting in SETTINGS),
        *(("qwen3", kind, "fp8") for kind in ("autocast", "lora")),
        *(
            (family, "16 bits", "fp8")
            for family in ("llama-biased", "qwen2-moe", "qwen3.5", "gemma4")
        ),
    ],
)
def test_on_a_gpu_in_any_packing(start_on_cpu, tinies, family, kind, setting):
    tiny, dtype = tinies(family, **WIDE_LAYERS, moe_intermediate_size=256), torch.bfloat16
    arguments = {"max_total_tokens": 32768, "max_running_requests": 64} | SETTINGS[setting]
    model, scope, engine = trainer_and_engine(start_on_cpu, tiny, kind, dtype, "cuda", **arguments)
    system, rng = random_prompt(150), random.Random(0)
    replies = sample(engine, [system + random_prompt(9 * n, n) for n in range(6)], 8, 70)
    replies += sample(engine, [system], 2, 40)
    with scope:
        for count in (len(replies), 9, 1):
            assert_exact(model, rng.sample(replies, count), dtype=dtype)
        torch.cat(training.logprobs(model, replies, TEMPERATURE, dtype=dtype)).sum().backward()
    grads = [each.grad for each in model.parameters() if each.grad is not None]
    assert all(each.isfinite().all() for each in grads) and any(each.any() for each in grads)


def test_a_programs_trajectory_brings_the_precision_from_a_server(serve_on_threads, tiny):
    @lang.function
    def twice(s):
        s += "a" + lang.gen(max_tokens=4) + "b" + lang.gen(max_tokens=4)

    trajectory = twice.run(backend=serve_on_threads(tiny.path, **WEIGHTS | KV)).trajectory()
    sampled = [*itertools.compress(trajectory.logprobs, trajectory.mask)]
    assert training.logprobs(tiny.model, [trajectory])[0].tolist() == pytest.approx(
        sampled, abs=1e-4
    )


def gap(model, rollouts, replies, **options):
    actual = torch.cat(training.logprobs(model, rollouts, TEMPERATURE, **options))
    return (
        (actual - torch.tensor([x for each in replies for x in output_logprobs(each)])).abs().mean()
    )


def test_replies_bring_the_precision_and_the_latest_scales_count(start_on_cpu, tiny):
    model, engine = copy.deepcopy(tiny.model), start_on_cpu(tiny, **WEIGHTS | KV)
    old = sample(engine, [random_prompt(9)], 1, 8)
    assert gap(model, old, old) < 1e-4 < 1e-2 < gap(model, old, old, precision={})

    for layer in model.model.layers:  # with the old scales, such values would saturate
        layer.self_attn.v_proj.weight.data *= 256
        layer.self_attn.o_proj.weight.data /= 256
    engine.update_weights_from_model(model)
    with pytest.raises(ConfigError, match="after a rollout"):
        gap(model, old, old, precision=engine.get_server_info()["precision"])
    new = sample(engine, [random_prompt(7)], 1, 8)
    assert gap(model, old + new, old + new) < 1e-4
    assert gap(model, new, new, precision=old[0]["meta_info"]["sampled_with"]["precision"]) > 1e-2

    restarted = sample(start_on_cpu(tiny, **WEIGHTS | KV), [random_prompt(7)], 1, 8)
    latest = restarted[0]["meta_info"]["sampled_with"]["precision"]
    assert SampledSettings(new + restarted + new).precision() == latest

    pair = new[0]["prompt_ids"] + new[0]["output_ids"], [0] * 7 + [1] * 8
    assert gap(model, [pair], new, precision=engine.get_server_info()["precision"]) < 1e-4
    plain = sample(start_on_cpu(tiny), [random_prompt(7)], 1, 1)
    assert "precision" not in plain[0]["meta_info"]["sampled_with"]
    with pytest.raises(ConfigError, match="several precisions"):
        training.logprobs(model, new + plain, TEMPERATURE)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ("fp8", "Expected `object`"),
        ({"quantization": "fp8"}, "unknown key 'quantization'"),
        ({"weights": "fp4"}, "not one of fp8"),
        ({"weights": "checkpoint"}, "quantized checkpoint.*precision={}"),
        ({"weights": "fp8", "tp_size": 2}, "its own piece.*precision={}"),
        (RECORD | {"kv_scales": [SCALES] * 9}, "another model"),
        (RECORD | {"kv_scales": [[1, float("nan")]] * 2}, "positive numbers"),
    ],
)
def test_what_it_cannot_follow_is_refused(tiny, record, message):
    with pytest.raises(ConfigError, match=message):
        training.logprobs(tiny.model, [([1, 2], [0, 1])], 1.0, precision=record)
