import asyncio
import gzip
import itertools
import json
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

import sidecar
from sidecar.bench.prompt_file import read_prompts
from sidecar.bench.roofline import ModelShape, Roofline
from sidecar.bench.serving import token_gaps
from sidecar.bench.workloads import WORKLOADS, arrival_times, parse_workload
from sidecar.cli.main import main
from tests.server.threaded import ThreadedServer
from tests.tiny import routes_of

SMALL = "prompts=2,samples=3,prompt_tokens=20,median_tokens=16,max_tokens=24"
GRPO = f"grpo:{SMALL}"
CEILINGS = ["--tb-per-s", "1", "--tflop-per-s", "100"]


@pytest.fixture
def command(tmp_path):
    def run(*flags):
        out = tmp_path / "out.jsonl"
        out.unlink(missing_ok=True)
        main(["bench", *map(str, flags), "--out", str(out)])
        rows = map(json.loads, out.read_text().splitlines())
        return [row for row in rows if row["bench"] != "start"]

    return run


@pytest.fixture
def bench(command, tiny):
    common = ["--model-path", tiny.path, "--set", "device=cpu", *CEILINGS]
    return lambda name, *flags: command(name, *common, *flags)


def test_the_default_batch_sizes_are_those_that_the_engine_runs(bench):
    rows = bench("one-batch", "--prompt-tokens", 4, "--steps", 1)
    assert [row["batch_size"] for row in rows] == [1, 8, 64]


def test_a_whole_step_is_the_same_work_with_and_without_the_exact_pass(command, tiny):
    pytest.importorskip("trl")
    flags = ["--model-path", tiny.path, "--set", "device=cpu", "--workload", f"math:{SMALL}"]
    flags += ["--micro-batch", 3, "--steps", 1]
    (plain,), (exact,), (theirs,) = (
        command("step", *flags, *more)
        for more in (["--no-exact"], [], ["--engine", "transformers"])
    )
    assert 6 < plain["output_tokens"] == exact["output_tokens"] < 6 * 24
    assert max(plain["max_gap"], exact["max_gap"]) < 1e-4 and theirs["max_gap"] is None
    assert exact["exact"] and exact["s"] == pytest.approx(exact["rollout_s"] + exact["train_s"])
    with pytest.raises(SystemExit, match="multiple of --micro-batch 4"):
        command("step", *flags, "--micro-batch", 4)


def test_carrying_over_finishes_the_tokens_of_the_plain_calls(bench, tiny):
    (row,) = bench("carry-over", "--workload", f"tail:{SMALL}", "--steps", 2)
    requests = parse_workload(f"tail:{SMALL},prompts=4").draw(tiny.model.config.vocab_size, 0)
    assert row["output_tokens"] == sum(each.params["max_new_tokens"] for each in requests)
    assert row["speedup"] == pytest.approx(row["tokens_per_s"] / row["plain_tokens_per_s"])
    assert row["gap"] < 1e-4 and row["oversample"] == 2


def test_a_hybrid_is_checked_and_gets_no_floor(command, tinies):
    flags = ["--model-path", tinies("qwen3.5-moe").path, "--set", "device=cpu", *CEILINGS]
    (row,) = command("rollout", *flags, "--workload", GRPO)
    assert row["floor_s"] is None and row["gap"] < 1e-4


def test_the_roofline_is_that_worked_by_hand():
    config = SimpleNamespace(
        num_hidden_layers=1, hidden_size=4, num_attention_heads=2, num_key_value_heads=1,
        intermediate_size=8, vocab_size=10, model_type="mistral", hidden_act="silu",
        rms_norm_eps=1e-6,
    )  # fmt: skip
    shape = ModelShape.of(config, torch.bfloat16, {})
    assert shape == ModelShape(
        16 + 8 + 8 + 16 + 3 * 32, 0, 0, 40, 16, 8, 2, layer_itemsize=2, layer_flop=2
    )
    roofline = Roofline(shape, bytes_per_s=100, flop_per_s=200)
    prompts, lengths = [[1, 2, 3], [1, 2, 3], [1, 9]], [2, 3, 2]
    prefill = (
        3 * (288 + 16 * 1.5) + 1 * (288 + 16 * 1.5)
    ) / 200  # 3 tokens, and 1 after a shared one
    first = (3 * 368 + 16 * (4 + 4 + 3)) / 200  # three rows are bound by compute
    second = (368 + 8 * 5) / 100  # one row is bound by memory
    assert roofline.seconds(prompts, lengths) == pytest.approx(prefill + first + second, rel=1e-12)
    late = roofline.staggered(prompts, lengths, np.array([0, 0, 50]))
    assert late == pytest.approx(50 + 368 / 100 + (368 + 8 * 3) / 100, rel=1e-12)
    only_memory = Roofline(shape, 1, np.inf).seconds(prompts, lengths)
    assert only_memory == 368 + (368 + 8 * (4 + 3)) + (368 + 8 * 5)


def test_the_floor_of_experts_in_8_bits_is_that_worked_by_hand():
    config = SimpleNamespace(
        num_hidden_layers=1, hidden_size=4, num_attention_heads=2, num_key_value_heads=1,
        intermediate_size=8, vocab_size=10, model_type="mixtral", num_local_experts=5,
        num_experts_per_tok=2, hidden_act="silu", rms_norm_eps=1e-6,
    )  # fmt: skip
    shape = ModelShape.of(
        config, torch.bfloat16, {"quantization": "fp8", "kv_cache_dtype": "fp8_e5m2"}
    )
    always, expert, work = 48 + 20, 96, ([[1], [2]], [3, 2], np.array([3, 2]))
    reads = 3 * (always + 80) + expert * (2 + 3 + 2) + 4 * (4 + 3)
    assert Roofline(shape, 1, np.inf).seconds(*work) == reads
    operations = 5 * (always + 2 * expert) + 3 * 80 + 16 * (0.5 + 0.5 + 4 + 3)
    assert Roofline(shape, np.inf, 1).seconds(*work) == operations


def test_the_floor_of_deepseek_has_its_published_sizes():
    shape = ModelShape.of(transformers.DeepseekV3Config(), torch.bfloat16, {})
    dense = shape.layer_weights + 2 * shape.head_weights
    assert (dense + 58 * 256 * shape.expert_weights) // 10**9 == 671
    assert (dense + shape.routes * shape.expert_weights) // 10**9 == 37
    assert shape.kv_bytes == 61 * 576 * 2


def test_the_floor_counts_the_experts_that_the_engine_chose(bench, tinies, monkeypatch):
    generate, seconds, seen = sidecar.Engine.generate, Roofline.seconds, {}

    def routed(engine, **arguments):
        seen["replies"] = generate(engine, **arguments, return_routed_experts=True)
        return seen["replies"]

    monkeypatch.setattr(sidecar.Engine, "generate", routed)
    monkeypatch.setattr(Roofline, "seconds", lambda *a: seen.update(counts=a[3]) or seconds(*a))
    flags = ["--model-path", tinies("qwen3-moe").path, "--set", "enable_return_routed_experts=true"]
    bench("rollout", "--workload", GRPO, *flags)
    routes = [routes_of(reply)[20:] for reply in seen["replies"]]
    steps = [[each[step] for each in routes if step < len(each)] for step in range(23)]
    expected = [sum(len({*row}) for row in np.hstack(step)) for step in steps if step]
    assert seen["counts"].tolist() == expected


def test_adapters_reach_a_shared_expert_and_leave_the_routed_ones(bench, tinies):
    flags = ["--model-path", tinies("qwen2-moe").path, "--loras", 2, "--set", "max_lora_rank=null"]
    assert bench("rollout", "--workload", GRPO, *flags)[0]["gap"] < 1e-4


def test_adapters_must_be_applied(bench, monkeypatch):
    (row,) = bench("rollout", "--workload", GRPO, "--loras", 2)
    assert row["gap"] < 1e-4
    generate = sidecar.Engine.generate

    def swapped(engine, lora_path, **rest):
        return generate(engine, lora_path=lora_path[::-1], **rest)

    monkeypatch.setattr(sidecar.Engine, "generate", swapped)
    with pytest.raises(SystemExit, match="nats from the trainer's"):
        bench("rollout", "--workload", GRPO, "--loras", 2)


def test_a_quantized_engine_may_be_far_from_the_trainer_but_not_unrelated(bench, monkeypatch):
    flags = ["rollout", "--workload", GRPO, "--set", "torchao_config=int4wo-32"]
    assert bench(*flags)[0]["gap"] > 0.05
    monkeypatch.setattr(sidecar.Engine, "update_weights_from_tensor", lambda *_: (True, ""))
    with pytest.raises(SystemExit, match="nats from the trainer's"):
        bench(*flags)


def test_workloads_and_arrivals_have_their_distributions():
    requests = WORKLOADS["grpo"].draw(151_936, seed=0)
    lengths = [each.params["max_new_tokens"] for each in requests]
    assert (len(requests), len({tuple(each.prompt) for each in requests})) == (512, 64)
    assert 360 < np.median(lengths) < 440 and max(lengths) == 2048
    assert len({tuple(each.prompt[:301]) for each in WORKLOADS["ragged"].draw(151_936, 0)}) == 1
    gaps = np.diff(arrival_times(20_000, 50, seed=0))
    assert (gaps.mean(), gaps.std()) == pytest.approx((0.02, 0.02), rel=0.05)


def test_workloads_and_seeds_run_from_a_config_alone(command, tiny, tmp_path, capsys, device):
    config = tmp_path / "shape.json"
    config.write_text((tiny.path / "config.json").read_text())
    rows = command(
        "rollout", "--model-path", config, "--seed", 0, 1, "--kv-gib", 2**-12,
        "--workload", GRPO, f"ragged:{SMALL},system_tokens=5", "--set", f"device={device}",
        "dtype=float32", 'json_model_override_args={"num_key_value_heads": 1}',
    )  # fmt: skip
    assert [(row["seed"], row["workload"][0]) for row in rows] == [*itertools.product((0, 1), "gr")]
    for row in rows:
        assert row["gap"] < 1e-2 and row["x_floor"] == row["s"] / row["floor_s"]
        assert row["kv_tokens"] == 2**18 // (2 * 2 * 16 * 4)
    assert capsys.readouterr().out.count("(measured)") == 2


@pytest.mark.parametrize(
    "flags",
    [
        ["--request-rate", 500, "--sampling", "top_k=5", "top_p=0.8", "temperature=0.7"],
        ["--sampling", "frequency_penalty=1", "--real-weights"],
        ["--engine", "transformers", "--sampling", "temperature=0.7", "--kv-gib", 2**-14],
        ["--engine", "transformers", "--sampling", "temperature=0", "repetition_penalty=1.5"],
    ],
)
def test_other_ways_to_sample_pass_the_audit(bench, flags):
    rows = bench("rollout", "--workload", GRPO, f"ragged:{SMALL},system_tokens=5", *flags)
    assert [row["gap"] < 1e-4 for row in rows] == [True, True]


@pytest.mark.parametrize(
    ("instead", "flags", "message"),
    [
        ({"top_k": 1}, [], "another distribution"),
        ({"top_k": -1}, ["--sampling", "top_k=2"], "outside top-k or top-p"),
        ({"top_p": 1}, ["--sampling", "top_p=0.5"], "outside top-k or top-p"),
        ({"temperature": 0.5}, [], "nats from the trainer's"),
        ({"max_new_tokens": 4}, [], "ends in the wrong place"),
    ],
)
def test_an_engine_that_cheats_gets_no_figure(bench, monkeypatch, instead, flags, message):
    generate = sidecar.Engine.generate

    def cheat(engine, sampling_params, **rest):
        return generate(engine, None, [each | instead for each in sampling_params], **rest)

    monkeypatch.setattr(sidecar.Engine, "generate", cheat)
    with pytest.raises(SystemExit, match=message):
        bench("rollout", "--workload", f"{GRPO},max_tokens=16", *flags)


def test_an_engine_that_repeats_a_sample_gets_no_figure(bench, monkeypatch):
    generate = sidecar.Engine.generate

    def cheat(engine, input_ids, sampling_params, **rest):
        seeded = [each | {"sampling_seed": 1} for each in sampling_params]
        pairs = zip(seeded, input_ids, strict=True)
        return [generate(engine, None, params, ids, **rest) for params, ids in pairs]

    monkeypatch.setattr(sidecar.Engine, "generate", cheat)
    with pytest.raises(SystemExit, match="repeat each other"):
        bench("rollout", "--workload", f"{GRPO},max_tokens=16")


def test_one_batch_finds_the_step_despite_pauses(bench, monkeypatch, tmp_path):
    generate, now, calls = sidecar.Engine.generate, [0.0], itertools.count()

    def simulated(engine, sampling_params, **rest):
        pause = 100 * (next(calls) % 4 == 0)
        now[0] += 3 + 0.5 * (sampling_params[0]["max_new_tokens"] - 1) + pause
        return generate(engine, None, sampling_params, **rest)

    monkeypatch.setattr(sidecar.Engine, "generate", simulated)
    monkeypatch.setattr("sidecar.bench.clock.perf_counter", lambda: now[0])
    flags = ["--batch-size", 1, 3, "--prompt-tokens", 8, "--steps", 4, "--profile", tmp_path]
    rows = bench("one-batch", *flags)
    assert [(r["batch_size"], r["prefill_s"], r["step_s"]) for r in rows] == [
        (1, 3, 0.5),
        (3, 3, 0.5),
    ]
    assert 0 < rows[0]["step_floor_s"] < rows[1]["step_floor_s"]
    with gzip.open(rows[0]["trace"]) as trace:
        assert json.load(trace)["traceEvents"]


def test_a_handover_must_bring_the_new_weights(bench, monkeypatch):
    (row,) = bench("handover")
    assert row["gap"] < 1e-4 and row["s"] > row["update_s"] > 0
    update, first = sidecar.Engine.update_weights_from_tensor, []

    def stale(engine, tensors):
        first.append([(name, each.clone()) for name, each in tensors])
        return update(engine, first[0])

    monkeypatch.setattr(sidecar.Engine, "update_weights_from_tensor", stale)
    with pytest.raises(SystemExit, match="nats from the trainer's"):
        bench("handover")


def test_the_tokens_of_a_chunk_share_its_wait():
    assert [*token_gaps([(1.0, 2), (1.5, 3), (4.5, 6)])] == [0.5, 1, 1, 1]


def test_serving_reads_an_untidy_file_and_keeps_to_its_cap(bench, tmp_path, monkeypatch):
    prompts = tmp_path / "prompts.jsonl"
    prompts.write_bytes('\ufeff{"text": "a\u2028"}\r\n\r\n \n{"input_ids": [1, 2]}'.encode())
    generate, events = sidecar.Engine.async_generate, []

    async def watched(engine, **arguments):
        async def replies():
            events.append(1)
            async for reply in await generate(engine, **arguments):
                yield reply
            events.append(-1)

        return replies()

    monkeypatch.setattr(sidecar.Engine, "async_generate", watched)
    flags = ["--prompts", prompts, "--requests", 6, "--output-tokens", 5, "--max-concurrency", 2]
    (row,) = bench("serving", *flags)
    assert (row["input_tokens"], row["output_tokens"]) == (3 * (4 + 2), 30)
    assert max(itertools.accumulate(events)) == 2
    assert 0 < row["ttft_s"]["p50"] <= row["ttft_s"]["p99"] < row["latency_s"]["p99"]


def test_a_rollout_takes_its_prompts_from_a_file(bench, tmp_path, monkeypatch):
    prompts = tmp_path / "prompts.jsonl"
    prompts.write_text('{"input_ids": [1, 2]}\n{"input_ids": [3]}')
    generate, sent = sidecar.Engine.generate, []

    def watched(engine, input_ids, **rest):
        sent.append(input_ids)
        return generate(engine, input_ids=input_ids, **rest)

    monkeypatch.setattr(sidecar.Engine, "generate", watched)
    workload = "grpo:prompts=3,samples=2,median_tokens=1,min_tokens=12,max_tokens=24"
    (row,) = bench("rollout", "--workload", workload, "--prompts", prompts)
    assert sent[-1] == [[1, 2], [1, 2], [3], [3], [1, 2], [1, 2]]
    assert row["output_tokens"] == 6 * 12


@pytest.mark.parametrize(
    "line",
    [b"{", b"[1]", b"\xff", b'{"text": ""}', b'{"text": "\\ud800"}', b'{"input_ids": []}',
     b'{"input_ids": [10]}', b'{"input_ids": [true]}', b'{"text": "a", "input_ids": [1]}'],
)  # fmt: skip
def test_a_bad_line_is_refused_by_number(tmp_path, line):
    (tmp_path / "p").write_bytes(b'{"input_ids": [1]}\r\n\r\n' + line)
    with pytest.raises(sidecar.ConfigError, match="line 3: "):
        read_prompts(str(tmp_path / "p"), 10, lambda: None)


def test_a_server_keeps_its_weights_and_has_a_floor_only_if_told(command, tiny, capsys):
    with ThreadedServer(tiny.path, device="cpu", max_total_tokens=1024) as server:
        flags = ["--requests", 3, "--prompt-tokens", 8, "--output-tokens", 4, "--request-rate", 200]
        (row,) = command("serving", "--url", server.url, *flags)
        assert (row["output_tokens"], row["floor_s"], row["itl_s"]["floor"]) == (12, None, None)
        assert "no floor" in capsys.readouterr().out
        (row,) = command("rollout", "--url", server.url, "--workload", GRPO, *CEILINGS)
        assert row["floor_s"] > 0 and row["gap"] is None
        tiny.assert_served_by(server)


def test_a_sliding_window_has_no_floor(bench, tinies):
    (row,) = bench("rollout", "--workload", GRPO, "--model-path", tinies("mistral").path)
    assert row["floor_s"] is None and row["gap"] < 1e-4


def test_sglang_is_driven_through_its_engine(bench, monkeypatch):
    class StandIn(sidecar.Engine):
        loop = asyncio.new_event_loop()

        def update_weights_from_tensor(self, named_tensors):
            assert self.get_server_info()["internal_states"][0]["is_update_open"]
            return super().update_weights_from_tensor(named_tensors)

        async def async_generate(self, **arguments):
            assert asyncio.get_running_loop() is self.loop
            return await super().async_generate(**arguments)

    monkeypatch.setitem(sys.modules, "sglang", SimpleNamespace(Engine=StandIn))
    (row,) = bench("rollout", "--engine", "sglang", "--workload", GRPO, "--request-rate", 500)
    StandIn.loop.close()
    assert row["engine"] == "sglang" and row["gap"] < 1e-4


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("rollout --engine sglang", "needs the package sglang"),
        ("serving --engine transformers", "serving does not go with --engine transformers"),
        ("rollout --engine transformers --set tp_size=1", "has no argument tp_size"),
        (f"rollout --engine transformers --workload {GRPO} --sampling stop=a", "parameter stop"),
        ("rollout --url unused", "--set does not go with --url"),
        ("rollout --sampling n=2", "--sampling n does not go with rollout"),
        ("rollout --workload ragged --prompts unused", "workload that has system_tokens"),
        ("rollout --workload grp", "did you mean 'grpo'"),
        ("rollout --workload grpo:prompts=0", "prompts"),
        ("rollout --set dtyp=half", "did you mean 'dtype'"),
        ("rollout --workload single", "needs 640 tokens, and context_length is 512"),
        ("one-batch --batch-size 65", "max_running_requests of 65"),
        ("handover --model-path /", "gives no config"),
    ],
)
def test_what_cannot_work_is_refused_by_name(bench, monkeypatch, flags, message):
    monkeypatch.setitem(sys.modules, "sglang", None)
    with pytest.raises(SystemExit, match=message):
        bench(*flags.split())


def test_an_unknown_flag_gets_the_nearest_one(bench, capsys):
    with pytest.raises(SystemExit, match="2"):
        bench("rollout", "--worklod", "grpo")
    assert "did you mean '--workload'" in capsys.readouterr().err
