"""The engine computes what transformers does, however the work is scheduled."""

import pytest
import torch

from tests.tiny import GREEDY, assert_idle, random_prompt

FAMILIES = ["llama", "mistral", "qwen2", "qwen3-moe"]  # `test_families` has them all

SYSTEM = random_prompt(37, seed=1)
PROMPTS = [
    *[SYSTEM + random_prompt(30, seed=2)] * 3,
    SYSTEM + random_prompt(11, seed=3),  # ends with its page
    SYSTEM + random_prompt(11, seed=3),
    random_prompt(1, seed=4),
    random_prompt(90, seed=5),
]


def generate(engine, prompts=PROMPTS, **params):
    return engine.generate(input_ids=prompts, sampling_params=GREEDY | params, return_logprob=True)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "arguments",
    [{}, {"disable_radix_cache": True}, {"chunked_prefill_size": 13}],
    ids=["plain", "uncached", "chunked"],
)
def test_greedy_alone_in_a_batch_and_from_the_cache(start, tinies, family, arguments):
    tiny = tinies(family)
    engine = start(tiny, **arguments)
    cold, warm = generate(engine, max_new_tokens=20), generate(engine, max_new_tokens=20)
    engine.flush_cache()
    alone = generate(engine, PROMPTS[0], max_new_tokens=20)
    for reply in [*cold, *warm, alone]:
        tiny.assert_greedy(reply)
    assert alone["meta_info"]["cached_tokens"] == 0
    assert warm[-1]["meta_info"]["cached_tokens"] == (
        0 if "disable_radix_cache" in arguments else 80
    )
    assert_idle(engine)


@pytest.mark.parametrize("family", FAMILIES)
def test_preemption_loses_nothing(start, tinies, family):
    tiny = tinies(family)
    engine = start(tiny, max_total_tokens=320, chunked_prefill_size=50)
    replies = generate(engine, max_new_tokens=100)
    assert sum(reply["meta_info"]["num_retractions"] for reply in replies) > 0
    for reply in replies:
        assert len(reply["output_ids"]) == 100
        tiny.assert_greedy(reply)
    assert_idle(engine)


def test_greedy_tokens_equal_those_of_transformers_generate(engine, tiny):
    expected = tiny.model.generate(torch.tensor(PROMPTS[:1]), max_new_tokens=30, do_sample=False)
    reply = generate(engine, PROMPTS[0], max_new_tokens=30, ignore_eos=False)
    assert reply["prompt_ids"] + reply["output_ids"] == expected[0].tolist()


@pytest.mark.parametrize("family", ["llama3-tied", "mistral", "qwen2", "qwen3", "gemma3", "gpt2"])
@pytest.mark.parametrize(("dtype", "mean_gap"), [("bfloat16", 0.03), ("float16", 0.004)])
def test_half_precision_stays_near_fp32(start, tinies, family, dtype, mean_gap):
    tiny = tinies(family)
    replies = generate(start(tiny, dtype=dtype), temperature=1, max_new_tokens=20)
    assert 0 < torch.cat([tiny.gaps(reply) for reply in replies]).mean() < mean_gap


def test_copies_of_a_prompt_are_prefilled_once(engine):
    prompts = [PROMPTS[0], PROMPTS[-1]] * 4
    computed = [
        reply["meta_info"]["prompt_tokens"] - reply["meta_info"]["cached_tokens"]
        for reply in generate(engine, prompts, n=2)
    ]
    assert sorted(computed) == [0] * 14 + [67, 90]


def test_a_prefix_is_computed_once_within_one_batch(engine):
    replies = generate(engine, [SYSTEM + random_prompt(9, seed) for seed in range(5)])
    assert sorted(reply["meta_info"]["cached_tokens"] for reply in replies) == [0, 32, 32, 32, 32]


def test_a_later_turn_reuses_the_output_of_an_earlier_one(engine, tiny):
    first = generate(engine, SYSTEM, max_new_tokens=30)
    second = generate(engine, SYSTEM + first["output_ids"] + [5, 6])
    assert second["meta_info"]["cached_tokens"] == 64
    tiny.assert_greedy(second)


@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton's interpreter is off")
def test_the_engine_on_interpreted_triton_kernels(start_on_cpu, tinies):
    pytest.importorskip("triton")
    tiny = tinies("qwen3")
    engine = start_on_cpu(tiny, attention_backend="triton")
    for reply in generate(engine, PROMPTS[0][:35], n=3, temperature=1, max_new_tokens=3):
        tiny.assert_logprobs(reply)
