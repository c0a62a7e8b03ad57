"""Ctrl-C at each point of a call. The engine is then as if the call had been made, or had not."""

import sys
from contextlib import nullcontext

import pytest

import sidecar
from tests.server.threaded import ThreadedServer
from tests.tiny import GREEDY, random_prompt, state_of

pytestmark = [
    pytest.mark.timeout(120),
    pytest.mark.filterwarnings("ignore:coroutine .* was never awaited"),
    pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning"),
]

PROMPT, SHORT = random_prompt(40), GREEDY | {"max_new_tokens": 2}
MOST_POINTS = 20  # at each end of a call, and in its middle


def interrupted(call, point):
    """Python handles signals as a function starts and after a C call, where a profiler runs too.

    Return the number of points passed, and the error, whose frames a notebook would keep alive.
    """
    num_passed = 0

    def profile(frame, event, _):
        nonlocal num_passed
        if event in ("call", "c_return"):
            num_passed += 1
            if num_passed == point:
                raise KeyboardInterrupt

    try:
        sys.setprofile(profile)
        call()
    except KeyboardInterrupt as problem:
        return num_passed, problem
    finally:
        sys.setprofile(None)
    return num_passed, None


def pause(engine, _):
    engine.pause_generation("retract")


def begin(engine, _):
    engine.begin_weight_update()


def begin_and_send(engine, models):
    engine.begin_weight_update()
    engine.update_weights_from_model(models[0].model)


def nothing(engine, _):
    pass


CALLS = {  # what comes before, and the call
    "pause": (nothing, pause),
    "continue": (pause, lambda engine, _: engine.continue_generation()),
    "begin": (nothing, begin),
    "end": (begin_and_send, lambda engine, _: engine.end_weight_update()),
    "generate": (nothing, lambda engine, _: engine.generate(None, SHORT, PROMPT)),
    "stream": (nothing, lambda engine, _: [*engine.generate(None, SHORT, PROMPT, stream=True)]),
    "update": (nothing, lambda engine, models: engine.update_weights_from_model(models[1].model)),
    "release": (nothing, lambda engine, _: engine.release_memory_occupation(["kv_cache"])),
}


def check_and_mend(engine, models):
    """No call waits for ever or is wrongly refused, and no sample has KV from other weights."""
    state = state_of(engine)
    if state["is_paused"] or state["is_update_open"]:
        with pytest.raises((sidecar.EngineStateError, UserWarning), match="this thread held"):
            engine.generate(None, SHORT, PROMPT)
    if state["is_paused"]:
        engine.continue_generation()
    if state["is_update_open"]:
        engine.end_weight_update(partial=True)
    if state["released_tags"]:
        engine.resume_memory_occupation()
    whole = [each for each in models if not engine.verify_weights(each.model)]
    try:
        reply = engine.generate(None, SHORT, PROMPT, return_logprob=True)
    except sidecar.EngineStateError as problem:
        assert "incomplete" in str(problem) or "left out" in str(problem)
        whole = []
    else:
        whole[0].assert_logprobs(reply)
    if whole != models[:1]:
        engine.update_weights_from_model(models[0].model)
        models[0].assert_logprobs(engine.generate(None, SHORT, PROMPT, return_logprob=True))


def interrupt_everywhere(engine, tiny, name):
    (before, call), models = CALLS[name], [tiny, tiny.trained()]

    def attempt(point):
        before(engine, models)
        count, problem = interrupted(lambda: call(engine, models), point)
        check_and_mend(engine, models)
        return count, bool(problem)

    attempt(None)  # which fills caches
    count, _ = attempt(None)
    points = range(1, count + 1)
    chosen = {*points[:MOST_POINTS], *points[-MOST_POINTS:], *points[:: count // MOST_POINTS + 1]}
    assert sum(attempt(point)[1] for point in sorted(chosen)) > len(chosen) / 2


@pytest.mark.parametrize("name", CALLS)
def test_a_call_of_the_engine(cpu_engine, tiny, name):
    interrupt_everywhere(cpu_engine, tiny, name)


@pytest.mark.parametrize(("name", "has_router"), [("pause", False), ("continue", True)])
def test_a_call_over_http(tiny, name, has_router):
    with (
        ThreadedServer(tiny.path, device="cpu", max_total_tokens=256) as client,
        sidecar.Router([client.url]) if has_router else nullcontext(client) as engine,
    ):
        interrupt_everywhere(engine, tiny, name)
