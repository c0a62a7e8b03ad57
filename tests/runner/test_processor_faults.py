"""Whatever a logit processor does wrong, its own request fails, and no other."""

import asyncio

import pytest

import sidecar
from tests.tiny import GREEDY, assert_idle, state_of

pytestmark = pytest.mark.timeout(60)

LONG = GREEDY | {"max_new_tokens": 400}


def raising(problem):
    def act(engine, tiny):
        raise problem

    return act


FAULTS = [
    (raising(SystemExit(3)), "SystemExit"),
    (raising(asyncio.CancelledError()), "CancelledError"),
    (raising(KeyboardInterrupt()), "KeyboardInterrupt"),
    (lambda engine, tiny: engine.generate("b"), "within one of its logit processors"),
    (lambda engine, tiny: asyncio.run(engine.async_generate("b")), "within one"),
    (lambda engine, tiny: engine.get_server_info(), "within one"),
    (lambda engine, tiny: engine.pause_generation(), "within one"),
    (lambda engine, tiny: engine.update_weights_from_model(tiny.trained().model), "within one"),
    (lambda engine, tiny: engine.shutdown(), "within one"),
]


@pytest.mark.parametrize(("act", "cause"), FAULTS)
def test_only_the_processors_request_fails(cpu_engine, tiny, act, cause):
    cpu_engine.pause_generation()
    beside = cpu_engine.generate("a", GREEDY, stream=True, return_logprob=True)
    failing = cpu_engine.generate(
        "a", GREEDY, stream=True, custom_logit_processor=lambda *_: act(cpu_engine, tiny)
    )
    cpu_engine.continue_generation()
    with pytest.raises(sidecar.RequestError, match=cause):
        list(failing)
    tiny.assert_greedy(list(beside)[-1])
    assert_idle(cpu_engine)
    tiny.assert_served_by(cpu_engine)


def test_a_processor_cannot_wait_for_a_stream_of_its_engine(cpu_engine, tiny):
    cpu_engine.pause_generation()
    other = cpu_engine.generate("a", LONG, stream=True)
    failing = cpu_engine.generate(
        "a", GREEDY, stream=True, custom_logit_processor=lambda *_: list(other)
    )
    cpu_engine.continue_generation()
    with pytest.raises(sidecar.RequestError, match="cannot wait for its own engine"):
        list(failing)
    tiny.assert_served_by(cpu_engine)


def test_a_stream_that_is_collected_within_the_engine_still_ends(cpu_engine, tiny):
    cpu_engine.pause_generation()
    streams = [cpu_engine.generate("a", LONG, stream=True) for _ in range(2)]

    def tensors():
        streams.pop()
        yield from tiny.model.named_parameters()

    def processor(logits, params):
        streams.clear()
        return logits

    cpu_engine.update_weights_from_tensor(tensors())
    guided = cpu_engine.generate("b", GREEDY, custom_logit_processor=processor, stream=True)
    cpu_engine.continue_generation()
    list(guided)
    assert state_of(cpu_engine)["totals"]["finished_by_abort"] == 2
