"""The engine lives in the trainer's process, and leaves it as it found it."""

import gc
import logging
import os
import random
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import sidecar
from sidecar.runner.runner import Runner
from tests.internals import core_of
from tests.tiny import GREEDY, assert_idle, random_prompt

LONG = GREEDY | {"max_new_tokens": 500, "n": 200}


def global_state():
    cuda = (
        [torch.cuda.get_rng_state().tolist(), torch.cuda.current_stream()]
        if torch.cuda.is_available()
        else []
    )
    return (
        torch.get_default_dtype(), torch.get_default_device(), torch.is_grad_enabled(),
        torch.get_float32_matmul_precision(), torch.get_num_threads(),
        torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist(),
        dict(os.environ), signal.getsignal(signal.SIGINT), torch.distributed.is_initialized(),
        logging.root.handlers[:], logging.root.level, logging.getLogger("sidecar").level, cuda,
    )  # fmt: skip


def test_global_state_is_untouched(start, tiny):
    before = global_state()
    with start(tiny, load_format="dummy", enable_memory_saver=True, log_level="debug") as engine:
        engine.generate("a", {"n": 2, "max_new_tokens": 4})
        engine.release_memory_occupation()
        engine.resume_memory_occupation()
        engine.update_weights_from_tensor(tiny.model.named_parameters())
    assert global_state() == before


def test_the_callers_modes_do_not_reach_the_engine(start, tiny, device):
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.inference_mode(), torch.autocast(device), torch.device("meta"):
            engine = start(tiny)
            reply = engine.generate("hello", GREEDY, return_logprob=True)
    finally:
        torch.set_default_dtype(torch.float32)
    tiny.assert_greedy(reply)
    engine.update_weights_from_tensor(tiny.model.state_dict())


def test_engines_live_side_by_side_and_serve_many_threads(start, tinies):
    models = [tinies("llama"), tinies("qwen3")]
    first, second = (start(tiny, enable_memory_saver=True) for tiny in models)

    def ask(index):
        prompt = random_prompt(30, index % 5)
        return (first, second)[index % 2].generate(None, GREEDY, prompt, return_logprob=True)

    with ThreadPoolExecutor(6) as threads:
        for index, reply in enumerate(threads.map(ask, range(24))):
            models[index % 2].assert_greedy(reply)
    first.release_memory_occupation()
    models[1].assert_served_by(second)


def test_ctrl_c_ends_the_call_and_leaves_the_engine_usable(engine, tiny, monkeypatch, ctrl_c):
    launch, steps = Runner.launch, iter(range(10**6))

    def interrupt_once(runner, *arguments):
        if next(steps) == 5:
            ctrl_c()
        return launch(runner, *arguments)

    monkeypatch.setattr(Runner, "launch", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        engine.generate("a", LONG)
    assert_idle(engine)
    tiny.assert_served_by(engine)


def test_a_fault_in_a_step_fails_every_call_with_its_cause(engine, tiny, monkeypatch):
    streams = [engine.generate("a", LONG, stream=True) for _ in range(2)]
    with monkeypatch.context() as patch:
        patch.setattr(Runner, "launch", lambda *_: 1 / 0)
        for stream in streams:
            with pytest.raises(sidecar.EngineStateError, match="division by zero") as caught:
                list(stream)
            assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert_idle(engine)
    tiny.assert_served_by(engine)


def test_shutdown_fails_unfinished_and_later_calls(engine):
    stream = engine.generate("a", LONG, stream=True)
    engine.shutdown()
    engine.shutdown()
    for call in (
        lambda: list(stream),
        lambda: engine.generate("a"),
        lambda: engine.update_weights_from_tensor([]),
        engine.flush_cache,
        engine.resume_memory_occupation,
    ):
        with pytest.raises(sidecar.EngineStateError, match="shut down"):
            call()
    assert not core_of(engine)._thread.is_alive()


def test_a_forgotten_engine_stops_but_not_before_its_stream(tiny):
    engine = sidecar.Engine(tiny.path, device="cpu")
    stream, thread = engine.generate("a", GREEDY, stream=True), core_of(engine)._thread
    del engine
    gc.collect()
    assert len(list(stream)) == 8
    del stream
    gc.collect()
    assert not thread.is_alive()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_child_fails_at_once_and_frees_nothing(engine, tiny):
    if (child := os.fork()) == 0:
        try:
            engine.shutdown()
            engine.generate("a")
        except sidecar.EngineStateError as error:
            os._exit("forked" not in str(error))
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    tiny.assert_served_by(engine)


def test_log_level(start_on_cpu, tiny, caplog):
    start_on_cpu(tiny)
    assert not caplog.messages
    start_on_cpu(tiny, log_level="INFO")
    assert "4096 tokens of KV" in caplog.messages[0]


def test_the_cpu_engine_needs_no_gpu_package_and_exits_cleanly_while_busy(tiny):
    program = f"""
import sys
sys.modules.update(dict.fromkeys(["triton", "flashinfer", "torch_memory_saver"]))
import sidecar
engine = sidecar.Engine({str(tiny.path)!r}, device="cpu", enable_memory_saver=True)
stream = engine.generate("a", {LONG}, stream=True)
print(len(next(stream)["output_ids"]))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "1\n"), done.stderr
