"""Pause, continue and abort, with updates and releases in between."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import sidecar
from tests.internals import backend_of, core_of
from tests.tiny import GREEDY, assert_idle, random_prompt, state_of

PARAMS = GREEDY | {"max_new_tokens": 40}
PROMPTS = [random_prompt(37), random_prompt(37), random_prompt(50, seed=1)]


def advance(engine, steps):
    """Run a paused engine for exactly so many steps, whatever the threads' timing."""
    with core_of(engine).borrow() as core:
        core.queue_arrivals()
        for _ in range(steps):
            core.step()
        core.pause("in_place")


def begin(engine, steps, prompts=PROMPTS, params=PARAMS, **options):
    engine.pause_generation("in_place")
    stream = engine.generate(None, params, prompts, return_logprob=True, stream=True, **options)
    advance(engine, steps)
    return stream


def finals(stream):
    ended = [chunk for chunk in stream if chunk["meta_info"]["finish_reason"]]
    return sorted(ended, key=lambda reply: reply["index"])


def spans(reply):
    return [tuple(span.values()) for span in reply["meta_info"]["weight_versions"]]


@pytest.mark.parametrize("how", ["abort_all", "rid", "pause"])
def test_running_preempted_and_unstarted_requests_abort_with_what_they_have(start, tiny, how):
    engine = start(tiny, max_running_requests=1)
    stream = begin(engine, 3, [random_prompt(20, seed) for seed in range(2)], rid="call")
    engine.pause_generation("retract")
    with core_of(
        engine
    ).borrow() as core:  # another request takes the request slot of the preempted one
        preempted = core.scheduler.waiting.pop(1)
        core.step()
        core.pause("in_place")
        core.scheduler.waiting.push_front(preempted)
    advance(engine, 4)
    unstarted = engine.generate(None, PARAMS, [[1]], return_logprob=True, stream=True, rid="late")
    if how == "abort_all":
        assert engine.abort_request(abort_all=True) == 3
    elif how == "rid":
        assert [engine.abort_request(rid) for rid in ("cal", "call", "late_0")] == [0, 2, 1]
    else:
        engine.pause_generation()

    replies = finals(stream) + finals(unstarted)
    assert sorted(len(reply["output_ids"]) for reply in replies) == [0, 3, 5]
    for reply in replies:
        meta_info, count = reply["meta_info"], len(reply["output_ids"])
        assert meta_info["finish_reason"]["type"] == "abort"
        assert meta_info["completion_tokens"] == len(meta_info["output_token_logprobs"]) == count
        assert meta_info["num_retractions"] == (count == 3)
        assert spans(reply) == ([("default", 0, count)] if count else [])
        if count:
            tiny.assert_greedy(reply)
    assert_idle(engine)
    engine.continue_generation()
    tiny.assert_served_by(engine)


def test_aborting_one_sample_leaves_its_siblings(engine, tiny):
    stream = begin(engine, 4, PROMPTS[0], PARAMS | {"n": 3}, rid="group")
    assert engine.abort_request("group_1") == 1
    engine.continue_generation()
    replies = finals(stream)
    assert [len(reply["output_ids"]) for reply in replies] == [40, 4, 40]
    for reply in replies:
        tiny.assert_greedy(reply)


@pytest.mark.parametrize("mode", ["retract", "in_place"])
@pytest.mark.parametrize("uses_saver", [True, False])
def test_paused_requests_survive_a_handover(start, tiny, mode, uses_saver):
    engine, trained = start(tiny, enable_memory_saver=uses_saver), tiny.trained()
    stream = begin(engine, 6, params=PARAMS | {"temperature": 1.0, "repetition_penalty": 1.2})
    engine.pause_generation(mode)
    assert (state_of(engine)["num_used_tokens"] == 0) == (mode == "retract")
    with engine.handover(trained.model):
        late = engine.generate(None, GREEDY, PROMPTS, return_logprob=True, stream=True)
        with pytest.raises(sidecar.EngineStateError, match="released"):
            engine.continue_generation()
    engine.continue_generation()
    for reply in finals(stream):
        assert spans(reply) == [("default", 0, 6), ("1", 6, 40)]
        assert reply["meta_info"]["weight_version"] == "1"
        assert max(tiny.gaps(reply)[:6].max(), trained.gaps(reply)[6:].max()) < 1e-4
    for reply in finals(late):
        trained.assert_greedy(reply)
    assert_idle(engine)


@pytest.mark.filterwarnings("ignore:.*past_key_values")
def test_in_place_keeps_old_kv_for_itself_and_never_shares_it(engine, tiny):
    stream, trained = begin(engine, 6), tiny.trained()
    engine.update_weights_from_model(trained.model)
    assert engine.flush_cache()
    engine.continue_generation()
    for reply in finals(stream):
        assert spans(reply) == [("default", 0, 6), ("1", 6, 40)]
        ids, kept = reply["prompt_ids"] + reply["output_ids"], len(reply["prompt_ids"]) + 5
        with torch.no_grad():
            cache = tiny.model(torch.tensor([ids[:kept]])).past_key_values
            logits = trained.model(torch.tensor([ids[kept:-1]]), past_key_values=cache).logits[0]
        expected = logits.log_softmax(1)[range(34), reply["output_ids"][6:]]
        logprobs = [row[0] for row in reply["meta_info"]["output_token_logprobs"][6:]]
        assert logprobs == pytest.approx(expected.tolist(), abs=1e-4)

        assert state_of(engine)["num_cached_tokens"] == 0
        trained.assert_greedy(engine.generate(None, GREEDY, ids, return_logprob=True))
        engine.flush_cache()


def test_prompt_logprobs_come_from_one_version(start, tiny):
    engine, trained = start(tiny, chunked_prefill_size=16), tiny.trained()
    stream = begin(engine, 2, PROMPTS[2:], logprob_start_len=0)
    engine.update_weights_from_model(trained.model)
    engine.continue_generation()
    rows = finals(stream)[0]["meta_info"]["input_token_logprobs"][1:]
    expected = trained.logits(PROMPTS[2]).log_softmax(1)[range(49), PROMPTS[2][1:]]
    assert [row[0] for row in rows] == pytest.approx(expected.tolist(), abs=1e-4)


def test_retracted_requests_meet_a_smaller_pool(engine, tiny, monkeypatch):
    stream = begin(engine, 6, [random_prompt(20), random_prompt(100)])
    unstarted = engine.generate(None, PARAMS, [random_prompt(100)], stream=True)
    engine.release_memory_occupation(["kv_cache"])
    footprint = backend_of(engine).resolved.footprint()
    free = footprint.slots + footprint.activations + 6 * footprint.page
    monkeypatch.setattr("sidecar.runner.executor.free_bytes", lambda device: free)
    with pytest.warns(UserWarning, match="to 80 tokens"):
        engine.resume_memory_occupation()
    engine.continue_generation()
    replies = finals(stream)
    assert [reply["meta_info"]["finish_reason"]["length"] for reply in replies] == [40, 6]
    tiny.assert_greedy(replies[0])
    assert "pool holds 80" in finals(unstarted)[0]["meta_info"]["finish_reason"]["message"]


@pytest.mark.in_process
def test_continue_from_another_thread_waits_for_the_update(engine, tiny):
    stream, trained = begin(engine, 6), tiny.trained()
    engine.pause_generation("retract")
    continuer = threading.Thread(target=engine.continue_generation)

    def tensors():
        for index, item in enumerate(trained.model.named_parameters()):
            if index == 10:
                continuer.start()
                continuer.join(0.2)
            yield item

    engine.update_weights_from_tensor(tensors())
    continuer.join()
    for reply in finals(stream):
        assert trained.gaps(reply)[6:].max() < 1e-4


def test_other_threads_and_tasks_wait_but_the_pausing_thread_cannot(cpu_engine, tiny):
    cpu_engine.pause_generation()
    with pytest.raises(sidecar.EngineStateError, match=r"until continue_generation\(\)"):
        cpu_engine.generate("a")

    async def main():
        task = asyncio.create_task(cpu_engine.async_generate("a", GREEDY, return_logprob=True))
        while state_of(cpu_engine)["num_waiting_reqs"] < 2:
            await asyncio.sleep(0.01)
        cpu_engine.continue_generation()
        return await task

    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(cpu_engine.generate, "b", GREEDY, return_logprob=True)
        tiny.assert_greedy(asyncio.run(main()))
    tiny.assert_greedy(waiting.result())


@pytest.mark.in_process
def test_the_pausing_thread_may_wait_for_another_to_continue(cpu_engine, tiny):
    stream = begin(cpu_engine, 2)

    def continue_once_warned():
        while not caught.list:
            time.sleep(0.01)
        cpu_engine.continue_generation()

    with (
        pytest.warns(UserWarning, match="this thread held") as caught,
        ThreadPoolExecutor() as pool,
    ):
        pool.submit(continue_once_warned)
        replies = finals(stream)
    assert [len(reply["output_ids"]) for reply in replies] == [40] * 3


def test_an_aborted_scoring_call_raises(cpu_engine):
    cpu_engine.pause_generation()
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(cpu_engine.logprobs, [1, 2, 3])
        while not cpu_engine.abort_request(abort_all=True):
            pass
    with pytest.raises(sidecar.EngineStateError, match="did not finish: aborted"):
        waiting.result()


def test_bad_arguments(cpu_engine, tiny):
    with pytest.raises(sidecar.RequestError, match="'inplace' is not one of"):
        cpu_engine.pause_generation("inplace")
    with pytest.raises(sidecar.RequestError, match="abort_all=True"):
        cpu_engine.abort_request("")
    tiny.assert_served_by(cpu_engine)
