"""After a resume, the KV pool gets its memory as it fills."""

from types import SimpleNamespace

import pytest
import torch

import sidecar
from sidecar.memory import device as device_memory
from tests.memory.garbage import mapped_memory_is_nan
from tests.memory.host_driver import use_host_driver
from tests.tiny import WIDE_HEADS, WIDE_LATENT, assert_idle, random_prompt, state_of


@pytest.fixture
def memory(monkeypatch, device):
    """Counts the bytes that pools have mapped. Only `most` are there for them."""
    if device == "cpu":
        use_host_driver(monkeypatch)
    from sidecar.memory.address_range import AddressRange

    mapped_memory_is_nan(monkeypatch)
    sizes, real_map, real_unmap = {}, AddressRange.map, AddressRange.unmap
    memory = SimpleNamespace(most=2**50, mapped=lambda: sum(sizes.values()))

    def counted_map(self, offset, size):
        if memory.mapped() + size > memory.most:
            raise sidecar.EngineStateError("cuMemCreate failed with CUDA_ERROR_OUT_OF_MEMORY")
        real_map(self, offset, size)
        sizes[self] = sizes.get(self, 0) + size

    monkeypatch.setattr(AddressRange, "map", counted_map)
    monkeypatch.setattr(AddressRange, "unmap", lambda self: (real_unmap(self), sizes.pop(self, 0)))
    return memory


@pytest.fixture
def resumed(memory, start, tinies, device):
    """Starts an engine and hands over once. Sizes are in units that suit the device's granules."""
    is_gpu = device == "cuda"

    def resumed(family, config=(), **arguments):
        wide = WIDE_LATENT if family == "deepseek3" else WIDE_HEADS
        tiny = tinies(family, **dict(config), **wide if is_gpu else {})
        scale = 16 if is_gpu else 1
        sizes = {"max_running_requests": 8, "chunked_prefill_size": 64, "context_length": 256}
        sizes |= {
            "max_total_tokens": 16384 * scale,
            "trainer_dtype": "bfloat16" if is_gpu else None,
        }
        engine = start(tiny, enable_memory_saver=True, **sizes | arguments)
        whole = memory.mapped()
        with engine.handover(tiny.model):
            assert memory.mapped() == 0

        def roll_out(count, seed=0):
            prompts = [random_prompt(170 + i % 30, 1000 * seed + i) for i in range(count * scale)]
            params = {"n": 2, "max_new_tokens": 20, "ignore_eos": True}
            replies = engine.generate(None, params, prompts, return_logprob=True)
            gaps = torch.cat([tiny.gaps(each) for each in replies[::-scale]])
            is_rough = is_gpu or "kv_cache_dtype" in arguments
            assert len(gaps) == 40 * count and gaps.mean() < (0.1 if is_rough else 1e-5)
            assert_idle(engine)
            return replies

        return SimpleNamespace(engine=engine, model=tiny.model, whole=whole, roll_out=roll_out)

    return resumed


@pytest.mark.parametrize(
    ("family", "arguments"),
    [
        ("qwen3", {}),
        ("qwen3", {"kv_cache_dtype": "fp8_e4m3"}),
        ("qwen3", {"speculative_algorithm": "NGRAM", "disable_adaptive_speculation": True}),
        ("qwen3", {"speculative_algorithm": "EAGLE", "disable_adaptive_speculation": True}),
        ("qwen3", {"attention_backend": "flashinfer"}),
        ("qwen2", {}),
        ("qwen3.5", {}),
        ("deepseek3", {}),
    ],
    ids=["full", "8-bit", "n-grams", "head", "flashinfer", "windows", "recurrent", "latent"],
)
def test_a_pool_has_memory_for_what_it_holds(resumed, memory, device, family, arguments):
    if "attention_backend" in arguments and device == "cpu":
        pytest.skip("FlashInfer needs a GPU")
    run = resumed(family, **arguments)
    first = memory.mapped()
    assert 0 < first < run.whole / 5
    run.roll_out(12)
    assert first < memory.mapped() < run.whole * 0.7
    with run.engine.handover(run.model):
        pass
    assert memory.mapped() == first
    run.roll_out(2)


def test_a_pool_fills_to_its_end_and_then_evicts(resumed, memory):
    run = resumed("qwen3", max_total_tokens=1024)
    run.roll_out(8)
    assert memory.mapped() == run.whole


def test_the_rollout_goes_on_with_the_pages_that_are_left(resumed, memory, caplog):
    run = resumed("qwen3")
    size, memory.most = state_of(run.engine)["max_total_num_tokens"], run.whole // 16
    assert any(each["meta_info"]["num_retractions"] for each in run.roll_out(8))
    assert "memory was taken since the resume" in caplog.text
    assert size // 32 < state_of(run.engine)["max_total_num_tokens"] <= size // 16
    memory.most = run.whole
    with run.engine.handover(run.model):
        pass
    assert state_of(run.engine)["max_total_num_tokens"] == size
    run.roll_out(8)
    assert memory.mapped() > run.whole // 16


@pytest.mark.parametrize("device", ["cpu"])
def test_a_pool_too_small_for_the_context_fails_the_call(resumed, monkeypatch):
    run = resumed("qwen3", context_length=512)
    with monkeypatch.context() as patch:
        patch.setattr(device_memory, "free_bytes", lambda device: 0)
        with pytest.raises(sidecar.EngineStateError, match="taken since the resume.*0.00 GiB free"):
            run.roll_out(4)
    run.roll_out(4)


def test_large_tensors_are_mapped_in_pieces(resumed, memory, device, monkeypatch):
    monkeypatch.setattr("sidecar.memory.saver.PIECE_BYTES", 2**21 if device == "cuda" else 2**16)
    run = resumed("qwen3", config={"intermediate_size": 8192 if device == "cuda" else 96})
    run.engine.release_memory_occupation()
    memory.most = sum(each.nbytes for each in run.model.parameters()) // 3
    with pytest.raises(sidecar.EngineStateError, match="still released.*OUT_OF_MEMORY"):
        run.engine.resume_memory_occupation(["weights"])
    assert memory.mapped() == 0
    memory.most = run.whole
    run.engine.resume_memory_occupation()
    run.engine.update_weights_from_model(run.model)
    run.roll_out(1)


def test_torchs_deterministic_indexing_stays_within_the_mapped_pages(resumed):
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        resumed("qwen3").roll_out(1)
    finally:
        torch.use_deterministic_algorithms(False)
