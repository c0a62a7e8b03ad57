"""A router over servers on threads. Transformers says what each reply should be."""

import asyncio
import copy
import inspect
import random
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

import numpy as np
import peft
import psutil
import pytest
import torch

import sidecar
from sidecar.distributed.links import Links
from sidecar.distributed.transport import LeaderSocket, Rendezvous
from sidecar.protocol.parsing import parse_engine_config
from sidecar.router.batch import Row
from sidecar.router.launch import places
from sidecar.router.placement import Placement
from sidecar.router.replay import Replay
from sidecar.weights.store import WeightStore
from sidecar.weights.trainer.module import ModuleTensors
from tests.eagle_head import Head
from tests.internals import core_of
from tests.speculative.drafters import eagle
from tests.tiny import GREEDY, SMALL, Tiny, assert_idle, random_prompt, state_of, with_adapter

pytestmark = pytest.mark.filterwarnings("ignore:the replica at")

PROMPTS = [random_prompt(20 + 3 * seed, seed) for seed in range(4)]
SAMPLED = {"max_new_tokens": 8, "ignore_eos": True}
LONG = GREEDY | {"max_new_tokens": 400}


@pytest.fixture
def route(serve_on_threads):
    routers = []

    def start(tiny, count=2, **arguments):
        servers = [serve_on_threads(tiny, **arguments) for _ in range(count)]
        routers.append(sidecar.Router([each.url for each in servers], random_seed=0))
        return routers[-1], servers

    yield start
    for each in routers:
        each.shutdown()


@contextmanager
def unreachable(server):
    server.service.worker.death = "it is cut off"
    yield
    server.service.worker.death = None


def num_served(server):
    totals = state_of(server)["totals"]
    return sum(count for key, count in totals.items() if key.startswith("finished"))


def serving(router):
    return [each["problem"] is None for each in router.get_server_info()["replicas"]]


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def num_unfinished(servers):
    return [each.service.worker.num_unfinished for each in servers]


def assert_serves(router, tiny, version=None, **arguments):
    replies = router.generate(None, GREEDY, PROMPTS, return_logprob=True, **arguments)
    assert [each["prompt_ids"] for each in replies] == PROMPTS
    for reply in replies:
        tiny.assert_greedy(reply)
        assert version in (None, reply["meta_info"]["weight_version"])


def outputs(replies):
    return [each["output_ids"] for each in replies]


def test_the_router_has_the_engines_methods():
    def methods(kind):
        members = inspect.getmembers(kind, inspect.isfunction)
        return {name: inspect.signature(each) for name, each in members if name[0] != "_"}

    assert methods(sidecar.Router) == methods(sidecar.Client) != {}


@pytest.mark.parametrize("family", ["llama", "qwen3-moe"])
def test_replicas_match_transformers_across_updates_and_a_release(route, tinies, family):
    tiny = tinies(family)
    router, servers = route(tiny)
    first, second = tiny.trained(1), tiny.trained(2)
    with pytest.raises(sidecar.RequestError, match="lives on one server"):
        router.open_episode()
    assert_serves(router, tiny, "default")
    router.update_weights_from_tensor(first.model.named_parameters())
    router.generate("only one replica ends its round", GREEDY)
    assert router.verify_weights(first.model) == [] != router.verify_weights(second.model)
    with router.handover(second.model):
        assert all(state_of(each)["released_tags"] for each in servers)
    assert_serves(router, second, "2")
    router.update_weights_from_disk(tiny.path, weight_version="start")
    assert_serves(router, tiny, "start")
    assert sorted(map(num_served, servers)) == [6, 7]


def test_a_draft_head_reaches_every_replica_and_changes_no_version(route, tiny, tmp_path):
    head, arguments = Head(tiny.model), eagle(str(Head(tiny.model).save(tmp_path)))
    router, servers = route(tiny, **arguments)
    head.fc.bias.data.fill_(7)
    router.update_draft_weights(head)
    for server in servers:
        store = core_of(server).call(lambda core: core.executor.draft_head.store)
        assert (store.tensors["model.fc.bias"] == 7).all()
    with pytest.raises(sidecar.WeightUpdateError, match="unknown tensor"):
        router.update_draft_weights(tiny.model)
    assert_serves(router, tiny, "default")
    assert router.generate("a", GREEDY)["meta_info"]["spec_verify_ct"]


def test_one_seed_for_a_batch_with_copies_gives_what_one_server_gives(route, tiny):
    router, (one, _) = route(tiny)
    call = (None, SAMPLED | {"sampling_seed": 3}, [*PROMPTS[:2], [5], [5], [5]])
    routed, direct = ([r["output_ids"] for r in each.generate(*call)] for each in (router, one))
    assert routed == direct and len({*map(tuple, routed[2:])}) == 3


def test_a_batch_gives_what_one_server_gives(route, tiny):
    router, (one, _) = route(tiny)
    arguments = {
        "sampling_params": [
            SAMPLED | {"n": 1 + seed % 3, "sampling_seed": seed} for seed in range(4)
        ],
        "input_ids": PROMPTS,
        "return_logprob": [True, False, True, False],
        "top_logprobs_num": [2, 0, 0, 0],
        "token_ids_logprob": [5, 6, 7, 8],
        "rid": "batch",
    }

    def summary(reply):
        meta_info = reply["meta_info"]
        named = [[token for _, token, _ in row] for row in meta_info["output_token_ids_logprobs"]]
        return meta_info["id"], sorted(meta_info), named, reply["prompt_ids"], reply["output_ids"]

    async def both():
        stream = await router.async_generate(**arguments, stream=True)
        return await router.async_generate(**arguments | {"rid": "other"}), [
            e async for e in stream
        ]

    expected = one.generate(**arguments)
    assert [*map(summary, router.generate(**arguments))] == [*map(summary, expected)]
    gathered, streamed = asyncio.run(both())
    assert outputs(gathered) == outputs(expected)
    for events in (streamed, router.generate(**arguments, stream=True)):
        last = {each["index"]: summary(each) for each in events}
        assert last == dict(enumerate(map(summary, expected)))

    starts = [1, 5, 9, 13]
    for ours, theirs in zip(
        router.logprobs(PROMPTS, starts), one.logprobs(PROMPTS, starts), strict=True
    ):
        assert ours == pytest.approx(theirs, abs=1e-4)
    ours, theirs = (each.score("a query", ["x", "yy", "zzz"], [3, 4]) for each in (router, one))
    assert np.allclose(ours.scores, theirs.scores, atol=1e-6)
    assert ours.prompt_tokens == theirs.prompt_tokens


def test_servers_with_one_seed_share_no_noise_and_the_routers_seed_repeats(route, tiny):
    router, servers = route(tiny)

    def draws(router):
        found = []
        for server in servers:
            with unreachable(server):
                found += outputs(router.generate(None, SAMPLED | {"n": 2}, [PROMPTS[0]] * 2))
        return found

    first = draws(router)
    assert len(set(map(tuple, first))) == 8
    with sidecar.Router(router.urls[::-1], random_seed=0) as again:
        assert draws(again) == first


def test_groups_and_turns_stay_together_and_a_system_prompt_draws_nothing(route, tiny):
    router, servers = route(tiny)
    system = random_prompt(48, seed=9)
    router.generate(None, GREEDY, system)
    prompts = [system + random_prompt(40, seed) for seed in range(6)]
    replies = router.generate(None, SAMPLED, [each for _ in range(3) for each in prompts])
    assert sorted(map(num_served, servers)) == [9, 10]
    for reply in random.Random(0).sample(replies, 6):
        turn = router.generate(None, GREEDY, reply["prompt_ids"] + reply["output_ids"] + [1, 2])
        assert turn["meta_info"]["cached_tokens"] >= 80


def test_placement_keeps_turns_and_stays_level_in_bounded_memory():
    rng, placement = random.Random(0), Placement(max_prompts=200)
    loads, chats = dict.fromkeys(range(4), 0), []
    for number in range(2000):
        home, tokens = None, [7] * 100
        if chats and rng.random() < 0.6:
            home, tokens = chats.pop(rng.randrange(len(chats)))
        tokens = [*tokens, number, *rng.choices(range(2), k=rng.randrange(5))]
        chosen = placement.choose(np.array(tokens), 0, 1, loads)
        assert chosen == home if home is not None else loads[chosen] == min(loads.values())
        loads[chosen] += 1
        chats = [*chats[-9:], (chosen, tokens)]
    assert len(placement._earlier) == 200
    assert max(loads.values()) < 1.1 * min(loads.values())


def test_a_session_stays_on_its_replica_and_says_when_that_is_lost(route, tiny):
    router, servers = route(tiny)
    names = [router.open_session(), router.open_session(session_id="second")]
    assert router.open_session(session_id="second") is None
    firsts = router.generate(None, GREEDY, PROMPTS[:2], session_params=[{"id": n} for n in names])
    turns = [{"id": n, "rid": r["meta_info"]["id"]} for n, r in zip(names, firsts, strict=True)]
    seconds = router.generate(None, GREEDY, [[1], [2]], session_params=turns[::-1])
    assert seconds[0]["prompt_ids"] == PROMPTS[1] + firsts[1]["output_ids"] + [1]
    assert [*map(num_served, servers)] == [2, 2]
    servers[1].shutdown()
    with pytest.raises(sidecar.EngineStateError, match="session 'second' is on the replica"):
        router.generate(None, GREEDY, [3], session_params=turns[1])
    assert router.generate(None, GREEDY, [3], session_params=turns[0])["output_ids"]
    router.close_session("second")
    with pytest.raises(sidecar.RequestError, match="no open session"):
        router.close_session("second")


def test_a_bad_request_is_named_and_ends_the_rest_of_its_call(route, tiny):
    router, servers = route(tiny)
    with pytest.raises(sidecar.RequestError, match="prompt 3: input_ids"):
        router.generate(None, LONG, [*PROMPTS[:3], [10**6]])
    with pytest.raises(sidecar.RequestError, match="prompt 1: input_ids"):
        router.generate(None, GREEDY, [[1, 2], None])
    with pytest.raises(sidecar.RequestError, match="query"):
        router.score(None, ["a"], [1])
    with pytest.raises(sidecar.RequestError, match="input_ids"):
        router.logprobs(None)
    with pytest.raises(sidecar.RequestError, match="3 entries for 4 prompts"):
        router.generate(None, [GREEDY] * 3, PROMPTS)
    with pytest.raises(sidecar.RequestError, match="given to 2 requests"):
        router.generate(None, GREEDY, PROMPTS[:2], rid=["a", "a"])
    with pytest.raises(sidecar.WeightUpdateError, match="unknown tensor.*unchanged"):
        router.update_weights_from_tensor({"nothing": torch.ones(1)})
    assert_idle(router)
    assert "finished_by_length" not in state_of(router)["totals"]
    assert_serves(router, tiny, "default")
    assert serving(router) == [True, True]


def test_abort_ctrl_c_and_a_refused_release_reach_every_replica(route, tiny, ctrl_c):
    router, servers = route(tiny)
    router.pause_generation("in_place")
    stream = router.generate(None, LONG | {"n": 2}, PROMPTS, rid="all", stream=True)
    assert num_unfinished(servers) == [4, 4]
    with pytest.raises(sidecar.RequestError, match="in use"):
        router.generate("a", GREEDY, rid="all_1", stream=True)
    assert [router.abort_request(rid) for rid in ("all_0_1", "all_1", "all")] == [1, 2, 5]
    router.continue_generation()
    assert [each["meta_info"]["finish_reason"]["type"] for each in stream] == ["abort"] * 8

    def interrupt():
        wait_until(lambda: all(num_unfinished(servers)))
        ctrl_c()

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        router.generate(None, LONG, PROMPTS)
    assert_idle(router)

    stream = router.generate("one replica is busy", LONG, stream=True)
    with pytest.raises(sidecar.EngineStateError, match="cannot release"):
        router.release_memory_occupation()
    stream.close()
    assert_serves(router, tiny)


def test_a_stream_goes_on_from_where_its_replica_died(route, tiny):
    router, servers = route(tiny)
    params = SAMPLED | {"max_new_tokens": 60}
    seen = {0: [], 1: []}
    for reply in router.generate(None, params, PROMPTS[:2], return_logprob=True, stream=True):
        before, seen[reply["index"]] = seen[reply["index"]], reply["output_ids"]
        assert reply["output_ids"][: len(before)] == before != reply["output_ids"]
        if reply["index"] == 0 and not before:
            servers[0].shutdown()
        if reply["meta_info"]["finish_reason"]:
            tiny.assert_logprobs(reply)
    assert [*map(len, seen.values())] == [60, 60]
    assert num_served(servers[1]) == 2
    servers[1].shutdown()
    with pytest.raises(sidecar.EngineStateError, match="no replica") as caught:
        router.generate("a", GREEDY)
    assert all(f"\n{url}: " in str(caught.value) for url in router.urls)


@pytest.mark.parametrize(("ids", "version"), [([1, 9, 3], "1"), ([1, 2, 3], "2")])
def test_a_stream_is_never_continued_from_other_tokens_or_weights(ids, version):
    def reply(ids, version):
        spans = [{"version": version, "start": 0, "end": len(ids)}]
        return {
            "output_ids": ids,
            "meta_info": {"id": "a", "finish_reason": None, "weight_versions": spans},
        }

    replay, rows = Replay(), [Row(0, {})]
    assert replay.is_new(0, reply([1, 2], "1"))
    with pytest.raises(sidecar.EngineStateError, match="incremental"):
        replay.restart(rows, True, "it died")
    assert replay.restart(rows, False, "it died") == rows
    assert not replay.is_new(0, reply(ids[:2], version))
    with pytest.raises(sidecar.EngineStateError, match="did not repeat the 2 tokens"):
        replay.is_new(0, reply(ids, version))


def test_requests_leave_a_replica_that_falls_silent(route, tiny, monkeypatch):
    router, servers = route(tiny)
    monkeypatch.setattr("sidecar.router.replica.SILENCE_S", 2)
    monkeypatch.setattr("sidecar.router.replica._HEARTBEAT_S", 0.1)
    thawed = threading.Event()
    monkeypatch.setattr(servers[0].service.frontend, "prepare", lambda *_: thawed.wait(30))
    try:  # one sample is checked on the server's loop, so that stands still
        tiny.assert_greedy(router.generate(None, GREEDY, PROMPTS[0], return_logprob=True))
        assert serving(router) == [False, True]
    finally:
        thawed.set()
    wait_until(lambda: all(serving(router)))


def test_requests_leave_a_replica_that_has_lost_a_rank(route, tiny, monkeypatch):
    router, servers = route(tiny)
    links = Links(LeaderSocket(1, Rendezvous("127.0.0.1", 0, "a key", False)), timeout=30)
    links.fail("rank 1 was lost" + ", of a cause so long that the reply cuts it short" * 100)
    monkeypatch.setattr(servers[0].service.frontend, "prepare", lambda *_: links.require_alive())
    assert_serves(router, tiny)
    assert "rank 1 was lost" in router.get_server_info()["replicas"][0]["problem"]


def test_replies_from_weights_changed_behind_the_routers_back_are_dropped(route, tiny):
    router, servers = route(tiny)
    servers[0].pause_generation("retract")
    with ThreadPoolExecutor() as pool:
        checked = pool.submit(assert_serves, router, tiny, "default")
        wait_until(lambda: num_unfinished(servers)[0])
        servers[0].update_weights_from_model(tiny.trained().model, weight_version="default")
        servers[0].continue_generation()
        checked.result()
    assert "without a router" in router.get_server_info()["replicas"][0]["problem"]


def test_a_restarted_server_waits_for_weights_and_adapters(route, serve_on_threads, tiny):
    router, servers = route(tiny, enable_lora=True)
    trained = tiny.trained()
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"])
    adapted = with_adapter(trained.model, config)
    adapter = ("a b", peft.get_peft_model_state_dict(adapted), config.to_dict())
    router.update_weights_from_model(trained.model)
    router.load_lora_adapter_from_tensors(*adapter)
    router.pause_generation()

    port = int(servers[0].url.rpartition(":")[2])
    servers[0].shutdown()
    wait_until(
        lambda: all(
            each.laddr.port != port or each.status != "LISTEN"
            for each in psutil.Process().net_connections()
        )
    )
    new = serve_on_threads(tiny, enable_lora=True, port=port)
    with pytest.warns(UserWarning, match="gets no work: it has missed an update"):
        assert serving(router) == [False, True]
    assert state_of(new)["is_paused"]
    router.continue_generation()
    assert_serves(router, trained, "1")
    assert num_served(new) == 0

    router.update_weights_from_model(trained.model)
    assert_serves(router, Tiny(adapted, tiny.path), "2", lora_path="a b")
    assert num_served(new) == 0
    router.load_lora_adapter_from_tensors(*adapter)
    assert_serves(router, Tiny(adapted, tiny.path), "3", lora_path="a b")
    assert num_served(new) == 2
    router.load_lora_adapter_from_tensors(*adapter)
    with sidecar.Router(router.urls) as follower:
        router.unload_lora_adapter("a b")
        with pytest.raises(sidecar.RequestError, match="a b"):
            router.generate("a", GREEDY, lora_path="a b")
        router.load_lora_adapter_from_tensors(*adapter)
        assert_serves(follower, Tiny(adapted, tiny.path), "6", lora_path="a b")


def test_an_adapter_changed_behind_the_routers_back_costs_only_that_adapter(route, tiny):
    router, servers = route(tiny, enable_lora=True)
    config = peft.LoraConfig(r=4, target_modules=["q_proj"])
    adapted = with_adapter(tiny.model, config)
    adapter = (peft.get_peft_model_state_dict(adapted), config.to_dict())
    for name in "ab":
        router.load_lora_adapter_from_tensors(name, *adapter)
    with pytest.raises(sidecar.WeightUpdateError):
        servers[0].load_lora_adapter("b", tiny.path)  # a refusal changes nothing
    servers[0].load_lora_adapter_from_tensors("a", *adapter)
    assert_serves(router, Tiny(adapted, tiny.path), lora_path="b")
    assert [*map(num_served, servers)] == [2, 2]
    assert_serves(router, Tiny(adapted, tiny.path), lora_path="a")
    assert [*map(num_served, servers)] == [2, 6]


def test_replicas_agree_on_the_version_after_an_unload(route, tiny):
    router, servers = route(tiny, enable_lora=True)
    config = peft.LoraConfig(r=4, target_modules=["q_proj"])
    tensors = peft.get_peft_model_state_dict(with_adapter(tiny.model, config))
    router.load_lora_adapter_from_tensors("a", tensors, config.to_dict())
    router.update_weights_from_model(tiny.model)
    router.generate("only one replica ends its round", GREEDY)
    router.unload_lora_adapter("a")
    assert [state_of(each)["weight_version"] for each in servers] == ["2", "2"]


@pytest.mark.parametrize("misses", ["the load", "the unload"])
def test_a_replica_that_missed_a_change_of_an_adapter_gets_the_version(route, tiny, misses):
    router, servers = route(tiny, enable_lora=True)
    config = peft.LoraConfig(r=4, target_modules=["q_proj"])
    tensors = peft.get_peft_model_state_dict(with_adapter(tiny.model, config))
    with unreachable(servers[1]) if misses == "the load" else nullcontext():
        router.load_lora_adapter_from_tensors("a", tensors, config.to_dict())
    with unreachable(servers[1]) if misses == "the unload" else nullcontext():
        router.unload_lora_adapter("a")
    assert_serves(router, tiny, "1")
    assert [*map(num_served, servers)] == [2, 2]


def test_ctrl_c_between_two_replicas_leaves_them_in_step(route, tiny, ctrl_c, monkeypatch):
    router, servers = route(tiny)
    router.begin_weight_update()
    router.update_weights_from_model(tiny.model)

    def never_arrives(_):
        wait_until(lambda: not state_of(servers[0])["is_update_open"])
        ctrl_c()
        interrupted.wait()
        raise sidecar.RequestError("it is too late")

    interrupted = threading.Event()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            core_of(servers[1]).call(lambda core: core.weight_manager), "end_update", never_arrives
        )
        router.end_weight_update()
    interrupted.set()
    assert_serves(router, tiny, "1")
    router.update_weights_from_model(tiny.trained().model)
    assert_serves(router, tiny.trained(), "2")
    assert [*map(num_served, servers)] == [4, 4]


def test_a_replica_is_out_if_its_update_broke_off_whatever_the_error_says(route, tiny, monkeypatch):
    router, servers = route(tiny)
    with pytest.raises(sidecar.WeightUpdateError, match="unchanged"):
        servers[0].update_weights_from_tensor({"the weights are incomplete": torch.ones(1)})
    assert serving(router) == [True, True]

    def write(*_):
        raise sidecar.WeightUpdateError("a cause so long that the reply cuts it short" * 100)

    monkeypatch.setattr(WeightStore, "write_all", write)
    with pytest.raises(sidecar.WeightUpdateError, match="a cause so long"):
        servers[0].update_weights_from_model(tiny.model)
    assert serving(router) == [False, True]


def test_an_update_that_fails_on_one_replica_takes_it_out(route, tiny):
    router, servers = route(tiny)
    trained = tiny.trained()
    servers[1].release_memory_occupation()
    with pytest.warns(UserWarning, match=f"failed on the replica at {servers[1].url}.*released"):
        router.update_weights_from_model(trained.model)
    assert_serves(router, trained, "1")
    assert serving(router) == [True, False]


def test_a_sharded_model_is_gathered_as_often_as_for_one_engine(route, tiny, monkeypatch):
    router, _ = route(tiny, 3)
    passes, read = [], ModuleTensors.read
    monkeypatch.setattr("sidecar.weights.trainer.shards.is_sharded", lambda _: True)
    monkeypatch.setattr(
        ModuleTensors,
        "read",
        lambda self: (passes.append(threading.current_thread()), (yield from read(self))),
    )
    router.update_weights_from_model(tiny.trained().model)
    assert passes == [threading.current_thread()] * 2
    with pytest.raises(ZeroDivisionError):
        router.update_weights_from_tensor(
            e or 1 / 0 for e in [*tiny.model.named_parameters(), None]
        )
    assert_serves(router, tiny.trained(), "1")
    assert serving(router) == [True] * 3


def test_each_replica_joins_an_update_group_with_a_rank_of_its_own(route, tiny):
    router, _ = route(tiny)
    tensors = tiny.trained().model.state_dict()
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    place = ("127.0.0.1", store.port, 1)
    with pytest.raises(sidecar.WeightUpdateError, match="take 2 ranks"):
        router.init_weights_update_group(*place, 2, "group", "gloo")

    def trainer():
        prefixed = store
        for prefix in ("group", "group/", "cpu/"):
            prefixed = torch.distributed.PrefixStore(prefix, prefixed)
        group = torch.distributed.ProcessGroupGloo(prefixed, 0, 3)
        for tensor in tensors.values():
            group.broadcast([tensor.view(-1).view(torch.uint8)]).wait()
        return group

    with ThreadPoolExecutor() as pool:
        sent = pool.submit(trainer)
        router.init_weights_update_group(*place, 3, "group", "gloo", timeout=30)
        shapes = [each.shape for each in tensors.values()]
        router.update_weights_from_distributed(
            [*tensors], ["float32"] * len(shapes), shapes, "group"
        )
        sent.result()
    router.destroy_weights_update_group("group")
    assert_serves(router, tiny.trained(), "1")
    assert serving(router) == [True, True]


@pytest.mark.parametrize("seed", range(2))
def test_random_faults_never_give_a_stale_sample(route, tiny, seed):
    """One router updates, and a second, as on another rank, only generates."""
    rng = random.Random(seed)
    router, servers = route(tiny, 3, enable_weights_cpu_backup=True)
    expected = Tiny(copy.deepcopy(tiny.model), tiny.path)
    names = [*expected.model.state_dict()]
    halves = [names[:9], names[9:]]
    lacking = [set() for _ in servers]  # the tensors that each has not had since it missed one
    cut_off = set()
    warnings.simplefilter("ignore")
    with sidecar.Router(router.urls) as follower:
        for step in range(40):
            index, action = rng.randrange(1, 3), rng.choice("uuugggccfr")
            if action == "u":
                new, sent = tiny.trained(step).model.state_dict(), rng.choice([names, *halves])
                router.update_weights_from_tensor(((n, new[n]) for n in sent), partial=True)
                expected.model.load_state_dict({n: new[n] for n in sent}, strict=False)
                lacking = [
                    set(names) if i in cut_off else each - set(sent)
                    for i, each in enumerate(lacking)
                ]
            elif action == "c":
                cut_off ^= {index}
                servers[index].service.worker.death = "cut off" if index in cut_off else None
            elif action == "f" and index not in cut_off:
                servers[index].resume_memory_occupation()
                servers[index].update_weights_from_model(tiny.model)
                lacking[index] = set(names)
            elif action == "r":
                router.release_memory_occupation()
                cut_off.add(index)
                servers[index].service.worker.death = "cut off while released"
                router.resume_memory_occupation()
            wanted = [not (each or i in cut_off) for i, each in enumerate(lacking)]
            assert serving(router) == wanted
            if action == "g":
                assert_serves(rng.choice([router, follower]), expected)


def test_bad_arguments_are_refused_by_name(route, serve_on_threads, tiny, tinies):
    router, (one, _) = route(tiny)
    other = serve_on_threads(tinies("qwen3-moe"))
    for urls, cause in [
        (one.url, "list of URLs"),
        ([], "list of URLs"),
        ([one.url] * 2, "twice"),
        ([one.url, other.url], "differ in model_path"),
    ]:
        with pytest.raises(sidecar.ConfigError, match=cause):
            sidecar.Router(urls)
    with pytest.raises(sidecar.ConfigError, match="sidecar.Router"):
        sidecar.Runtime(tiny.path, dp_size=2)
    with pytest.raises(sidecar.ConfigError, match="dp_size=0"):
        sidecar.Engine(tiny.path, dp_size=0, process_group=None)

    class Own(sidecar.Engine):
        def __init__(self):
            super().__init__(tiny.path, dp_size=2)

    with pytest.raises(sidecar.ConfigError, match="subclass"):
        Own()
    router.shutdown()
    with pytest.raises(sidecar.EngineStateError, match="shut down"):
        router.generate("a")


def test_replicas_get_their_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)

    def placed(**arguments):
        return places(parse_engine_config({"model_path": "m", "dp_size": 2} | arguments))

    assert placed(base_gpu_id=1) == [{"base_gpu_id": 1}, {"base_gpu_id": 2}]
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    assert placed() == [{"base_gpu_id": 1}, {"base_gpu_id": 2}]
    assert placed(base_gpu_id=0) == [{"base_gpu_id": 0}, {"base_gpu_id": 1}]
    assert placed(device="cuda:1", max_total_tokens=64) == [{}, {}]
    with pytest.raises(sidecar.ConfigError, match="GPUs 2 to 3, and there are 3"):
        placed(base_gpu_id=2)
    with pytest.raises(sidecar.ConfigError, match="need max_total_tokens"):
        placed(device="cuda:1")


def test_split_replicas_lose_no_request_to_a_kill_and_leave_no_process(tinies, capfd):
    """Its six processes are slow to start, so one model has both a dense layer and experts."""
    tiny, before = tinies("qwen2-moe"), set(psutil.Process().children(recursive=True))
    sizes = {"dp_size": 2, "tp_size": 2}
    with sidecar.Engine(tiny.path, **sizes, **SMALL) as engine, ThreadPoolExecutor() as pool:
        started = set(psutil.Process().children(recursive=True)) - before
        assert_serves(engine, tiny)
        with engine.handover((trained := tiny.trained()).model):
            pass
        assert_serves(engine, trained)
        with pytest.raises(sidecar.SidecarError, match="api_key"):
            sidecar.Client(engine.urls[0]).flush_cache()
        assert not any(engine.api_key in str([each.cmdline(), each.environ()]) for each in started)
        victim = sidecar.Client(engine.urls[0], api_key=engine.api_key)
        server = psutil.Process(victim.get_server_info()["worker_pid"]).parent()
        assert server in started
        params = GREEDY | {"max_new_tokens": 150}
        rollout = pool.submit(engine.generate, None, params, PROMPTS, return_logprob=True)
        wait_until(lambda: state_of(victim)["num_running_reqs"])
        server.kill()
        assert [each["prompt_ids"] for each in rollout.result()] == PROMPTS
        for reply in rollout.result():
            assert len(reply["output_ids"]) == 150
            trained.assert_greedy(reply)
        assert state_of(engine)["totals"]["finished_by_length"] == 2 + 2 + 4
        capfd.readouterr()
    assert "was lost" not in capfd.readouterr().err
    assert len(started) == 6
    wait_until(lambda: all(not each.is_running() or each.status() == "zombie" for each in started))
