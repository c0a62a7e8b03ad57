"""A trained model, its tokenizer and its chat template, against transformers."""

import pytest
import torch
import transformers

from tests.tiny import GREEDY, Tiny, assert_idle

pytestmark = pytest.mark.network

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    "What is the capital of France?",
    "What is the capital of France?",
    "Write a Python function that reverses a string, and then explain each line of it.",
    "Écris un haïku sur la neige. 雪",
]


@pytest.fixture(scope="module")
def smol():
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    return Tiny(model.eval(), SMOLLM2)


def chat_ids(tokenizer, question):
    chat = [{"role": "user", "content": question}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]


@pytest.mark.parametrize(
    "arguments",
    [{}, {"disable_radix_cache": True}, {"chunked_prefill_size": 19, "max_total_tokens": 256}],
    ids=["plain", "uncached", "chunked-preempting"],
)
def test_greedy_in_a_batch_from_the_cache_and_alone(start_on_cpu, smol, arguments):
    engine = start_on_cpu(smol, **arguments)
    prompts = [chat_ids(engine.get_tokenizer(), question) for question in QUESTIONS]
    is_preempting = "max_total_tokens" in arguments
    params = GREEDY | {"max_new_tokens": 70 if is_preempting else 12}
    batch = engine.generate(None, params, prompts, return_logprob=True)
    alone = engine.generate(None, GREEDY, prompts[2], return_logprob=True)
    for reply in [*batch, alone]:
        smol.assert_greedy(reply, tolerance=1e-3)
    assert any(reply["meta_info"]["num_retractions"] for reply in batch) == is_preempting
    assert bool(alone["meta_info"]["cached_tokens"]) != ("disable_radix_cache" in arguments)
    assert_idle(engine)


def test_text_and_its_end_equal_those_of_transformers_generate(start_on_cpu, smol):
    engine = start_on_cpu(smol)
    tokenizer = engine.get_tokenizer()
    prompt = chat_ids(tokenizer, QUESTIONS[0])
    expected = smol.model.generate(torch.tensor([prompt]), max_new_tokens=40, do_sample=False)
    reply = engine.generate(tokenizer.decode(prompt), {"temperature": 0, "max_new_tokens": 40})
    assert reply["prompt_ids"] + reply["output_ids"] == expected[0].tolist()
    assert reply["text"] == tokenizer.decode(reply["output_ids"], skip_special_tokens=True)
    assert reply["meta_info"]["finish_reason"] == {"type": "stop", "matched": 2}


def test_gpt2_equals_transformers(start_on_cpu):
    name = "openai-community/gpt2"
    gpt2 = Tiny(transformers.AutoModelForCausalLM.from_pretrained(name).eval(), name)
    engine = start_on_cpu(gpt2, chunked_prefill_size=19)
    for reply in engine.generate(QUESTIONS, GREEDY, return_logprob=True):
        gpt2.assert_greedy(reply, tolerance=1e-3)


def test_a_split_that_the_tokenizer_would_not_make_passes_through_turns(start_on_cpu, smol):
    engine = start_on_cpu(smol)
    tokenizer = engine.get_tokenizer()
    prompt, letter = chat_ids(tokenizer, QUESTIONS[0]), tokenizer.convert_tokens_to_ids("a")
    first = engine.generate(None, GREEDY | {"logit_bias": {letter: 100}}, prompt)
    assert first["output_ids"] == [letter] * 8 != tokenizer.encode(first["text"])

    turn = first["prompt_ids"] + first["output_ids"] + tokenizer.encode("<tool>Paris</tool>")
    second = engine.generate(None, GREEDY, turn, return_logprob=True)
    assert second["prompt_ids"] == turn
    smol.assert_greedy(second, tolerance=1e-3)
