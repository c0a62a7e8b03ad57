import random

import pytest

from sidecar.kv_cache.layout import CacheLayout, Full, Recurrent, Window
from tests.scheduler.simulation import STOP, Simulation


def tokens(length, seed):
    return random.Random(seed).choices((0, 1), k=length)


def layout(*windows):
    return CacheLayout([Window(1, 1, each) if each else Full(1, 1) for each in windows], 160)


LAYOUTS = [
    layout(20, 0), layout(33, 17, 0), layout(16, 16, 16), layout(2, 0, 0), layout(0, 0, *[18] * 4)
]  # fmt: skip
HYBRID = CacheLayout([Recurrent((1,), 19, 1), Full(1, 1)], 0)


@pytest.mark.parametrize("seed", range(200))
def test_no_page_leaks_or_is_shared_wrongly(seed):
    rng = random.Random(seed)
    simulation = Simulation(
        num_pages=rng.choice([7, 12, 30] if seed < 80 else [6, 7, 12, 30]),
        num_req_slots=(num_req_slots := rng.choice([1, 3, 17])),
        num_states=num_req_slots + 1 + seed % 3,
        chunk_tokens=rng.choice([5, 16, 40, 500]),
        shares_prefixes=rng.random() < 0.9,
        mixes_chunks=seed % 2,
        layout=None if seed < 80 else rng.choice(LAYOUTS) if seed < 140 else HYBRID,
    )
    scheduler, known = simulation.scheduler, [tokens(90, 0), tokens(90, 1)]
    for _ in range(30):
        action = rng.choices(["add", "step", "abort", "flush"], [4, 8, 1, 0.5])[0]
        if action == "add":
            earlier = rng.choice(known + [list(each.tokens) for each in simulation.requests[-3:]])
            prompt = earlier[: rng.choice([1, 16, 32, 48, rng.randint(1, 90)])]
            prompt += tokens(rng.choice([0, 0, 3, 16, 20]), rng.randrange(3))
            start = rng.choice([None, None, 0, rng.randint(0, len(prompt))])
            prompt = prompt[: scheduler.capacity]
            start = start and min(start, len(prompt))
            scheduler.add(
                simulation.request(
                    prompt, rng.choice([0, 1, 9, 70]), rng.randrange(3), start, [STOP]
                )
                for _ in range(rng.randint(1, 4))
            )
        elif action == "step":
            for _ in range(rng.randint(1, 12)):
                simulation.step()
                simulation.check_pages()
        else:
            simulation.collect()
            if action == "flush":
                scheduler.flush_cache()
            else:
                chosen = [each for each in simulation.unfinished if rng.random() < 0.3]
                scheduler.abort(dict.fromkeys(chosen, {"type": "abort"}))
        simulation.check_pages()
    simulation.run()
    simulation.check_results()
    assert scheduler.pool.num_available == scheduler.pool.num_pages


def prefilled_tokens(simulation):
    return sum(len(batch.token_ids) for batch in simulation.batches)


def run_prompts(simulation, prompts, max_new_tokens=1):
    requests = [
        simulation.request(prompt, max_new_tokens, key) for key, prompt in enumerate(prompts)
    ]
    simulation.scheduler.add(requests)
    simulation.run()
    return requests


def test_shuffled_samples_are_prefilled_once_and_decode_side_by_side():
    simulation = Simulation()
    system = tokens(35, 9)
    prompts = [system + tokens(70, seed) for seed in range(3)] * 4
    random.Random(0).shuffle(prompts)
    run_prompts(simulation, prompts, max_new_tokens=4)
    assert prefilled_tokens(simulation) == 32 + 3 * 73
    batch = next(each for each in simulation.batches if each.is_decode_only)
    assert batch.group_sizes.tolist() == [4, 4, 4]
    assert batch.shared_lens.tolist() == [96, 96, 96]


def test_lone_samples_are_grouped_by_their_system_prompt():
    simulation = Simulation()
    run_prompts(simulation, [tokens(50, 9) + tokens(40, seed) for seed in range(5)], 2)
    batch = simulation.batches[-1]
    assert (batch.group_sizes.tolist(), batch.shared_lens.tolist()) == ([5], [48])


def test_the_least_recently_used_prefix_is_evicted_first():
    simulation = Simulation(num_pages=5)
    old, recent, new = (tokens(33, seed) for seed in range(3))
    for prompt in (recent, old, recent, new):
        run_prompts(simulation, [prompt])
    pool = simulation.scheduler.pool
    hits = [len(pool.match(simulation.request(each).page_key, 32)) for each in (old, recent, new)]
    assert hits == [0, 2, 2]


def test_order_follows_the_cache_so_a_small_pool_computes_each_prefix_once():
    simulation = Simulation(num_pages=5, num_req_slots=1)
    prefixes = [tokens(64, seed) for seed in range(3)]
    run_prompts(simulation, [[*max(prefixes), 0]])
    run_prompts(simulation, [prefix + [1] * own for own in (1, 2, 3) for prefix in prefixes])
    assert prefilled_tokens(simulation) == 3 * 64 + 1 + 3 * (1 + 2 + 3)


GEMMA = layout(*[17] * 5, 0)


def test_a_window_lets_a_sequence_outgrow_the_pool_whatever_the_chunk():
    for chunk_tokens in (7, 500):
        simulation = Simulation(num_pages=4, chunk_tokens=chunk_tokens, layout=GEMMA)
        requests = run_prompts(simulation, [tokens(110, 0)] * 2, max_new_tokens=50)
        assert [(len(each.tokens), each.num_retractions) for each in requests] == [(160, 0)] * 2
        simulation.check_results()


def test_short_samples_fit_as_well_with_windows_as_without():
    rows = []
    for each in (None, GEMMA):
        simulation = Simulation(num_pages=24, layout=each)
        run_prompts(simulation, [tokens(20, seed) for seed in range(16)], max_new_tokens=10)
        rows.append(max(len(batch.samplers) for batch in simulation.batches))
    assert rows == [12, 12]


def test_with_windows_a_group_shares_its_prompt_and_later_turns_hit():
    simulation = Simulation(num_pages=14, chunk_tokens=32, layout=GEMMA)
    *_, last = run_prompts(simulation, [tokens(100, 0)] * 3, max_new_tokens=35)
    assert prefilled_tokens(simulation) == 100
    (turn,) = run_prompts(simulation, [[*last.tokens, 1]])
    assert turn.cached_tokens == 128
    simulation.check_results()


def test_a_prefix_whose_windows_were_evicted_is_computed_once_more_and_then_hits():
    simulation, long = Simulation(num_pages=6, chunk_tokens=16, layout=GEMMA), tokens(150, 0)
    run_prompts(simulation, [long])
    assert len(simulation.scheduler.pool.match(simulation.requests[0].page_key, 150)) == 9
    forks = run_prompts(simulation, [[*long[:32], 5], [*long[:32], 6]])
    assert [each.cached_tokens for each in forks] == [0, 32]
    simulation.check_results()


def test_a_window_that_an_abort_left_half_written_is_no_hit():
    simulation, long = Simulation(num_pages=6, chunk_tokens=24, layout=GEMMA), tokens(150, 0)
    run_prompts(simulation, [long])
    simulation.scheduler.add([aborted := simulation.request([*long[:32], 5])])
    simulation.step()
    simulation.collect()
    simulation.scheduler.abort({aborted: {"type": "abort"}})
    assert run_prompts(simulation, [[*long[:32], 6]])[0].cached_tokens == 16


def hybrid(**limits):
    return Simulation(layout=HYBRID, num_states=20, **limits)


@pytest.mark.parametrize("length", [47, 48, 49])
def test_with_states_a_group_shares_its_prompt_and_later_turns_hit(length):
    simulation, prompt = hybrid(), tokens(length, 0)
    first = run_prompts(simulation, [prompt] * 4, max_new_tokens=20)
    assert prefilled_tokens(simulation) == length
    (again,) = run_prompts(simulation, [prompt])
    assert again.cached_tokens == (length - 1) // 16 * 16
    turns = run_prompts(simulation, [[*each.tokens, *tokens(9, 1)] for each in first])
    assert all(each.cached_tokens == 64 for each in turns)
    simulation.check_results()


def test_a_system_prompt_gets_a_snapshot_once_a_second_prompt_branches_from_it():
    simulation = hybrid(chunk_tokens=500)
    requests = run_prompts(simulation, [tokens(64, 0) + tokens(40, n) for n in range(1, 6)])
    assert sorted(each.cached_tokens for each in requests) == [0, 0, 64, 64, 64]
    simulation.check_results()


def test_a_retracted_request_goes_on_from_its_state():
    simulation = hybrid()
    simulation.scheduler.add([simulation.request(tokens(20, 0), 100)])
    for _ in range(60):
        simulation.step()
    simulation.collect()
    simulation.scheduler.retract()
    simulation.run()
    assert prefilled_tokens(simulation) <= 20 + 17
    simulation.check_results()


def test_decode_rows_that_fill_a_chunk_keep_no_prompt_out():
    simulation = Simulation(num_pages=500, num_req_slots=32, chunk_tokens=8, mixes_chunks=True)
    simulation.scheduler.add([simulation.request([first, 1], 60) for first in range(32)])
    for _ in range(20):
        simulation.step()
    assert simulation.scheduler.num_decoding == 32
