"""Random sequences of calls. Each gives transformers' answer, or the error that it should."""

import asyncio
import copy
from contextlib import ExitStack, contextmanager

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import sidecar
from sidecar.memory.residency import TAGS
from tests.eagle_head import Head
from tests.server.threaded import ThreadedServer
from tests.speculative.drafters import NGRAM, eagle
from tests.tiny import Tiny, assert_idle, random_prompt, state_of

DEADLINE_S = 60  # for each call over HTTP; within the process, pytest's timeout is the deadline
SMALL = {
    "max_total_tokens": 192, "max_running_requests": 4, "chunked_prefill_size": 24,
    "random_seed": 0, "enable_memory_saver": True,
}  # fmt: skip

prompts = st.builds(random_prompt, st.sampled_from([3, 16, 40, 70]), st.integers(0, 1))
tag_sets = st.sets(st.sampled_from(TAGS), min_size=1) | st.just({*TAGS})


@contextmanager
def refused_if(condition):
    if condition:
        with pytest.raises(sidecar.EngineStateError):
            yield
    else:
        yield


class Calls(RuleBasedStateMachine):
    """Requests run beside the rules, so they are at a different point in every example."""

    def __init__(self, engine, tiny):
        super().__init__()
        self.engine = engine
        engine.update_weights_from_model(tiny.model, weight_version="default")
        self.tiny, self.model = tiny, copy.deepcopy(tiny.model)
        self.names = [name for name, _ in self.model.named_parameters()]
        self.oracles = {"default": tiny}
        self.released, self.invalid = set(), set()
        self.is_paused = False
        self.streams = {}
        self.on_old_kv = set()  # streams that were paused in place across an update
        self.num_streams = 0

    @property
    def is_unready(self):
        return bool(self.released or self.invalid)

    def count_unfinished(self):
        state = state_of(self.engine)
        return state["num_running_reqs"] + state["num_waiting_reqs"]

    def check(self, reply, may_be_on_old_kv=False):
        versions = reply["meta_info"]["weight_versions"]
        bounds = [0] + [span["end"] for span in versions]
        assert [span["start"] for span in versions] == bounds[:-1]
        assert bounds[-1] == len(reply["output_ids"])
        for span in versions[:1] if may_be_on_old_kv else versions:
            gaps = self.oracles[span["version"]].gaps(reply)
            assert gaps[span["start"] : span["end"]].max() < 1e-4

    @rule(prompt=prompts)
    def generate(self, prompt):
        with refused_if(self.is_unready or self.is_paused):
            reply = self.engine.generate(None, {"max_new_tokens": 4}, prompt, return_logprob=True)
            Tiny(self.model, None).assert_logprobs(reply)

    @rule(prompt=prompts, n=st.integers(1, 3), length=st.integers(1, 50), head_start=st.booleans())
    def stream(self, prompt, n, length, head_start):
        rid, self.num_streams = str(self.num_streams), self.num_streams + 1
        params = {"n": n, "max_new_tokens": length, "ignore_eos": True}
        with refused_if(self.is_unready and not self.is_paused):
            stream = self.engine.generate(
                None, params, [prompt], return_logprob=True, stream=True, rid=rid
            )
            chunks = [next(stream)] if head_start and not self.is_paused else []
            self.streams[rid] = (stream, chunks, n, length)

    @rule(
        seed=st.integers(0, 3), form=st.sampled_from(["model", "list", "iterator", "half", "bad"])
    )
    def update(self, seed, form):
        model = self.tiny.trained(seed).model
        items = list(model.named_parameters())
        items = items[seed % 2 :: 2] if form == "half" else items
        version = f"v{len(self.oracles)}"
        is_running = self.is_paused and state_of(self.engine)["num_running_reqs"]
        with refused_if("weights" in self.released):
            if form == "bad":
                with pytest.raises(sidecar.WeightUpdateError):
                    self.engine.update_weights_from_tensor([*items, ("unknown", torch.ones(1))])
                return
            given = {"model": model, "iterator": iter(items)}.get(form, items)
            self.engine.update_weights_from_tensor(
                given, partial=form == "half", weight_version=version
            )
            self.model.load_state_dict(dict(items), strict=False)
            self.oracles[version] = Tiny(copy.deepcopy(self.model), None)
            self.invalid -= {name for name, _ in items}
            self.on_old_kv |= {*self.streams} if is_running else set()

    @rule(tags=tag_sets)
    def release(self, tags):
        was_busy = self.count_unfinished() and not self.is_paused
        try:
            self.engine.release_memory_occupation(tags)
        except sidecar.EngineStateError:
            assert was_busy
            return
        self.released |= tags
        self.invalid |= {*self.names} if "weights" in tags else set()

    @rule(tags=tag_sets)
    def resume(self, tags):
        self.engine.resume_memory_occupation(tags)
        self.released -= tags | {"cuda_graph"} if "kv_cache" in tags else tags

    @rule(mode=st.sampled_from(["abort", "retract", "in_place"]))
    def pause(self, mode):
        self.engine.pause_generation(mode)
        self.is_paused = True
        assert mode == "in_place" or state_of(self.engine)["num_used_tokens"] == 0
        assert mode != "abort" or not self.count_unfinished()

    @rule()
    def go_on(self):
        with refused_if(self.is_unready and self.count_unfinished()):
            self.engine.continue_generation()
            self.is_paused = False

    @rule()
    def recover(self):
        """Without this, most of an example would be spent being refused."""
        self.resume({*TAGS})
        if self.invalid:
            self.update(0, "list")
        self.go_on()

    @rule(age=st.integers(1, 3))
    def abort(self, age):
        rid = str(self.num_streams - age)
        self.engine.abort_request(rid)
        assert self.engine.abort_request(rid) == 0

    @rule(age=st.integers(1, 3))
    def drop_a_stream(self, age):
        rid = str(self.num_streams - age)
        if self.streams.pop(rid, None):
            assert self.engine.abort_request(rid) == 0

    @precondition(lambda self: not (self.is_unready or self.is_paused))
    @rule(prompt=prompts, turns=st.integers(0, 30))
    def cancel_one_of_two_tasks(self, prompt, turns):
        async def ask():
            params = {"max_new_tokens": 4}
            kept, left = (
                asyncio.create_task(
                    self.engine.async_generate(None, params, prompt, return_logprob=True)
                )
                for _ in range(2)
            )
            for _ in range(turns):
                await asyncio.sleep(0)
            left.cancel()
            return await kept

        Tiny(self.model, None).assert_logprobs(asyncio.run(ask()))

    @rule()
    def flush(self):
        was_busy = self.count_unfinished() and not self.is_paused
        assert self.engine.flush_cache() or was_busy

    @invariant()
    def the_state_is_as_expected(self):
        state = state_of(self.engine)
        assert ({*state["released_tags"]}, state["is_paused"]) == (self.released, self.is_paused)
        assert state["num_running_reqs"] or not state["num_used_tokens"]

    def teardown(self):
        self.recover()
        for rid, (stream, chunks, n, length) in self.streams.items():
            ended = [each for each in [*chunks, *stream] if each["meta_info"]["finish_reason"]]
            assert sorted(reply["index"] for reply in ended) == list(range(n))
            for reply in ended:
                is_aborted = reply["meta_info"]["finish_reason"]["type"] == "abort"
                assert is_aborted or len(reply["output_ids"]) == length
                self.check(reply, rid in self.on_old_kv)
        assert_idle(self.engine)
        assert self.engine.verify_weights(self.model) == []


@contextmanager
def opened(channel, path, **arguments):
    with ExitStack() as stack:

        def url():
            return stack.enter_context(ThreadedServer(path, **SMALL, **arguments)).url

        start = {
            "engine": lambda: sidecar.Engine(path, **SMALL, **arguments),
            "client": lambda: sidecar.Client(url(), timeout=DEADLINE_S),
            "runtime": lambda: sidecar.Runtime(path, **SMALL, **arguments, timeout=DEADLINE_S),
            "router": lambda: sidecar.Router([url(), url()], timeout=DEADLINE_S),
        }
        yield stack.enter_context(start[channel]())


def run_examples(engine, tiny, count, **changes):
    """They share the engine, so a failure is not shrunk."""
    options = settings(
        max_examples=count, stateful_step_count=40, deadline=None, derandomize=True, database=None,
        suppress_health_check=list(HealthCheck), phases=[Phase.generate],
    )  # fmt: skip
    run_state_machine_as_test(lambda: Calls(engine, tiny), settings=settings(options, **changes))


@pytest.mark.parametrize("drafter", ["none", "head", "ngram"])
def test_random_calls(tiny, device, tmp_path, drafter):
    head = eagle(str(Head(tiny.model).save(tmp_path)))
    arguments = {"none": {}, "head": head, "ngram": NGRAM}[drafter]
    with opened("engine", tiny.path, device=device, **arguments) as engine:
        run_examples(engine, tiny, 40 if device == "cpu" and not arguments else 8)


@pytest.mark.parametrize("channel", ["client", "runtime", "router"])
def test_random_calls_over_http(tiny, channel, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    with opened(channel, tiny.path, device="cpu") as engine:
        run_examples(engine, tiny, 4)
