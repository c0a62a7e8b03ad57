"""The sampler over an engine, a client and a router. transformers judges each token."""

import asyncio
import io
import itertools
import json
import random
import threading
from contextlib import suppress

import pandas
import pytest
import torch

import sidecar
from sidecar import lang
from sidecar.rollouts import GroupSampler, rewards_differ
from tests.tiny import GREEDY, assert_idle, random_prompt, state_of
from tests.tiny_vision import FIRST, make_tiny_vision

on_each_kind = pytest.mark.parametrize("engine", ["engine", "client", "router"], indirect=True)
SHORT = {"n": 2, "max_new_tokens": 3}
hurry, long_samples = threading.Event(), set()


def slow(logits, params):
    """Until `hurry`, a long sample cannot end before a test has made its handover."""
    if begun := {x["__req__"].rid for x in params if len(x["__req__"].output_ids) > 2}:
        long_samples.update(begun)
        hurry.wait(0.1)
    return logits


@pytest.fixture(autouse=True)
def not_in_a_hurry():
    hurry.clear()
    long_samples.clear()
    yield
    hurry.set()


def row(index, length, **params):
    params |= {"max_new_tokens": length, "ignore_eos": True}
    return {"prompt": random_prompt(6, index), "sampling_params": params}


def indexes(groups):
    return [each.index for each in groups]


def version_of(engine):
    return engine.get_server_info()["weight_version"]


def assert_each_token_has_its_versions_logprob(reply, policies):
    spans = reply["meta_info"]["weight_versions"]
    assert [0, *(x["end"] for x in spans)] == [
        *(x["start"] for x in spans),
        len(reply["output_ids"]),
    ]
    for span in spans:
        assert policies[span["version"]].gaps(reply)[span["start"] : span["end"]].max() < 1e-4


class Flake(Exception):
    pass


@pytest.mark.parametrize(
    ("engine", "seed"),
    [("engine", 0), ("engine", 1), ("engine", 2), ("client", 4), ("router", 5)],
    indirect=["engine"],
)
def test_no_row_is_lost_or_counted_twice(engine, policy, seed):
    rng, limit = random.Random(seed), seed % 3
    rows = [row(index, rng.choice([1, 2, 3, 20])) for index in range(30)]
    unwanted, refused = {*rng.sample(range(30), 8)}, rng.randrange(30)
    rows[refused] = {"prompt": [10**6]}
    policies, steps = {version_of(engine): policy}, {version_of(engine): 0}
    num_updates, settled, flakes = 0, [], random.Random(seed)

    def keep(group):
        if flakes.random() < 0.05:
            raise Flake
        settled.extend({group.index} & unwanted)
        return group.index not in unwanted

    def start():
        return GroupSampler(engine, iter(rows), {"n": 2}, keep=keep, max_staleness=limit)

    def receive(group):
        settled.append(group.index)
        assert [each["prompt_ids"] for each in group.samples] == [rows[group.index]["prompt"]] * 2
        for reply in group.samples:
            assert len(reply["output_ids"]) == group.row["sampling_params"]["max_new_tokens"]
            assert_each_token_has_its_versions_logprob(reply, policies)
            first = reply["meta_info"]["weight_versions"][0]["version"]
            assert num_updates - steps[first] <= group.staleness <= limit

    sampler, saved = start(), None
    for _ in range(300):
        if len(settled) >= len(rows):
            break
        count, oversample, choice = rng.randint(1, 4), rng.randint(0, 5), rng.random()
        try:
            if choice < 0.25:
                for group in sampler.take(count, oversample):
                    receive(group)
            elif choice < 0.5:  # a caller may leave early
                for group in itertools.islice(sampler.groups(count, oversample), 2):
                    receive(group)
            elif choice < 0.75:
                trained, num_updates = policy.trained(len(steps) + 1), num_updates + 1
                if choice < 0.7:
                    with sampler.handover(trained.model):
                        pass
                else:  # behind its back, and it must look before there is another
                    engine.update_weights_from_model(trained.model, weight_version=f"x{len(steps)}")
                policies[version_of(engine)], steps[version_of(engine)] = trained, num_updates
                for group in sampler.take(1, oversample) if choice >= 0.7 else ():
                    receive(group)
            elif choice < 0.8:
                engine.abort_request(abort_all=True)
            elif choice < 0.92:
                torch.save(sampler.state_dict(), file := io.BytesIO())
                saved = file.getvalue(), settled[:]
            elif saved:  # a crash, after which the trainer too is where it was
                sampler.close()
                sampler, settled[:] = start(), saved[1]
                sampler.load_state_dict(torch.load(io.BytesIO(saved[0]), weights_only=True))
        except sidecar.RequestError as problem:
            assert f"in row {refused} " in problem.__notes__[0]
            settled.append(refused)
        except Flake:
            pass
        except sidecar.EngineStateError as problem:
            assert "aborted by abort_request" in str(problem)
    assert sampler.take(3, 3) == [] and sorted(settled) == [*range(len(rows))]
    sampler.close()
    assert_idle(engine)


SEAMS = [
    {"frequency_penalty": 1.5, "presence_penalty": 0.5, "repetition_penalty": 1.3},
    {"regex": "[a-m]{30}-[0-9]{30}"},
    {"regex": "[a-c]{70}", "stop": "abc", "min_new_tokens": 40},
    {"top_p": 0.9, "min_new_tokens": 50, "logit_bias": {257: 100}},
]


@on_each_kind
def test_a_carried_sample_is_the_one_that_no_handover_would_have_met(engine, policy):
    carried = [{"max_new_tokens": 70, **each} for each in SEAMS]
    rows = [row(0, 1), {"prompt": "Go on", "sampling_params": carried}]

    def outcome(reply):
        return reply["output_ids"], reply["text"], reply["meta_info"]["finish_reason"]

    def start():
        options = {"max_staleness": 1, "custom_logit_processor": "slow"}
        return GroupSampler(engine, rows, {"sampling_seed": 1}, **options)

    with start() as sampler:
        assert indexes(sampler.take(1, oversample=1)) == [0]
        while len(long_samples) < len(SEAMS):
            hurry.wait(0.005)
        with sampler.handover(policy.model):
            hurry.set()
        (group,) = sampler.take(1)
    with start() as sampler:
        expected = sampler.take(2)[1].samples
    assert [*map(outcome, group.samples)] == [*map(outcome, expected)] and group.staleness == 1
    assert {len(each["meta_info"]["weight_versions"]) for each in group.samples} == {2}
    assert {len(each["meta_info"]["weight_versions"]) for each in expected} == {1}


def test_groups_come_as_they_finish_and_a_long_one_keeps_its_place(engine, policy):
    rows = [row(index, 100 if index == 0 else 2) for index in range(8)]
    policies, trained = {version_of(engine): policy}, policy.trained()
    with GroupSampler(engine, rows, max_staleness=1, custom_logit_processor="slow") as sampler:
        assert indexes(sampler.groups(2, oversample=1)) == [1, 2]
        with sampler.handover(trained.model):
            assert state_of(engine)["released_tags"]
        groups = sampler.groups(2, oversample=2)
        assert next(groups).index == 3
        hurry.set()
        last = next(groups)  # 4 and 5 have finished before it
        assert (last.index, last.staleness, sampler.stats()["restarted_groups"]) == (0, 1, 0)
    assert_each_token_has_its_versions_logprob(
        last.samples[0], policies | {version_of(engine): trained}
    )


def test_without_staleness_a_seed_decides_the_batches_also_after_a_load(engine, policy):
    def reward(row, reply):
        return reply["output_ids"][0] % 2

    def steps(sampler, count, oversample):
        for _ in range(count):
            yield [(x.index, x.rewards) for x in sampler.take(2, oversample)], sampler.state_dict()
            with sampler.handover(policy.model):
                pass

    def start():
        rows = itertools.cycle(row(index, 9 - 2 * index) for index in range(4))
        params = {"n": 2, "sampling_seed": 0}
        return GroupSampler(engine, rows, params, reward=reward, keep=rewards_differ)

    with start() as sampler:
        batches, states = zip(*steps(sampler, 3, oversample=4), strict=True)
        stats = sampler.stats()
    with start() as sampler:
        sampler.load_state_dict(json.loads(json.dumps(states[0])))
        assert [batch for batch, _ in steps(sampler, 2, oversample=0)] == [*batches[1:]]
    assert all(sorted(rewards) == [0, 1] for batch in batches for _, rewards in batch)
    num_dropped = batches[-1][-1][0] + 1 - 6
    assert num_dropped and 0 < stats.pop("mean_reward") < 1
    assert stats == {
        "groups": 6, "dropped_groups": num_dropped, "restarted_groups": 12, "pending_rows": 4,
    }  # fmt: skip


@on_each_kind
def test_a_programs_turns_span_a_handover(engine, policy):
    waiting, answered = threading.Semaphore(0), threading.Event()

    @lang.function
    async def agent(s, is_slow):
        s += lang.user("Hi") + lang.assistant(lang.gen("call"))
        await s
        if is_slow:
            waiting.release()
            await asyncio.to_thread(answered.wait)
        s += lang.user(s["call"]) + lang.assistant(lang.gen("answer"))

    async def reward(is_slow, state):
        return len(state.messages())

    old, trained = version_of(engine), policy.trained()
    params = SHORT | {"ignore_eos": True}
    with GroupSampler(
        engine, [False, True], params, program=agent, reward=reward, max_staleness=1
    ) as sampler:
        assert indexes(sampler.take(1, oversample=1)) == [0]
        assert waiting.acquire(timeout=30) and waiting.acquire(timeout=30)
        with sampler.handover(trained.model):
            answered.set()
        (group,) = sampler.take(1)
    assert group.rewards == [4, 4] and group.states[0]["call"] != group.states[1]["call"]
    for ids, mask, logprobs, versions in group.samples:
        places = [place for place, is_sampled in enumerate(mask) if is_sampled]
        assert [versions[each] for each in places] == [old] * 3 + [version_of(engine)] * 3
        for place in places:
            logits = (policy if versions[place] == old else trained).logits(ids[:place])[-1]
            assert logits.log_softmax(0)[ids[place]] == pytest.approx(logprobs[place], abs=1e-4)


@pytest.mark.parametrize("has_program", [False, True])
def test_closing_ends_the_samples_and_keeps_their_rows(engine, has_program):
    @lang.function
    def program(s, row):
        s += "a" + lang.gen(**row["sampling_params"])

    options = {"program": program} if has_program else {}
    with GroupSampler(engine, [row(0, 2), row(1, 500), row(2, 500)], **options) as sampler:
        assert indexes(sampler.take(1, oversample=2)) == [0]
    assert_idle(engine)
    assert sampler.state_dict()["pending"] == [1, 2]


def test_a_row_is_a_text_ids_or_messages(engine):
    chat = [{"role": "user", "content": "Hi"}]
    rows = ["ab", [7, 8], torch.tensor([9]), chat, {"prompt": chat, "answer": object()}]
    with GroupSampler(engine, rows, SHORT, return_entropy=True) as sampler:
        firsts = [each.samples[0] for each in sampler.take(9)]
    texts = engine.get_tokenizer().batch_decode([each["prompt_ids"] for each in firsts])
    assert texts == ["<s>ab", "()", "*", *["<s>[Be brief.]user: Hi</s>\nassistant: "] * 2]
    assert firsts[0]["meta_info"]["output_token_entropies"]


def test_a_row_brings_its_image(tmp_path, start_on_cpu):
    tiny = make_tiny_vision(tmp_path, "llava")
    engine, ids = start_on_cpu(tiny), [1, tiny.model.config.image_token_id, 2]
    with GroupSampler(engine, [{"prompt": ids, "image_data": FIRST}], GREEDY | {"n": 2}) as sampler:
        (group,) = sampler.take(1)
    expected = engine.generate(None, GREEDY, ids, image_data=FIRST)["output_ids"]
    assert [each["output_ids"] for each in group.samples] == [expected] * 2


def test_a_step_that_raises_loses_nothing(engine, policy):
    options = {"max_staleness": 5, "custom_logit_processor": "slow"}
    with GroupSampler(engine, [row(0, 1), row(1, 100)], **options) as sampler:
        sampler.take(1, oversample=1)
        with pytest.raises(sidecar.WeightUpdateError), sampler.handover(torch.nn.Linear(1, 1)):
            pass
        assert not state_of(engine)["is_paused"]
        with suppress(Flake), sampler.handover(policy.model):
            with pytest.raises(sidecar.EngineStateError, match="within its own handover"):
                sampler.take(1)
            raise Flake
        with pytest.raises(sidecar.EngineStateError, match="released"):
            sampler.take(1)
        with sampler.handover(policy.model):
            hurry.set()
        assert [len(each.samples[0]["output_ids"]) for each in sampler.take(1)] == [100]


def test_finished_groups_do_not_each_wait_for_the_engine(engine, monkeypatch):
    asks, ask = [], engine.get_server_info
    rows = [row(index, 1) for index in range(20)]
    with GroupSampler(engine, rows, keep=lambda group: group.index % 2 == 0) as sampler:
        sampler.take(1, oversample=19)
        engine.generate(None, GREEDY, [1])  # behind all of them
        monkeypatch.setattr(engine, "get_server_info", lambda: asks.append(1) or ask())
        assert indexes(sampler.take(9)) == [*range(2, 20, 2)] and len(asks) == 1


def test_an_update_between_two_yields_is_noticed(engine, policy):
    with GroupSampler(engine, [row(0, 1), row(1, 1), row(2, 1)]) as sampler:
        sampler.take(1, oversample=2)
        engine.generate(None, GREEDY, [1])
        next(groups := sampler.groups(2))
        engine.update_weights_from_model(policy.model, weight_version="newer")
        assert next(groups).samples[0]["meta_info"]["weight_version"] == "newer"


def test_a_filter_that_keeps_nothing_ends_the_batch(engine):
    rows, options = itertools.repeat("a"), {"keep": lambda group: False, "max_dropped": 5}
    with GroupSampler(engine, rows, SHORT, **options) as sampler:
        with pytest.warns(UserWarning, match="5 groups in a row"):
            assert sampler.take(2) == []
        assert sampler.stats()["dropped_groups"] == 5


def test_a_state_is_refused_with_other_rows(engine):
    with GroupSampler(engine, ["a", "b", "c"], SHORT) as sampler:
        sampler.take(1, oversample=1)
        state = sampler.state_dict()
        with pytest.raises(sidecar.EngineStateError, match="into a new one"):
            sampler.load_state_dict(state)
    for rows, given, cause in [
        (["b", "a", "c"], state, "same order"),
        (["a"], state, "same order"),
        (["a", "b"], state | {"version": 2}, "version 2"),
        (["a", "b"], state | {"pending": [2]}, "never read"),
        (["a", "b"], {"step": 3}, "not a sampler's state"),
    ]:
        with GroupSampler(engine, rows) as sampler, pytest.raises(sidecar.ConfigError, match=cause):
            sampler.load_state_dict(given)


def test_bad_input_names_its_cause(engine):
    program = lang.function(lambda s, row: None)
    for rows, arguments, count, cause in [
        ("abc", {}, 1, "rows must be"),
        (["a"], {"sampling_params": {"top_pp": 1}}, 1, "did you mean 'top_p'"),
        (["a"], {"rid": "x"}, 1, "'rid'"),
        (["a"], {"stream": True}, 1, "'stream'"),
        (["a"], {"max_staleness": -1}, 1, "max_staleness"),
        (["a"], {"reward": 1}, 1, "reward must be a function"),
        (["a"], {"keep": asyncio.sleep}, 1, "keep must be a plain function"),
        (pandas.DataFrame({"prompt": ["a"]}), {}, 1, "DataFrame"),
        ([{"lora_path": "x"}], {"program": program}, 1, "without an adapter"),
        (["a"], {"program": print}, 1, "lang.function"),
        (["a"], {"program": program, "lora_path": "x"}, 1, "lora_path"),
        (["a"], {"program": program, "sampling_params": {"stream_interval": 2}}, 1, "of a program"),
        (["a"], {}, 0, "count must be"),
        (["a"], {}, 10**6, "65536"),
        ([{"question": "a"}], {}, 1, 'its "prompt"'),
        ([{"prompt": "a", "sampling_params": []}], {}, 1, "list of dicts"),
        (["a"], {"sampling_params": SHORT, "reward": lambda *_: torch.nan}, 1, "finite number"),
        (["a"], {"sampling_params": SHORT, "keep": rewards_differ}, 1, "a reward function"),
    ]:
        with (
            pytest.raises(sidecar.SidecarError, match=cause),
            GroupSampler(engine, rows, **arguments) as sampler,
        ):
            sampler.take(count)
