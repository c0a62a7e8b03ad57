"""The forms that calls and replies take: batches, streams and asyncio."""

import asyncio
import io
import json
import sys
import threading
from itertools import pairwise

import numpy as np
import pytest
import torch

import sidecar
from sidecar.runner.runner import Runner
from tests.tiny import BOS, GREEDY, assert_idle, random_prompt, save_byte_tokenizer

SEEDED = {"sampling_seed": 0, "max_new_tokens": 30, "ignore_eos": True}
LONG = GREEDY | {"max_new_tokens": 500}


def test_a_reply_has_sglangs_fields(cpu_engine):
    reply = cpu_engine.generate("héllo", GREEDY, rid="mine", lora_path=None)
    tokenizer = cpu_engine.get_tokenizer()
    assert reply["prompt_ids"] == tokenizer.encode("héllo")
    assert reply["text"] == tokenizer.decode(reply["output_ids"], skip_special_tokens=True)
    assert reply["meta_info"].pop("e2e_latency") > 0
    assert json.loads(json.dumps(reply["meta_info"])) == {
        "id": "mine",
        "finish_reason": {"type": "length", "length": 8},
        "prompt_tokens": 6,
        "completion_tokens": 8,
        "cached_tokens": 0,
        "cached_tokens_details": None,
        "reasoning_tokens": 0,
        "num_retractions": 0,
        "weight_version": "default",
        "weight_versions": [{"version": "default", "start": 0, "end": 8}],
        "sampled_with": {"temperature": 0},
    }


def test_a_batch_is_flat_and_in_order_with_parameters_for_each_prompt(cpu_engine):
    params = [GREEDY | {"n": 2, "max_new_tokens": 9}, GREEDY | {"max_new_tokens": 1}]
    replies = cpu_engine.generate(None, params, [[9, 9], [1]], rid="r")
    assert [(r["meta_info"]["id"], r["prompt_ids"], len(r["output_ids"])) for r in replies] == [
        ("r_0_0", [9, 9], 9),
        ("r_0_1", [9, 9], 9),
        ("r_1", [1], 1),
    ]
    assert set(replies[0]) == {"text", "prompt_ids", "output_ids", "meta_info"}
    assert isinstance(cpu_engine.generate(["a"], GREEDY), list)


def test_arrays_tensors_and_their_scalars_read_like_lists(cpu_engine):
    ids = [[1, 2, 3], [4, 5, 6]]
    expected = [r["output_ids"] for r in cpu_engine.generate(None, GREEDY, ids)]
    params = GREEDY | {
        "max_new_tokens": np.int64(8), "top_p": torch.tensor(1.0), "regex": None, "stop": None,
        "logit_bias": {np.int64(3): np.float32(0)}, "stop_token_ids": np.array([263]),
    }  # fmt: skip
    for given in (np.array(ids), torch.tensor(ids), [torch.tensor(row) for row in ids]):
        assert [r["output_ids"] for r in cpu_engine.generate(None, params, given)] == expected


def test_text_gets_the_tokenizers_bos_and_ids_get_nothing(start_on_cpu, tiny, tmp_path):
    save_byte_tokenizer(tmp_path, adds_bos=True)
    engine = start_on_cpu(tiny, tokenizer_path=tmp_path)
    assert engine.generate("", GREEDY)["prompt_ids"] == [BOS]
    assert engine.generate(None, GREEDY, [7])["prompt_ids"] == [7]


def test_a_stream_is_cumulative_and_ends_with_the_plain_reply(engine):
    options = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 2}
    plain = engine.generate("hello", SEEDED, **options)
    chunks = list(engine.generate("hello", SEEDED, stream=True, **options))
    assert [len(chunk["output_ids"]) for chunk in chunks] == list(range(1, 31))
    for before, after in pairwise(chunks):
        assert before["meta_info"]["finish_reason"] is None
        assert after["text"].startswith(before["text"])
        assert after["output_ids"][:-1] == before["output_ids"]
    assert chunks[-1]["text"] == plain["text"]
    for key, value in plain["meta_info"].items():
        assert key in ("id", "e2e_latency") or chunks[-1]["meta_info"][key] == value


def test_an_incremental_stream_has_the_prompt_at_its_ends(start_on_cpu, tiny):
    engine = start_on_cpu(tiny, incremental_streaming_output=True)
    first, *between, last = engine.generate(None, GREEDY, [1, 2], stream=True)
    assert first["prompt_ids"] == last["prompt_ids"] == [1, 2]
    assert between and not any(each["prompt_ids"] for each in between)


def test_incremental_batched_streams_add_up(start_on_cpu, tiny):
    engine = start_on_cpu(tiny, incremental_streaming_output=True)
    params = SEEDED | {"n": 2, "stream_interval": 7}
    chunks = list(engine.generate(["a", "b"], params, stream=True, return_logprob=True))
    for index, plain in enumerate(engine.generate(["a", "b"], params)):
        own = [chunk for chunk in chunks if chunk["index"] == index]
        assert [len(c["meta_info"]["output_token_logprobs"]) for c in own] == [7, 7, 7, 7, 2]
        assert sum((chunk["output_ids"] for chunk in own), []) == plain["output_ids"]
        assert "".join(chunk["text"] for chunk in own) == plain["text"]


def test_a_dropped_stream_ends_its_requests(engine):
    stream = engine.generate(None, LONG | {"n": 40}, [1], stream=True)
    assert not engine.flush_cache().success
    del stream
    assert_idle(engine)
    assert engine.flush_cache().success


def test_async_calls_share_the_engine(engine, tiny):
    async def main():
        calls = [
            engine.async_generate(None, GREEDY, random_prompt(20, seed % 3), return_logprob=True)
            for seed in range(12)
        ]
        stream = await engine.async_generate("a", GREEDY, return_logprob=True, stream=True)
        with pytest.raises(sidecar.RequestError):
            await engine.async_generate("")
        return await asyncio.gather(*calls), [chunk async for chunk in stream]

    replies, chunks = asyncio.run(main())
    assert len(chunks) == 8
    for reply in [*replies, chunks[-1]]:
        tiny.assert_greedy(reply)


def test_a_cancelled_task_ends_its_requests(cpu_engine):
    async def main():
        task = asyncio.create_task(cpu_engine.async_generate("a", LONG | {"n": 200}))
        await asyncio.sleep(0.02)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(main())
    assert_idle(cpu_engine)


@pytest.mark.parametrize("is_terminal", [True, False])
@pytest.mark.in_process
def test_the_progress_bar_shows_only_on_a_terminal(cpu_engine, monkeypatch, is_terminal):
    screen = io.StringIO()
    screen.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr("sidecar.frontend.pending_call._PROGRESS_BAR_DELAY_S", 0)
    cpu_engine.generate("a", GREEDY | {"n": 3})
    assert ("/3" in screen.getvalue()) == is_terminal


@pytest.mark.in_process
def test_the_progress_bar_shows_before_any_sample_has_finished(cpu_engine, monkeypatch):
    screen, is_shown = io.StringIO(), threading.Event()
    screen.isatty = lambda: True
    screen.write = lambda text: is_shown.set() if "0/3" in text else None
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr("sidecar.frontend.pending_call._PROGRESS_BAR_DELAY_S", 0.01)
    launch = Runner.launch

    def launch_once_shown(runner, *arguments):
        assert is_shown.wait(60)
        return launch(runner, *arguments)

    monkeypatch.setattr(Runner, "launch", launch_once_shown)
    assert len(cpu_engine.generate("a", GREEDY | {"n": 3})) == 3
