"""Sliding-window layers free their old pages, and the logprobs stay transformers'."""

import pytest
import torch

import sidecar
from sidecar.kv_cache.sliding_window_pool import SlidingWindowPool
from sidecar.memory.region import Region
from tests.internals import core_of
from tests.tiny import GREEDY, assert_idle, make_tiny, random_prompt, save_byte_tokenizer

LONG = random_prompt(150)


def five_to_one(path, **overrides):
    kinds = ["sliding_attention"] * 5 + ["full_attention"]
    tiny = make_tiny(path, "gemma3", num_hidden_layers=6, layer_types=kinds, **overrides)
    save_byte_tokenizer(path)
    return tiny


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return five_to_one(tmp_path_factory.mktemp("gemma"))


@pytest.fixture(autouse=True)
def poisoned(monkeypatch):
    """Fresh and resumed memory holds garbage: NaN, and page numbers far out of range."""
    empty, resume = Region.empty, Region.resume

    def poison(tensor):
        tensor.view(-1).view(torch.uint8).fill_(255 if tensor.is_floating_point() else 127)
        return tensor

    def poisoned_empty(region, *shape, dtype):
        tensor = empty(region, *shape, dtype=dtype)
        if region.tag == "kv_cache":
            vars(region).setdefault("poisoned", []).append(poison(tensor))
        return tensor

    def poisoned_resume(region):
        resume(region)
        for tensor in vars(region).get("poisoned", ()):
            poison(tensor)

    monkeypatch.setattr(Region, "empty", poisoned_empty)
    monkeypatch.setattr(Region, "resume", poisoned_resume)


def kv_bytes(engine):
    storage = core_of(engine).call(lambda core: core.executor.runner.decoder.storage)
    maps = [] if storage.page_maps is None else [storage.page_maps]
    return sum(each.nbytes for each in storage.slabs + maps)


def test_gemma_holds_32_windows_in_under_30_percent_of_their_whole_kv(start, tmp_path):
    tiny = five_to_one(tmp_path, sliding_window=64, max_position_embeddings=2048)
    engine = start(tiny, max_total_tokens=448)
    params = GREEDY | {"max_new_tokens": 48}
    reply = engine.generate(None, params, random_prompt(2000), return_logprob=True)
    assert len(reply["output_ids"]) == 48
    tiny.assert_greedy(reply)
    assert kv_bytes(engine) < 0.3 * 2048 * 6 * 2 * 2 * 16 * 4
    assert engine.get_server_info()["max_total_num_tokens"] == 448
    assert_idle(engine)


@pytest.mark.filterwarnings("ignore:.*without CUDA graphs")
@pytest.mark.parametrize(
    ("family", "arguments"),
    [
        ("gemma3", {"chunked_prefill_size": 40}),
        ("gemma3", {"enable_mixed_chunk": False, "chunked_prefill_size": 23}),
        ("gemma3", {"speculative_algorithm": "NGRAM", "disable_adaptive_speculation": True}),
        ("gemma3", {"model_impl": "transformers"}),
        ("mistral", {}),
    ],
    ids=["chunks", "mixed", "drafts", "transformers", "all-windows"],
)
def test_groups_preemption_and_later_turns(start, tinies, gemma, family, arguments):
    tiny = gemma if family == "gemma3" else tinies(family, num_hidden_layers=4)
    engine = start(tiny, max_total_tokens=256, **arguments)
    params = {"n": 5, "max_new_tokens": 100, "ignore_eos": True, "temperature": 0.3}
    replies = engine.generate(None, params, [[7], LONG], return_logprob=True)
    assert [len(reply["output_ids"]) for reply in replies] == [100] * 10
    assert any(reply["meta_info"]["num_retractions"] for reply in replies)
    for reply in replies:
        tiny.assert_logprobs(reply, 0.3)
    assert any(each["meta_info"].get("spec_num_correct_drafts") for each in replies) == (
        "speculative_algorithm" in arguments
    )
    history = LONG
    for cached in (None, 176, 208):
        turn = engine.generate(None, GREEDY | {"max_new_tokens": 30}, history, return_logprob=True)
        tiny.assert_greedy(turn)
        assert cached in (None, turn["meta_info"]["cached_tokens"])
        history = [*history, *turn["output_ids"], 9]
    assert_idle(engine)


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "fp8_e4m3"])
def test_freeing_changes_no_bit(start, tinies, monkeypatch, kv_cache_dtype):
    tiny = tinies("gemma3")
    arguments = {"enable_deterministic_inference": True, "kv_cache_dtype": kv_cache_dtype}
    params = {"n": 2, "max_new_tokens": 20, "ignore_eos": True, "sampling_seed": 1}

    def logprobs(engine):
        calls = [engine.generate(None, params, each, return_logprob=True) for each in prompts]
        return [each["meta_info"]["output_token_logprobs"] for call in calls for each in call]

    prompts, tight = [LONG, LONG[:40]], start(tiny, **arguments, max_total_tokens=128)
    actual = logprobs(tight)
    monkeypatch.setattr(SlidingWindowPool, "slide", lambda *_: None)
    assert actual == logprobs(start(tiny, **arguments))


def test_a_paused_request_goes_on_in_a_shrunken_pool(start, gemma, monkeypatch):
    engine = start(gemma)
    params = GREEDY | {"max_new_tokens": 100}
    stream = engine.generate(None, params, LONG, return_logprob=True, stream=True)
    next(stream)
    engine.pause_generation("retract")
    engine.release_memory_occupation(["kv_cache"])
    engine.resume_memory_occupation()
    needs = core_of(engine).call(lambda core: core.executor.resolved.footprint())
    free = needs.slots + needs.activations + 8 * needs.page
    monkeypatch.setattr("sidecar.runner.executor.free_bytes", lambda device: free)
    engine.release_memory_occupation(["kv_cache"])
    with pytest.warns(UserWarning, match="to 112 tokens"):
        engine.resume_memory_occupation()
    engine.continue_generation()
    *_, reply = stream
    assert len(reply["output_ids"]) == 100
    gemma.assert_greedy(reply)
    engine.release_memory_occupation(["kv_cache"])
    monkeypatch.setattr("sidecar.runner.executor.free_bytes", lambda device: 2**30)
    engine.resume_memory_occupation()
    gemma.assert_greedy(engine.generate(None, GREEDY, LONG, return_logprob=True))
    with pytest.raises(sidecar.RequestError, match="holds 432"):
        engine.generate(None, GREEDY, random_prompt(433))
