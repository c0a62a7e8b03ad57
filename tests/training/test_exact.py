"""The training pass against a deterministic engine, to the bit."""

import copy
import random
from contextlib import nullcontext

import peft
import pytest
import torch

from sidecar import training
from sidecar.protocol.replies import output_logprobs
from tests.tiny import WIDE_LATENT, WIDE_LAYERS, random_prompt, with_adapted_experts, with_adapter
from tests.training.answers import TEMPERATURE, one_layer

EXACT = {"enable_deterministic_inference": True, "attention_backend": "triton"}
LORA = peft.LoraConfig(r=4, lora_alpha=12, target_modules="all-linear")
SOME_LORA = peft.LoraConfig(r=20, target_modules=["v_proj", "up_proj"], layers_to_transform=[0])


def narrowed(model, dtype):
    """Without the buffers, which `model.to` would round too."""
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    return model


def sample(engine, prompts, count, length):
    params = {"n": count, "temperature": TEMPERATURE, "max_new_tokens": length, "ignore_eos": True}
    return engine.generate(None, params, prompts, return_logprob=True)


def assert_exact(model, replies, **options):
    actual = training.logprobs(model, replies, TEMPERATURE, **options)
    assert [row.tolist() for row in actual] == [*map(output_logprobs, replies)]


def trainer_and_engine(start, tiny, kind, dtype, device, **arguments):
    """A trainer of that `kind`, the scope of its passes, and an engine with its weights."""
    model = tiny.trained().model
    if kind in ("16 bits", "lora", "some lora"):
        narrowed(model, dtype)
    if "lora" in kind:
        model = with_adapter(model, SOME_LORA if kind == "some lora" else LORA)
    if kind == "adapted experts":
        model = with_adapted_experts(tiny)
    scope = torch.autocast(device, dtype) if "autocast" in kind else nullcontext()
    engine = start(tiny, **EXACT, device=device, dtype=dtype, **arguments)
    with scope:
        engine.update_weights_from_model(model.to(device))
    return model, scope, engine


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        ("qwen3", "autocast"),
        ("qwen3", "some lora"),
        ("phi3", "fp32 lora"),
        ("gemma2", "fp32"),
        ("qwen2-moe", "16 bits"),
        ("qwen3.5", "autocast"),
        ("deepseek3", "16 bits"),
        ("gpt-oss", "autocast"),
        ("gemma4", "16 bits"),
        ("gemma4-moe", "autocast"),
        ("lfm2-moe", "16 bits"),
        ("falcon-h1", "autocast"),
        ("nemotron-h", "16 bits"),
    ],
)
def test_in_the_interpreter(start_on_cpu, tmp_path, family, kind, interpreted, sums_in_order):
    tiny, dtype = one_layer(tmp_path, family), torch.float16  # the interpreter has no bf16
    model, scope, engine = trainer_and_engine(start_on_cpu, tiny, kind, dtype, "cpu")
    replies = sample(engine, [random_prompt(26)], 2, 3)
    with scope:
        assert_exact(model, replies, dtype=dtype)


@pytest.mark.parametrize("kind", ["autocast", "lora"])
def test_with_a_tied_head_in_fp32(start_on_cpu, tmp_path, kind, interpreted, sums_in_order):
    tiny, dtype = one_layer(tmp_path, "qwen3", tie_word_embeddings=True), torch.float16
    model, scope, engine = trainer_and_engine(
        start_on_cpu, tiny, kind, dtype, "cpu", enable_fp32_lm_head=True
    )
    if kind == "lora":  # as TRL widens it
        model.get_output_embeddings().float()
    replies = sample(engine, [random_prompt(3)], 1, 2)
    with scope:
        assert_exact(model, replies, dtype=dtype, fp32_head=True)


def check_loaded_adapter(start, tiny, device, dtype, kind, lora, **arguments):
    """The engine gets only the adapter, whose factors PEFT keeps in fp32."""
    base = narrowed(copy.deepcopy(tiny.model), dtype)  # so no side rounds the base in its own way
    engine = start(tiny, **EXACT, device=device, dtype=dtype, enable_lora=True, **arguments)
    engine.update_weights_from_model(base.to(device))
    model = with_adapter(narrowed(base.cpu(), dtype if kind == "16 bits" else torch.float32), lora)
    tensors = peft.get_peft_model_state_dict(model.to(device))
    engine.load_lora_adapter_from_tensors("policy", tensors, lora.to_dict())
    params = {"temperature": TEMPERATURE, "max_new_tokens": 3, "ignore_eos": True}
    for name, scope in (("policy", nullcontext), (None, model.disable_adapter)):
        reply = engine.generate(None, params, random_prompt(6), return_logprob=True, lora_path=name)
        with scope(), torch.autocast(device, dtype, enabled=kind == "autocast"):
            assert_exact(model, [reply], dtype=dtype)


LOADED = [
    ("16 bits", LORA, {}),
    ("16 bits", SOME_LORA, {"max_lora_rank": 64}),
    ("fp32", LORA, {"quantization": "fp8"}),
    ("fp32", SOME_LORA, {"max_lora_rank": 32, "trainer_dtype": "float32"}),
    ("autocast", LORA, {}),
    ("autocast", LORA, {"trainer_dtype": "autocast", "quantization": "fp8"}),
    ("16 bits", peft.LoraConfig(r=4, target_modules=["q_proj"]), {"quantization": "fp8"}),
]


@pytest.mark.parametrize(("kind", "lora", "arguments"), LOADED)
def test_a_loaded_adapter_in_the_interpreter(
    start_on_cpu, tmp_path, kind, lora, arguments, interpreted, sums_in_order
):
    tiny = one_layer(tmp_path, "qwen3")
    check_loaded_adapter(start_on_cpu, tiny, "cpu", torch.float16, kind, lora, **arguments)


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "lora", "arguments"), LOADED)
def test_a_loaded_adapter(start_on_cpu, tinies, kind, lora, arguments):
    tiny = tinies("qwen3", **WIDE_LAYERS)
    check_loaded_adapter(start_on_cpu, tiny, "cuda", torch.bfloat16, kind, lora, **arguments)


def test_an_adapter_under_autocast_beside_an_fp32_engine(start_on_cpu, tiny):
    """As TRL's defaults have it on the CPU. Each layer rounds its sum to the trainer's dtype."""
    model, engine = with_adapter(tiny.model, SOME_LORA), start_on_cpu(tiny)
    with torch.autocast("cpu", torch.bfloat16):
        engine.update_weights_from_model(model)
    (reply,) = sample(engine, [random_prompt(3)], 1, 2)
    with torch.autocast("cpu", torch.bfloat16):
        (actual,) = training.logprobs(model, [reply], TEMPERATURE, dtype=torch.float32)
    assert actual.tolist() == pytest.approx(output_logprobs(reply), abs=1e-4)
    actual.sum().backward()
    assert all(each.grad.any() for each in model.parameters() if each.requires_grad)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "kind"),
    [
        *(("qwen3-tied", kind) for kind in ("16 bits", "autocast", "fp32")),
        *(("qwen3", kind) for kind in ("lora", "some lora", "autocast lora", "fp32 lora")),
        *((family, "16 bits") for family in ("llama-biased", "gemma2", "gemma3", "qwen2-moe")),
        *(("qwen3-moe", kind) for kind in ("autocast", "lora", "adapted experts")),
        *(("qwen3.5", kind) for kind in ("16 bits", "autocast", "lora")),
        *((family, "16 bits") for family in ("qwen3-next", "glm4-moe", "deepseek3", "gpt-oss")),
        *((family, "16 bits") for family in ("gemma4", "gemma4-moe", "lfm2-moe", "granite4")),
        *((family, "autocast") for family in ("falcon-h1", "nemotron-h")),
    ],
)
def test_on_a_gpu_in_any_packing(start_on_cpu, tinies, family, kind):
    wide = WIDE_LATENT if family == "deepseek3" else WIDE_LAYERS
    tiny, dtype = tinies(family, **wide, moe_intermediate_size=256), torch.bfloat16
    sizes = {"max_total_tokens": 32768, "max_running_requests": 64}
    model, scope, engine = trainer_and_engine(start_on_cpu, tiny, kind, dtype, "cuda", **sizes)
    system, rng = random_prompt(150), random.Random(0)
    replies = sample(engine, [system + random_prompt(9 * n, n) for n in range(6)], 8, 70)
    turns = [each["prompt_ids"] + each["output_ids"] + [5, 6] for each in replies[::12]]
    replies += sample(engine, turns, 2, 40)
    with scope:
        for count in (len(replies), 9, 1):
            assert_exact(model, rng.sample(replies, count), dtype=dtype)
        with torch.no_grad():
            assert_exact(model, replies, dtype=dtype)


def test_the_check_fails_after_a_small_step(start_on_cpu, tmp_path, interpreted, sums_in_order):
    tiny = one_layer(tmp_path, "qwen3")
    replies = sample(start_on_cpu(tiny, **EXACT), [random_prompt(5)], 1, 2)
    assert_exact(model := copy.deepcopy(tiny.model), replies)
    model.model.norm.weight.data += 1e-5
    with pytest.raises(AssertionError):
        assert_exact(model, replies)
