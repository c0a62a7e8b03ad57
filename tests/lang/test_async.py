"""Async programs, held to the same program written plainly."""

import asyncio
import threading

import pytest

import sidecar
from sidecar import lang
from tests.lang.test_programs import assert_true, chatty, engine  # noqa: F401
from tests.tiny import state_of

# ruff: noqa: F811


@lang.function
def plain(s, question):
    s += lang.user(question) + lang.assistant(lang.gen("a", 5))
    s += lang.user(s["a"][::-1])
    forks = s.fork(2)
    forks += lang.assistant(lang.gen("b", 4))
    forks.join()
    s += lang.assistant(lang.select("c", ["yes", "no"]) + lang.gen("d", 3))
    return s["b"]


@lang.function
async def awaited(s, question):
    s += lang.user(question) + lang.assistant(lang.gen("a", 5))
    s += lang.user(await asyncio.sleep(0, (await s)["a"][::-1]))
    forks = s.fork(2)
    forks += lang.assistant(lang.gen("b", 4))
    (await forks).join()
    tips = s["b"]
    s += lang.assistant(lang.select("c", ["yes", "no"]) + lang.gen("d", 3))
    return tips


def test_each_way_to_run_it_gives_the_plain_programs_tokens(engine, chatty):
    def outcome(state):
        return state.ret_value, state.text(), state.trajectory().token_ids

    options = {"backend": engine, "sampling_seed": 3}
    expected, streamed = plain.run("Hi", **options), awaited.run("Hi", stream=True, **options)
    assert "".join(streamed.text_iter()) == expected.text()
    states = [asyncio.run(each.async_run("Hi", **options)) for each in (plain, awaited)]
    for state in (*states, streamed, awaited.run("Hi", **options)):
        assert outcome(state) == outcome(expected)
        assert_true(chatty, state.trajectory())
    ours, theirs = (each.run_batch([["Hi"], ["Ho"]], **options) for each in (awaited, plain))
    assert [*map(outcome, ours)] == [*map(outcome, theirs)]


def test_runs_share_a_loop_which_sampling_does_not_block(engine):
    barrier = asyncio.Barrier(3)

    @lang.function
    async def program(s):
        engine.pause_generation("in_place")
        await barrier.wait()
        s += "a" + lang.gen("a", 2)
        await barrier.wait()
        engine.continue_generation()
        return threading.current_thread()

    async def on_this_loop():
        return await asyncio.gather(*(program.async_run(backend=engine) for _ in range(3)))

    assert len({each.ret_value for each in program.run_batch([()] * 3, backend=engine)}) == 1
    barrier = asyncio.Barrier(3)
    assert {each.ret_value for each in asyncio.run(on_this_loop())} == {threading.current_thread()}


def test_errors_reach_the_caller(engine):
    async def unawaited(s):
        s += "a" + lang.gen("a", 1)
        await asyncio.sleep(0.05)  # however far the sample has come
        return s["a"]

    async def last_step_fails(s):
        s += "a" + lang.gen(top_p=3)

    async def fork_fails(s):
        s.fork()[0].user(lang.gen(top_p=3))

    for body, cause in [
        (unawaited, "await s"),
        (last_step_fails, "top_p"),
        (fork_fails, "top_p"),
        (lambda s: unawaited(s), "async def"),  # as behind a plain decorator
    ]:
        with pytest.raises(sidecar.RequestError, match=cause):
            lang.function(body).run(backend=engine)
        with pytest.raises(sidecar.RequestError, match=cause):
            asyncio.run(lang.function(body).async_run(backend=engine))


@pytest.mark.parametrize("program", [plain, awaited])
def test_cancelling_a_run_ends_its_samples(engine, program):
    async def until_waiting(count):
        while state_of(engine)["num_waiting_reqs"] != count:
            await asyncio.sleep(0.002)

    async def cancel():
        run = asyncio.create_task(program.async_run("Hi", backend=engine))
        await until_waiting(1)
        run.cancel()
        await until_waiting(0)
        assert run.cancelled()

    engine.pause_generation("retract")
    asyncio.run(asyncio.wait_for(cancel(), 30))
