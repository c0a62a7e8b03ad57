"""One request, to the bit, among any others."""

import random

import peft
import pytest
import torch

import sidecar
from tests.internals import core_of
from tests.tiny import Tiny, random_prompt, with_adapter

EXACT = {"enable_deterministic_inference": True}
PARAMS = {"temperature": 0.8, "top_p": 0.9, "ignore_eos": True, "sampling_seed": 5}


def outcome(reply):
    return reply["meta_info"]["output_token_logprobs"]


def among_others(engine, rng, prompt, params, most, **named):
    """With siblings, relatives and strangers, from a cache that is warm or cold."""
    if rng.random() < 0.5:
        engine.flush_cache()
    longest = params["max_new_tokens"] + 3
    prompts, all_params = [], []
    for seed in range(rng.randrange(most)):
        shared = prompt[: rng.choice([1, 17, None])]
        prompts.append(shared + random_prompt(rng.choice([0, 9]), seed))
        all_params.append(
            params | {"sampling_seed": 9 + seed, "max_new_tokens": rng.randint(1, longest)}
        )
    prompts.insert(place := rng.randint(0, len(prompts)), prompt)
    all_params.insert(place, params)
    if path := named.get("lora_path"):
        named["lora_path"] = [None if (row - place) % 2 else path for row in range(len(prompts))]
    return engine.generate(None, all_params, prompts, return_logprob=True, **named)[place]


def assert_one_result(engines, judge, count, length=24, most=6, gap=1e-4, given=43, **named):
    rng, prompt = random.Random(0), random_prompt(given)
    params = PARAMS | {"max_new_tokens": length}
    first = engines[0].generate(None, params, prompt, return_logprob=True, **named)
    assert judge.gaps(first, 0.8).mean() < gap
    replies = [
        among_others(engines[index % len(engines)], rng, prompt, params, most, **named)
        for index in range(count)
    ]
    assert all(outcome(each) == outcome(first) for each in replies)
    for engine in engines:
        engine.flush_cache()
        rescored = engine.logprobs(prompt + first["output_ids"], len(prompt), 0.8, **named)
        assert rescored == [logprob for logprob, *_ in outcome(first)]
    return replies


@pytest.mark.parametrize(
    ("family", "arguments", "gap"),
    [
        ("llama-biased", {}, 1e-4),
        ("gemma2", {"dtype": "bfloat16"}, 0.05),
        ("qwen2-moe", {}, 1e-4),
        ("qwen3.5", {}, 1e-4),
        ("deepseek3", {}, 1e-4),
        ("qwen3", {"quantization": "w8a8_int8"}, 0.2),
        ("gpt2", {"attention_backend": "torch_native"}, 1e-4),
    ],
)
def test_a_request_has_one_result(start, tinies, family, arguments, gap):
    tiny = tinies(family, vocab_size=261)
    tight = {"chunked_prefill_size": 7, "max_total_tokens": 112}
    engines = [start(tiny, **EXACT, **arguments, **more) for more in ({}, tight)]
    assert_one_result(engines, tiny, 6, gap=gap)


def test_preemption_changes_nothing(start, tiny):
    engine = start(tiny, **EXACT, max_total_tokens=160)
    params = PARAMS | {"max_new_tokens": 70, "repetition_penalty": 1.3}
    alone = engine.generate(None, params, [7], return_logprob=True)
    three = [params | {"sampling_seed": seed} for seed in (1, 2, 5)]
    *_, last = engine.generate(None, three, [[7]] * 3, return_logprob=True)
    assert last["meta_info"]["num_retractions"] and outcome(last) == outcome(alone)


def test_penalties_come_back_from_a_preemption_to_the_bit(start, tiny):
    """Logits in bf16 often tie, and then the last bit of a penalty decides."""
    engine, req_slots = start(tiny, **EXACT), {}
    sampler = core_of(engine).call(lambda core: core.executor.runner.sampler)
    fill = sampler.start

    def recording(requests):
        req_slots.update({each: each.req_slot for each in requests})
        fill(requests)

    sampler.start = recording
    params = {"frequency_penalty": 0.1, "presence_penalty": 0.3, "logit_bias": {7: 9.7, 8: 9.1}}
    engine.generate(None, PARAMS | params | {"max_new_tokens": 40}, [7])

    def before_and_after(_):
        ((request, request.req_slot),) = req_slots.items()
        before = sampler.state.offsets[request.req_slot].tolist()
        fill([request])
        return before, sampler.state.offsets[request.req_slot].tolist()

    before, after = core_of(engine).call(before_and_after)
    assert before == after


def test_without_the_mode_the_same_check_fails(start_on_cpu, tiny):
    with pytest.raises(AssertionError):
        assert_one_result([start_on_cpu(tiny), start_on_cpu(tiny, chunked_prefill_size=7)], tiny, 6)


def with_an_adapter(engines, tiny):
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"])
    judge = Tiny(with_adapter(tiny.model, config), None)
    for engine in engines:
        tensors = peft.get_peft_model_state_dict(judge.model)
        engine.load_lora_adapter_from_tensors("a", tensors, config.to_dict())
    return judge


def test_an_adapter_has_one_result(start, tiny):
    engines = [start(tiny, **EXACT, enable_lora=True, chunked_prefill_size=n) for n in (99, 7)]
    assert_one_result(engines, with_an_adapter(engines, tiny), 4, lora_path="a")


@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton's interpreter is off")
def test_our_kernels_give_one_result_in_the_interpreter(start_on_cpu, tinies, sums_in_order):
    pytest.importorskip("triton")
    tiny = tinies("mixtral", num_hidden_layers=1, num_key_value_heads=1, num_local_experts=2)
    arguments = EXACT | {"attention_backend": "triton"}
    engines = [start_on_cpu(tiny, **arguments, chunked_prefill_size=n) for n in (99, 30)]
    assert_one_result(engines, tiny, 2, length=3, most=3)


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "count"), [("qwen3", 200), ("qwen2-moe", 30)])
def test_many_arrangements_in_bf16(start_on_cpu, tinies, family, count):
    from tests.tiny import WIDE_LAYERS

    tiny = tinies(family, **WIDE_LAYERS, moe_intermediate_size=256)
    arguments = EXACT | {"device": "cuda", "dtype": "bfloat16", "max_running_requests": 160}
    variants = [
        {"max_total_tokens": 32768},
        {"chunked_prefill_size": 29, "disable_cuda_graph": True},
        {"max_total_tokens": 1600, "cuda_graph_max_bs": 8},
    ]
    engines = [start_on_cpu(tiny, **arguments | each) for each in variants]
    replies = assert_one_result(engines, tiny, count, length=100, most=150, gap=0.02, given=243)
    # The youngest of a crowd that outgrows the pool is sure to be preempted.
    crowd = [PARAMS | {"max_new_tokens": 100, "sampling_seed": seed} for seed in range(24, 4, -1)]
    *_, last = engines[2].generate(None, crowd, [random_prompt(243)] * 20, return_logprob=True)
    assert last["meta_info"]["num_retractions"] and outcome(last) == outcome(replies[0])


def test_what_cannot_be_exact_is_refused(start_on_cpu, tinies):
    for family, arguments, cause in [
        ("llama", {"tp_size": 2}, "tp_size=1"),
        ("llama", {"is_embedding": True}, "generates"),
        ("gpt2", {"attention_backend": "triton"}, "our own layers|needs a GPU"),
    ]:
        with pytest.raises(sidecar.ConfigError, match=cause):
            start_on_cpu(tinies(family), **EXACT, **arguments)
