"""How much memory the training pass believes that it has, and what it keeps."""

import gc

import peft
import pytest
import torch
import transformers

from sidecar import training
from sidecar.training import checkpointing
from sidecar.training.policy import Policy
from tests.tiny import with_adapter
from tests.training.answers import rollouts


@pytest.mark.parametrize(("share", "expected"), [(1.0, 50 + 8), (0.9, 90 - 140 + 8)])
def test_released_pools_count_neither_as_used_nor_as_free(monkeypatch, share, expected):
    segments = [
        (0, (0, 0), 30, 22),  # the trainer's
        (0, (0, 1), 60, 60),  # of a released engine
        (0, (0, 2), 50, 0),  # of one that was shut down
        (1, (0, 0), 9, 0),
    ]
    fields = "device", "segment_pool_id", "total_size", "active_size"
    answers = {
        "mem_get_info": (50, 100),
        "memory_reserved": 140,
        "memory_allocated": 82,
        "get_per_process_memory_fraction": share,
        "get_allocator_backend": "native",
        "memory_snapshot": [dict(zip(fields, each, strict=True)) for each in segments],
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    assert checkpointing.usable_bytes(torch.device("cuda", 0)) == expected


def test_a_large_head_leaves_less_room_for_layers():
    config = transformers.Qwen3Config(hidden_size=2048, intermediate_size=6144, num_hidden_layers=8)
    with torch.device("meta"):
        policy = Policy(transformers.Qwen3ForCausalLM(config))
    # The logits, the head's gradients and its cast take 2.7 GiB, and a layer 0.4.
    plans = [checkpointing.fitted(policy, 2000, 2, gib * 2**30) for gib in (2, 3, 8)]
    assert plans == [(8, True), (8, False), (0, False)]


def test_no_tensor_waits_for_the_garbage_collector(tiny):
    model = with_adapter(tiny.model, peft.LoraConfig())
    model.enable_input_require_grads()  # as TRL does; nothing then takes the embedding's gradient

    def tensors():
        return {id(each): each for each in gc.get_objects() if type(each) is torch.Tensor}

    gc.disable()
    try:
        before = tensors()
        torch.cat(training.logprobs(model, rollouts(), 1.0)).sum().backward()
        left = tensors().keys() - before.keys()
    finally:
        gc.enable()
    assert left <= {id(each.grad) for each in model.parameters()}


@pytest.mark.gpu
def test_an_engine_gives_its_memory_to_the_pass(start_on_cpu, tiny):
    pytest.importorskip("torch_memory_saver")
    engine = start_on_cpu(tiny, device="cuda", enable_memory_saver=True, max_total_tokens=2**23)
    for give_back in (engine.release_memory_occupation, engine.shutdown):
        give_back()
        device = torch.empty(2**31, dtype=torch.uint8, device="cuda").device  # leaves it cached
        believed = checkpointing.usable_bytes(device)
        torch.cuda.empty_cache()
        assert believed == pytest.approx(torch.cuda.mem_get_info()[0], abs=2**30)
