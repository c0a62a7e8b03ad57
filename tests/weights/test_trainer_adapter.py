"""A 16-bit trainer's LoRA adapter is served unmerged, and behaves as a part of the weights."""

import copy

import peft
import pytest
import torch

import sidecar
from tests.small_steps import in_bf16
from tests.tiny import GREEDY, Tiny, random_prompt, with_adapter

PROMPT = random_prompt(40)
QUERIES = "model.layers.0.self_attn.q_proj.weight"


def adapted(tiny, targets=("q_proj", "down_proj"), r=4, **more):
    config = peft.LoraConfig(r=r, lora_alpha=3 * r, target_modules=[*targets])
    return with_adapter(in_bf16(copy.deepcopy(tiny.model)), config, **more)


def assert_follows(engine, model, other):
    """Within bf16's noise of `model`, which `other` is far outside of."""
    reply = engine.generate(None, {"max_new_tokens": 24}, PROMPT, return_logprob=True)
    near, far = (Tiny(each, None).gaps(reply).mean() for each in (model, other))
    assert near < 0.05 and far > 0.15, (near, far)


@pytest.mark.parametrize("arguments", [{}, {"enable_memory_saver": True}, {"enable_lora": True}])
def test_adapters_of_any_shape_come_and_go_with_the_weights(start, tiny, arguments):
    engine, first = start(tiny, dtype="bfloat16", **arguments), adapted(tiny)
    wider = adapted(tiny, ["v_proj", "up_proj", "lm_head"], r=20)
    second = peft.LoraConfig(r=2, target_modules=["q_proj", "o_proj"])
    both = adapted(tiny, second=second)
    both.base_model.set_adapter(["default", "second"])

    engine.update_weights_from_model(first)
    assert_follows(engine, first, tiny.model)
    assert (
        engine.get_weights_by_name(QUERIES) == tiny.model.get_parameter(QUERIES).bfloat16().tolist()
    )
    assert engine.get_server_info()["internal_states"][0]["lora_adapters"] == {}
    for model, previous in [(wider, first), (both, wider)]:
        assert QUERIES in engine.verify_weights(model)
        with engine.handover(model):
            pass
        assert engine.verify_weights(model) == []
        assert_follows(engine, model, previous)
    with both.disable_adapter():
        assert QUERIES in engine.verify_weights(both)
        engine.update_weights_from_model(both)
    assert_follows(engine, tiny.model, both)


def test_bare_tensors_never_get_a_stale_adapter(start, tiny):
    engine, model = start(tiny, dtype="bfloat16", enable_weights_cpu_backup=True), adapted(tiny)
    tensors = {name: each.bfloat16() for name, each in tiny.model.state_dict().items()}
    engine.update_weights_from_model(model)
    engine.release_memory_occupation()
    engine.resume_memory_occupation()
    assert_follows(engine, model, tiny.model)
    engine.update_weights_from_tensor({"lm_head.weight": tensors["lm_head.weight"]}, partial=True)
    assert_follows(engine, model, tiny.model)

    engine.update_weights_from_tensor({QUERIES: tensors.pop(QUERIES)}, partial=True)
    with pytest.raises(sidecar.EngineStateError, match="3 of 21.*down_proj"):
        engine.generate(None, GREEDY, PROMPT)
    engine.update_weights_from_tensor(tensors)
    assert_follows(engine, tiny.model, model)


def test_a_bad_adapter_changes_nothing(start, tiny):
    engine, model, bad = start(tiny, dtype="bfloat16"), adapted(tiny), adapted(tiny, r=32)
    engine.update_weights_from_model(model)
    next(each for name, each in bad.named_parameters() if "lora_B" in name).data[0] = torch.nan
    with pytest.raises(sidecar.WeightUpdateError, match="NaN.*q_proj.*unchanged"):
        engine.update_weights_from_model(bad)
    assert engine.verify_weights(model) == []
    assert_follows(engine, model, tiny.model)
    with pytest.raises(sidecar.RequestError, match="enable_lora"):
        engine.generate(None, GREEDY, PROMPT, lora_path="policy")


@pytest.mark.parametrize(
    ("mode", "released"), [("in_place", None), ("retract", None), ("in_place", "cuda_graph")]
)
def test_paused_requests_go_on_with_the_adapter(start, tiny, mode, released):
    engine, model = start(tiny, dtype="bfloat16"), adapted(tiny)
    params = {"max_new_tokens": 400, "ignore_eos": True}
    stream = engine.generate(None, params, PROMPT, return_logprob=True, stream=True)
    next(stream)
    engine.pause_generation(mode)
    engine.update_weights_from_model(model)
    if released:  # the resume then makes the runner anew, and the KV pool with it
        engine.release_memory_occupation([released])
        engine.resume_memory_occupation()
    engine.continue_generation()
    *_, reply = stream
    later = slice(reply["meta_info"]["weight_versions"][1]["start"], None)
    assert (
        Tiny(model, None).gaps(reply)[later].mean() < 0.05 < 0.15 < tiny.gaps(reply)[later].mean()
    )
