"""What only a GPU has: both attention backends, graphs, and real memory."""

import subprocess
import sys
import threading

import pytest
import torch

from sidecar.runner.graphs import Graphs
from tests.internals import core_of
from tests.tiny import (
    GREEDY,
    WIDE_HEADS,
    WIDE_LAYERS,
    Tiny,
    assert_idle,
    random_prompt,
    with_adapter,
)

pytestmark = pytest.mark.gpu

SYSTEM = random_prompt(37)
PROMPTS = [SYSTEM + random_prompt(length, seed=length) for length in (1, 11, 60, 200)] + [[5]]


@pytest.fixture
def device():
    return "cuda"


def check_rollout(engine, tiny):
    params = [
        {"n": 9, "max_new_tokens": 40 + 17 * index, "stop_token_ids": [3], "ignore_eos": True}
        for index in range(len(PROMPTS))
    ]
    replies = engine.generate(None, params, PROMPTS, return_logprob=True)
    gaps = torch.cat([tiny.gaps(reply) for reply in replies])
    assert gaps.mean() < 0.01 and gaps.max() < 0.08  # bf16 against fp32
    assert_idle(engine)
    return replies


@pytest.mark.parametrize("backend", ["triton", "flashinfer"])
@pytest.mark.parametrize("family", ["qwen3", "qwen2"], ids=["full", "windowed"])
@pytest.mark.parametrize(
    "arguments",
    [
        {"enable_memory_saver": True},
        {"cuda_graph_max_bs": 12, "chunked_prefill_size": 50},
        {"disable_cuda_graph": True, "max_total_tokens": 900},
    ],
    ids=["graphs", "some-graphs-chunked", "eager-preempting"],
)
def test_rl_steps_with_each_backend(
    resumed_memory_is_nan, start, tinies, backend, family, arguments
):
    pytest.importorskip(backend)
    tiny = tinies(family, **WIDE_HEADS)
    engine = start(
        tiny,
        attention_backend=backend,
        trainer_dtype="bfloat16",
        max_running_requests=64,
        **arguments,
    )
    for step in range(2):
        replies = check_rollout(engine, tiny)
        check_rollout(engine, tiny)  # from the cache
        engine.release_memory_occupation()
        tiny = tiny.trained(step)
        engine.resume_memory_occupation()
        engine.update_weights_from_tensor(tiny.model.named_parameters())
    if "max_total_tokens" in arguments:
        assert any(reply["meta_info"]["num_retractions"] for reply in replies)


@pytest.mark.parametrize("disable_cuda_graph", [False, True])
def test_overlapping_kernels_are_right_and_repeat_exactly(start, tinies, disable_cuda_graph):
    """The model is wide enough for the products of few rows. A race would not repeat."""
    tiny = tinies("llama-biased", **WIDE_LAYERS)
    engine = start(
        tiny, dtype="bfloat16", max_running_requests=64, disable_cuda_graph=disable_cuda_graph
    )
    check_rollout(engine, tiny)
    assert_repeats(engine)


@pytest.mark.parametrize(
    ("family", "arguments"),
    [
        ("qwen2-moe", {}),
        ("qwen3-moe", {"quantization": "fp8", "kv_cache_dtype": "fp8_e4m3"}),
        ("qwen3", {"quantization": "fp8", "kv_cache_dtype": "fp8_e5m2"}),
        ("qwen3", {"quantization": "w8a8_int8"}),
        ("qwen3", {"torchao_config": "int4wo-128"}),
        ("qwen3", {"enable_lora": True}),
        ("gemma2", {}),
        ("gemma3", {"attention_backend": "flashinfer"}),
        ("stablelm", {}),
    ],
)
def test_each_kernel_path_is_as_near_to_transformers_as_its_references(
    start, start_on_cpu, tinies, family, arguments
):
    tiny = judge = tinies(family, **WIDE_LAYERS, moe_intermediate_size=256)
    pytest.importorskip(arguments.get("attention_backend", "triton"))
    arguments = arguments | {"dtype": "bfloat16"}
    engines = [
        start(tiny, **arguments),
        start_on_cpu(tiny, **arguments | {"attention_backend": None}),
    ]
    named = {"lora_path": "a"} if "enable_lora" in arguments else {}
    if named:
        peft = pytest.importorskip("peft")
        config = peft.LoraConfig(r=16, lora_alpha=2, target_modules="all-linear")
        judge = Tiny(with_adapter(tiny.model, config), None)
        for engine in engines:
            tensors = peft.get_peft_model_state_dict(judge.model)
            engine.load_lora_adapter_from_tensors("a", tensors, config.to_dict())
    params = {"n": 2, "max_new_tokens": 60, "ignore_eos": True}
    replies = engines[0].generate(None, params, PROMPTS[:3], return_logprob=True, **named)
    ids = [reply["prompt_ids"] + reply["output_ids"] for reply in replies]
    rescored = engines[1].logprobs(ids, [len(each) - 60 for each in ids], **named)
    ours, reference = [judge.gaps(reply) for reply in replies], []
    for reply, logprobs in zip(replies, rescored, strict=True):
        rows = [*zip(logprobs, reply["output_ids"], strict=True)]
        reference.append(judge.gaps(reply | {"meta_info": {"output_token_logprobs": rows}}))
    assert torch.cat(ours).mean() < 1.3 * torch.cat(reference).mean()
    assert_repeats(engines[0], **named)


def assert_repeats(engine, **named):
    runs = set()
    for _ in range(4):
        # The order of the free pages decides that of the rows, and so their rounding.
        core_of(engine).call(lambda core: core.scheduler.resize(core.executor.num_pages))
        params = {"n": 5, "sampling_seed": 1, "max_new_tokens": 100, "ignore_eos": True}
        replies = engine.generate(None, params, PROMPTS, return_logprob=True, **named)
        runs.add(str([reply["meta_info"]["output_token_logprobs"] for reply in replies]))
    assert len(runs) == 1


def test_the_torch_backend_runs_on_a_gpu(start, tiny):
    tiny.assert_served_by(start(tiny, attention_backend="torch_native"))


def test_graphs_survive_a_release_with_the_memory_saver(start, tiny, monkeypatch):
    engine = start(tiny, enable_memory_saver=True)
    monkeypatch.setattr(Graphs, "capture", lambda *_: pytest.fail("captured again"))
    engine.release_memory_occupation()
    engine.resume_memory_occupation()
    engine.update_weights_from_tensor(tiny.model.named_parameters())
    tiny.assert_served_by(engine)


def test_capture_beside_a_thread_that_pins_and_allocates(start, tiny):
    is_done = threading.Event()

    def load():
        while not is_done.is_set():
            torch.ones(torch.randint(1, 2**20, ())).pin_memory().cuda()

    loader = threading.Thread(target=load)
    loader.start()
    try:
        tiny.assert_served_by(start(tiny, enable_memory_saver=True))
    finally:
        is_done.set()
        loader.join()


@pytest.mark.parametrize("variable", ["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"])
@pytest.mark.parametrize("ending", ["", "engine.release_memory_occupation()"])
def test_a_clean_exit_under_expandable_segments(tiny, monkeypatch, variable, ending):
    monkeypatch.setenv(variable, "expandable_segments:True")
    program = f"""
import sidecar
engine = sidecar.Engine({str(tiny.path)!r}, enable_memory_saver=True, max_running_requests=32)
before = engine.generate("a", {GREEDY})["output_ids"]
engine.release_memory_occupation(["kv_cache", "cuda_graph"])
engine.resume_memory_occupation()
assert engine.generate("a", {GREEDY})["output_ids"] == before
{ending}
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
