"""Steps that hold decode rows beside prefill rows."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from sidecar.runner.runner import Runner
from sidecar.scheduler.batch import Batch
from tests.tiny import GREEDY, WIDE_HEADS, assert_idle, random_prompt
from tests.tiny_vision import FIRST, SECOND, make_tiny_vision
from tests.weights.adapters import adapted

MIXED = {"chunked_prefill_size": 20}
PROMPTS = [[1, 5, 7], [2, *random_prompt(30)], [3, *random_prompt(45, seed=1)]]


@pytest.fixture
def mixed(monkeypatch):
    """The steps that had both kinds of row. A test that runs none fails."""
    batches, launch = [], Runner.launch

    def watched(runner, batch, *rest):
        if batch.num_decode_rows and not batch.is_decode_only:
            batches.append(batch)
        return launch(runner, batch, *rest)

    monkeypatch.setattr(Runner, "launch", watched)
    yield batches
    assert batches


@pytest.mark.filterwarnings("ignore:.*without CUDA graphs")
@pytest.mark.parametrize("family", ["gemma3", "qwen3-moe", "gpt2"])
def test_groups_scored_prompts_and_preemption(start, tinies, mixed, family):
    tiny = tinies(family)
    engine, params = start(tiny, **MIXED, max_total_tokens=256), {"n": 2, "max_new_tokens": 70}
    replies = engine.generate(
        None, params | {"ignore_eos": True}, PROMPTS, return_logprob=True, logprob_start_len=0
    )
    for reply in replies:
        tiny.assert_logprobs(reply)
        tiny.assert_prompt_logprobs(reply)
    assert any(reply["meta_info"]["num_retractions"] for reply in replies)
    assert max(batch.query_lens.sum() for batch in mixed) == 20
    assert_idle(engine)


def test_the_triton_kernels(start, tinies, mixed):
    pytest.importorskip("triton")
    tiny = tinies("llama", num_hidden_layers=1, num_key_value_heads=1)
    engine, params = start(tiny, **MIXED, attention_backend="triton"), {"max_new_tokens": 3}
    for reply in engine.generate(None, GREEDY | params, PROMPTS[:2], return_logprob=True):
        tiny.assert_greedy(reply)


@pytest.mark.parametrize("kind", ["TritonAttention", "BatchInvariantAttention"])
def test_a_graphs_arrays_keep_their_shapes_with_any_mix_of_rows(kind):
    backends = pytest.importorskip("sidecar.runner.attention.triton_backend")
    spec, rng = SimpleNamespace(num_heads=4, num_kv_heads=2, head_dim=64), np.random.default_rng(0)
    backend = getattr(backends, kind)(spec, torch.half, torch.half, torch.device("cpu"), 24)
    shapes = set()
    for decoding in range(25):
        counts = np.append(np.ones(decoding, int), rng.integers(1, 3, rng.integers(1, 20)))
        batch = Batch(counts, counts + rng.integers(0, 9000, len(counts)), 0 * counts[:, None])
        batch.token_ids, batch.group_sizes = (
            counts[decoding:].repeat(counts[decoding:]),
            counts[:decoding],
        )
        batch.shared_lens = 0 * batch.group_sizes
        *fixed, _ = backend.plan(batch, 64).arrays.items()
        shapes.add(tuple((name, each.shape) for name, each in fixed))
    assert len(shapes) == 1


@pytest.mark.gpu
def test_flashinfer(start_on_cpu, tinies, mixed):
    pytest.importorskip("flashinfer")
    tiny = tinies("qwen2", **WIDE_HEADS)
    engine = start_on_cpu(
        tiny, **MIXED, device="cuda", trainer_dtype="bfloat16", attention_backend="flashinfer"
    )
    for reply in engine.generate(None, GREEDY, PROMPTS, return_logprob=True):
        tiny.assert_logprobs(reply, tolerance=0.08)  # bf16 against fp32


@pytest.mark.parametrize(
    "drafts", [{}, {"speculative_algorithm": "NGRAM"}], ids=["plain", "drafts"]
)
def test_mixing_changes_no_bit_with_penalties_and_grammars(start, tiny, mixed, drafts):
    kinds = [{"frequency_penalty": 1.5}, {"regex": "[a-f]{12}"}, {"repetition_penalty": 1.4}]
    params = [{"max_new_tokens": 14, "sampling_seed": 3, "n": 2} | each for each in kinds]
    always = {"disable_adaptive_speculation": True} if drafts else {}
    plain, replies = (
        start(tiny, enable_deterministic_inference=True, **arguments).generate(
            None, params, PROMPTS, return_logprob=True
        )
        for arguments in ({"enable_mixed_chunk": False}, MIXED | drafts | always)
    )
    for reply, expected in zip(replies, plain, strict=True):
        key = "output_token_logprobs"
        assert reply["meta_info"][key] == expected["meta_info"][key]
        tiny.assert_logprobs(reply)
    assert re.fullmatch("[a-f]{12}", replies[2]["text"])
    assert any(each.matcher for batch in mixed for each in batch.owners[: batch.num_decode_rows])


def test_adapters(start, tiny, tmp_path, mixed):
    policy = adapted(tiny)
    policy.model.save_pretrained(tmp_path)
    engine, names = start(tiny, **MIXED, lora_paths=[f"a={tmp_path}"]), ["a", None, "a"]
    replies = engine.generate(None, GREEDY, PROMPTS, return_logprob=True, lora_path=names)
    for name, reply in zip(names, replies, strict=True):
        (policy if name else tiny).assert_greedy(reply)


def test_images(start, tmp_path, mixed):
    seer, images = make_tiny_vision(tmp_path, "qwen2_5_vl"), [FIRST, SECOND]
    engine = start(seer, **MIXED | {"chunked_prefill_size": 6})
    prompts = [seer.prompt_with([each]) for each in images]
    replies = engine.generate(None, GREEDY, prompts, image_data=images, return_logprob=True)
    for image, reply in zip(images, replies, strict=True):
        seer.seeing([image]).assert_greedy(reply)
