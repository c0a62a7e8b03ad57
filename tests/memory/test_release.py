"""Release and resume."""

import asyncio
from contextlib import nullcontext
from itertools import combinations

import psutil
import pytest
import torch

import sidecar
from sidecar.config import EngineConfig
from sidecar.kv_cache.budget import Footprint, initial_pages
from sidecar.memory.residency import TAGS
from tests.internals import backend_of, core_of
from tests.tiny import GREEDY, random_prompt, state_of

GIB = 2**30


@pytest.fixture(params=[True, False], ids=["saver", "plain"])
def engine(request, start, tiny):
    return start(tiny, enable_memory_saver=request.param)


def update(engine, tiny):
    engine.update_weights_from_tensor(tiny.model.named_parameters())


def test_an_rl_step_in_memory_full_of_nan(resumed_memory_is_nan, engine, tiny):
    for step in range(3):
        params = {"n": 5, "max_new_tokens": 20, "repetition_penalty": 1.1}
        for reply in engine.generate(None, params, random_prompt(37), return_logprob=True):
            tiny.assert_logprobs(reply)
        engine.release_memory_occupation()
        tiny = tiny.trained(step)
        engine.resume_memory_occupation()
        update(engine, tiny)


def test_kept_weights_need_no_update_and_the_cache_is_forgotten(
    resumed_memory_is_nan, engine, tiny
):
    for tags in (["kv_cache"], ["cuda_graph"], ["kv_cache", "cuda_graph"]):
        tiny.assert_served_by(engine)
        engine.release_memory_occupation(tags)
        engine.resume_memory_occupation(tags)
    tiny.assert_served_by(engine)


def test_released_weights_are_refused_until_all_are_rewritten(engine, tiny):
    items = list(tiny.model.named_parameters())
    engine.release_memory_occupation(["weights"])
    with pytest.raises(sidecar.EngineStateError, match="weights are released"):
        update(engine, tiny)
    engine.resume_memory_occupation(["weights"])
    with pytest.raises(sidecar.EngineStateError, match="21 of 21 tensors"):
        engine.generate("a")
    engine.update_weights_from_tensor(items[:-1])
    with pytest.raises(sidecar.EngineStateError, match=f"1 of 21 tensors.*{items[-1][0]}"):
        engine.generate("a")
    engine.update_weights_from_tensor(items[-1:])
    tiny.assert_served_by(engine)


def test_tags_come_back_in_stages_and_repeats_are_harmless(engine, tiny):
    for _ in range(2):
        engine.release_memory_occupation()
    for _ in range(2):
        engine.resume_memory_occupation(["weights"])
    update(engine, tiny)
    with pytest.raises(sidecar.EngineStateError, match="released.*kv_cache"):
        engine.generate("a")
    for _ in range(2):
        engine.resume_memory_occupation(["weights", "kv_cache"])
    tiny.assert_served_by(engine)


def test_release_is_refused_while_busy_and_for_unknown_tags(cpu_engine, tiny):
    params = GREEDY | {"max_new_tokens": 300}
    stream = cpu_engine.generate("a", params, return_logprob=True, stream=True)
    with pytest.raises(sidecar.EngineStateError, match="1 requests are unfinished"):
        cpu_engine.release_memory_occupation()
    with pytest.raises(sidecar.RequestError, match="did you mean 'kv_cache'"):
        cpu_engine.release_memory_occupation(["weights", "kvcache"])
    tiny.assert_greedy(list(stream)[-1])


def test_a_failed_resume_rolls_back_and_can_be_retried(engine, tiny, monkeypatch):
    engine.release_memory_occupation()
    with monkeypatch.context() as patch:
        answers = iter([GIB, 0])
        patch.setattr("sidecar.memory.device.free_bytes", lambda device: next(answers))
        with pytest.raises(sidecar.EngineStateError, match="still released.*kv_cache"):
            engine.resume_memory_occupation()
    assert state_of(engine)["released_tags"] == ["weights", "kv_cache", "cuda_graph"]
    engine.resume_memory_occupation()
    update(engine, tiny)
    tiny.assert_served_by(engine)


def test_resume_takes_a_smaller_pool_when_the_trainer_has_grown(engine, tiny, monkeypatch):
    engine.release_memory_occupation(["kv_cache"])
    footprint = backend_of(engine).resolved.footprint()
    free = footprint.slots + footprint.activations
    monkeypatch.setattr("sidecar.runner.executor.free_bytes", lambda device: free)
    with pytest.raises(sidecar.EngineStateError, match="not enough memory for kv_cache"):
        engine.resume_memory_occupation()
    free += 21 * footprint.page
    with pytest.warns(UserWarning, match="shrank from 4096 to 288 tokens"):
        engine.resume_memory_occupation()
    for seed in range(3):
        replies = engine.generate(
            None, GREEDY | {"max_new_tokens": 60}, [random_prompt(80, seed + i) for i in range(3)],
            return_logprob=True,
        )  # fmt: skip
        for reply in replies:
            tiny.assert_greedy(reply)


def test_release_and_shutdown_free_cpu_memory(start_on_cpu, tinies):
    engine = start_on_cpu(tinies("llama", vocab_size=300_000), load_format="dummy")
    weight_bytes, process = 2 * 300_000 * 64 * 4, psutil.Process()
    for give_back in (engine.release_memory_occupation, engine.shutdown):
        engine.resume_memory_occupation()
        with core_of(engine).borrow() as core:
            core.weights.fill_randomly()
        before = process.memory_info().rss
        give_back()
        assert before - process.memory_info().rss > 0.9 * weight_bytes


@pytest.mark.parametrize(
    ("arguments", "kv_gib"),
    [
        ({}, (60 - 16) * 0.85),  # leaves 16 bytes for each of the trainer's parameters
        ({"mem_fraction_static": 0.5}, 0.5 * 64 - 2 - 1),
        ({"mem_fraction_static": 1.0}, 60),
        ({"max_total_tokens": 16 * 1024}, 1),
        ({"max_total_tokens": 10**9}, 60),
    ],
)
def test_the_size_of_the_pool(arguments, kv_gib):
    pages = initial_pages(
        EngineConfig(model_path="unused", **arguments),
        Footprint(page=2**20, slots=GIB, activations=GIB),
        free=62 * GIB, weight_bytes=2 * GIB, num_parameters=GIB, context_pages=512,
        useful_pages=2**18, is_cpu=False,
    )  # fmt: skip
    assert pages / 1024 == pytest.approx(kv_gib, abs=0.01)


@pytest.mark.parametrize("uses_saver", [True, False])
def test_a_cpu_backup_keeps_the_latest_weights(resumed_memory_is_nan, start, tiny, uses_saver):
    engine = start(tiny, enable_weights_cpu_backup=True, enable_memory_saver=uses_saver)
    for step in range(2):
        for _ in range(2):
            engine.release_memory_occupation()
        engine.resume_memory_occupation()
        tiny.assert_served_by(engine)
        tiny = tiny.trained(step)
        update(engine, tiny)


def test_handover_lends_all_memory_and_takes_the_new_weights(resumed_memory_is_nan, engine, tiny):
    trainer = tiny.trained()
    with pytest.raises(ZeroDivisionError), engine.handover(trainer.model):
        raise ZeroDivisionError
    for step in range(2):
        with engine.handover(trainer.model):
            assert state_of(engine)["released_tags"] == ["weights", "kv_cache", "cuda_graph"]
            trainer.model.load_state_dict(tiny.trained(step).model.state_dict())
        trainer.assert_served_by(engine)
    with pytest.raises(sidecar.WeightUpdateError), engine.handover(torch.nn.Linear(1, 1)):
        pytest.fail("the step ran")
    trainer.assert_served_by(engine)


@pytest.mark.parametrize(
    "tags", [c for n in (1, 2, 3) for c in combinations(TAGS, n)], ids="+".join
)
def test_every_call_in_every_state_works_or_names_the_state(cpu_engine, tiny, tags):
    engine, model = cpu_engine, tiny.model
    engine.release_memory_occupation(tags)
    for call in [
        lambda: engine.generate("a"),
        lambda: engine.generate("a", stream=True),
        lambda: asyncio.run(engine.async_generate("a")),
        lambda: engine.logprobs([1, 2]),
        lambda: engine.score("a", "b", [1]),
    ]:
        with pytest.raises(sidecar.EngineStateError, match=f"released.*{tags[0]}"):
            call()
    refusal = pytest.raises(sidecar.EngineStateError, match="weights are released")
    for call in [
        lambda: update(engine, tiny),
        lambda: engine.update_weights_from_model(model),
        lambda: engine.update_weights_from_disk(tiny.path),
        lambda: engine.verify_weights(model),
        lambda: engine.get_weights_by_name("lm_head.weight"),
    ]:
        with refusal if "weights" in tags else nullcontext():
            call()
    engine.pause_generation()
    engine.continue_generation()
    assert engine.flush_cache() and engine.abort_request(abort_all=True) == 0
    engine.resume_memory_occupation()
    if "weights" in tags:
        assert len(engine.verify_weights(model)) == 21
        with pytest.raises(sidecar.EngineStateError, match="no valid data"):
            engine.get_weights_by_name("lm_head.weight")
        update(engine, tiny)
    tiny.assert_served_by(engine)


def test_a_pool_in_several_slabs(resumed_memory_is_nan, start, tinies, monkeypatch):
    monkeypatch.setattr("sidecar.kv_cache.storage.PIECE_BYTES", 2_200_000)  # two layers
    monkeypatch.setattr("sidecar.kv_cache.storage._COPY_BYTES", 20_000)  # two pages of those
    tiny = tinies("llama", num_hidden_layers=3)
    engine = start(tiny, enable_memory_saver=True)
    with engine.handover(tiny.model), core_of(engine).borrow() as core:
        assert [len(slab) for slab in core.executor.runner.decoder.storage.slabs] == [2, 1]
    params = {"n": 6, "max_new_tokens": 20}
    for reply in engine.generate(None, params, random_prompt(37), return_logprob=True):
        tiny.assert_logprobs(reply)


def test_a_release_may_follow_a_closed_stream_at_once(cpu_engine):
    for _ in range(15):
        stream = cpu_engine.generate("a", GREEDY | {"n": 16, "max_new_tokens": 200}, stream=True)
        next(stream)
        stream.close()
        cpu_engine.release_memory_occupation(["kv_cache"])
        cpu_engine.resume_memory_occupation()
    assert state_of(cpu_engine)["totals"]["finished_by_abort"] > 0
