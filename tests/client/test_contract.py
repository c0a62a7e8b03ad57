"""The engine's own tests, with a `Client` of a server wherever they start an `Engine`."""

import importlib
import inspect

import pytest

import sidecar
from tests.tiny import GREEDY

SUITES = [
    "core/partial_rollouts", "frontend/bad_requests", "frontend/input_embeds", "frontend/replies",
    "frontend/scoring", "frontend/sessions", "memory/release", "models/experts", "models/vision",
    "runner/guided", "runner/logprobs", "runner/profile", "runner/top_p_sets", "text/stopping",
    "weights/distributed", "weights/lora", "weights/trainer_adapter", "weights/trainer_models",
    "weights/updates", "runner/hidden_states", "runner/thinking_budget", "core/stats",
    "runner/fp32_head",
]  # fmt: skip
STARTERS = {"start", "start_on_cpu", "engine", "cpu_engine"}


@pytest.fixture
def start_on_cpu(serve_on_threads):
    return serve_on_threads


def adopt(suite):
    """A suite's own fixtures, and its tests that start an engine and may do so in any process."""
    members = vars(importlib.import_module("tests." + suite.replace("/", ".test_")))
    fixtures = {name for name, each in members.items() if hasattr(each, "_fixture_function_marker")}
    for name, member in members.items():
        if name in fixtures:
            yield name, member
        elif name.startswith("test_") and is_shared(member, STARTERS | fixtures):
            yield f"test_{suite.replace('/', '_')}_{name.removeprefix('test_')}", member


def is_shared(test, starters):
    marks = {mark.name for mark in getattr(test, "pytestmark", ())}
    return "in_process" not in marks and starters & {*inspect.signature(test).parameters}


for each in SUITES:
    globals().update(adopt(each))


def test_an_iterator_that_breaks_off_changes_nothing_and_is_drained(cpu_engine, tiny):
    tensors = list(tiny.trained().model.named_parameters())
    items = iter([*tensors[:5], ("a", None), *tensors[5:]])
    with pytest.raises(sidecar.WeightUpdateError, match="not a tensor.*unchanged"):
        cpu_engine.update_weights_from_tensor(items)
    assert not list(items)
    with pytest.raises(ZeroDivisionError):
        cpu_engine.update_weights_from_tensor(each or 1 / 0 for each in [*tensors, None])
    tiny.assert_served_by(cpu_engine)


@pytest.mark.parametrize(
    ("family", "model_impl"),
    [("qwen2-moe", "auto"), ("mixtral", "auto"), ("gpt2", "auto"), ("phi3", "transformers")],
)
def test_the_client_knows_the_tensors_of_each_kind_of_model(
    start_on_cpu, tinies, family, model_impl
):
    tiny = tinies(family)
    client, trained = start_on_cpu(tiny, model_impl=model_impl), tiny.trained()
    assert len(client.verify_weights(trained.model)) == len(trained.model.state_dict())
    with client.handover(trained.model):
        pass
    assert client.verify_weights(trained.model) == []
    trained.assert_served_by(client)


def test_a_callable_is_never_sent(cpu_engine):
    with pytest.raises(sidecar.RequestError, match="custom_logit_processors names at its start"):
        cpu_engine.generate("a", GREEDY, custom_logit_processor=print)


def test_the_client_has_the_engines_methods():
    def methods(kind):
        members = inspect.getmembers(kind, inspect.isfunction)
        return {name: inspect.signature(each) for name, each in members if name[0] != "_"}

    ours = methods(sidecar.Client)
    del ours["open_episode"]  # an episode is a URL, which only a server has
    assert ours == methods(sidecar.Engine) != {}
