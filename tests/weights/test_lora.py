"""Several LoRA adapters in one batch, held to PEFT's forward pass."""

import copy
import json
import threading

import pytest
import torch

import sidecar
from tests.tiny import GREEDY, Tiny, assert_idle, state_of
from tests.weights.adapters import CONFIGS, PROMPT, adapted, generate, parts_of

peft = pytest.importorskip("peft")

LONG = GREEDY | {"max_new_tokens": 400}


@pytest.fixture
def lora_engine(start, tiny):
    return start(tiny, enable_lora=True, max_lora_rank=20, max_loras_per_batch=3)


def test_adapters_and_the_base_model_share_a_batch_and_never_kv(lora_engine, tiny, tmp_path):
    policies = {kind: adapted(tiny, kind) for kind in CONFIGS}
    policies["all"].model.save_pretrained(tmp_path)
    assert lora_engine.load_lora_adapter("all", tmp_path).success
    for kind in ("qv", "mixed"):
        result = lora_engine.load_lora_adapter_from_tensors(kind, *parts_of(policies[kind]))
    assert result.loaded_adapters == {"all": str(tmp_path), "qv": "tensors", "mixed": "tensors"}

    names = [*CONFIGS, None] * 2
    for cached in ([0] * 4 + [50] * 4, [48] * 4 + [50] * 4):
        replies = lora_engine.generate(
            None, GREEDY, [PROMPT] * 8, return_logprob=True, lora_path=names
        )
        assert [reply["meta_info"]["cached_tokens"] for reply in replies] == cached
        for name, reply in zip(names, replies, strict=True):
            policies.get(name, tiny).assert_greedy(reply)
    assert len({tuple(reply["output_ids"]) for reply in replies}) == 4
    assert_idle(lora_engine)


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("phi3", ["qkv_proj", "gate_up_proj", "o_proj"]),
        ("gemma3", "all-linear"),
        ("qwen3.5", "all-linear"),
        ("qwen3-moe", ["q_proj", "o_proj"]),
    ],
)
def test_other_families_with_chunks_and_preemption(start, tinies, tmp_path, family, targets):
    policy = adapted(tiny := tinies(family), target_modules=targets, r=24)
    policy.model.save_pretrained(tmp_path)
    engine = start(
        tiny, lora_paths=[f"a={tmp_path}"], max_total_tokens=200, chunked_prefill_size=21
    )
    params = GREEDY | {"max_new_tokens": 110}
    replies = engine.generate(
        None, params, [PROMPT] * 2, return_logprob=True, lora_path=["a", None]
    )
    policy.assert_greedy(replies[0])
    tiny.assert_greedy(replies[1])
    assert any(reply["meta_info"]["num_retractions"] for reply in replies)


@pytest.mark.filterwarnings("ignore:::peft")
def test_each_field_of_the_config_means_what_it_means_to_peft(start_on_cpu, tiny, tmp_path):
    adapted(tiny).model.save_pretrained(tmp_path)  # with tensors for all layers
    saved = json.loads((file := tmp_path / "adapter_config.json").read_text())
    engine = start_on_cpu(tiny, enable_lora=True)
    for changes in [
        {"target_modules": ["q_proj", "mlp.down_proj"]},
        {"target_modules": r"(?!.*\.0\.).*\.(q|up)_proj"},
        {"target_modules": "all-linear", "exclude_modules": ["v_proj"]},
        {"exclude_modules": ".*mlp.*"},
        {"layers_to_transform": 0},
        {"layers_to_transform": [1], "layers_pattern": "layers"},
        {"target_modules": ["model.layers.0.mlp.up_proj", "v_proj"], "layers_to_transform": [1]},
        {"alpha_pattern": {"^model.layers.1.*": 1, "[qk]_proj": 30, "proj": 0}},
        {"alpha_pattern": {"self.attn.v.proj": 40}, "fan_in_fan_out": True},
    ]:
        file.write_text(json.dumps(saved | changes))
        engine.load_lora_adapter("a", tmp_path)
        reference = peft.PeftModel.from_pretrained(copy.deepcopy(tiny.model), tmp_path)
        Tiny(reference, None).assert_greedy(generate(engine, "a"))


def test_a_trainer_syncs_only_its_adapter_and_names_none_for_the_reference(start, tiny):
    engine = start(tiny, enable_lora=True, enable_weights_cpu_backup=True, enable_memory_saver=True)
    policy = adapted(tiny)
    optimizer = torch.optim.Adam([p for p in policy.model.parameters() if p.requires_grad], 0.02)
    for step, version in enumerate(["default", "1", "2"]):
        if step == 1:  # its tensors may also come while the memory is released
            engine.load_lora_adapter_from_tensors("policy", *parts_of(policy))
        engine.resume_memory_occupation()
        if step != 1:
            engine.load_lora_adapter_from_tensors("policy", *parts_of(policy))
        reply = generate(engine, "policy")
        policy.assert_greedy(reply)
        assert (reply["meta_info"]["weight_version"], reply["meta_info"]["cached_tokens"]) == (
            version,
            0,
        )
        ids = PROMPT + reply["output_ids"]
        for judge, name in [(tiny, None), (policy, "policy")]:
            expected = judge.output_logprobs(reply)[range(8), reply["output_ids"]].tolist()
            assert engine.logprobs(ids, 50, lora_path=name) == pytest.approx(expected, abs=1e-4)
        engine.release_memory_occupation()
        policy.model(torch.tensor([ids]), labels=torch.tensor([ids])).loss.backward()
        optimizer.step()


def test_adapters_outlive_an_update_of_the_base_model(lora_engine, tiny):
    lora_engine.load_lora_adapter_from_tensors("a", *parts_of(adapted(tiny)), weight_version="7")
    assert generate(lora_engine, "a")["meta_info"]["weight_version"] == "7"
    with lora_engine.handover((trained := tiny.trained()).model):
        pass
    adapted(trained).assert_greedy(generate(lora_engine, "a"))


def test_a_freed_slot_keeps_nothing_of_its_last_adapter(lora_engine, tiny):
    for name in "abc":
        lora_engine.load_lora_adapter_from_tensors(name, *parts_of(adapted(tiny)))
    generate(lora_engine, "b")
    with pytest.raises(sidecar.WeightUpdateError, match="max_loras_per_batch"):
        lora_engine.load_lora_adapter_from_tensors("d", *parts_of(adapted(tiny)))
    assert [*lora_engine.unload_lora_adapter("b").loaded_adapters] == ["a", "c"]
    with pytest.raises(sidecar.RequestError, match="no LoRA adapter is loaded as 'b'"):
        generate(lora_engine, "b")
    with pytest.raises(sidecar.WeightUpdateError, match="no LoRA adapter is loaded as 'b'"):
        lora_engine.unload_lora_adapter("b")
    lora_engine.load_lora_adapter_from_tensors("b", *parts_of(policy := adapted(tiny, "qv")))
    policy.assert_greedy(generate(lora_engine, "b"))


def test_a_replacement_waits_for_the_requests_that_run(lora_engine, tiny):
    lora_engine.load_lora_adapter_from_tensors("a", *parts_of(old := adapted(tiny)))
    stream = generate(lora_engine, "a", LONG, stream=True)
    next(stream)
    lora_engine.load_lora_adapter_from_tensors("a", *parts_of(new := adapted(tiny, "qv")))
    old.assert_logprobs([*stream][-1])
    new.assert_greedy(generate(lora_engine, "a"))


def test_unloading_aborts_the_paused_requests_of_that_adapter_alone(lora_engine, tiny):
    lora_engine.load_lora_adapter_from_tensors("a", *parts_of(adapted(tiny)))
    lora_engine.pause_generation("in_place")
    replies = []

    def ask():
        replies.extend(lora_engine.generate(None, GREEDY, [PROMPT] * 2, lora_path=["a", None]))

    (caller := threading.Thread(target=ask)).start()
    while state_of(lora_engine)["num_waiting_reqs"] < 2:
        assert caller.is_alive()
    lora_engine.unload_lora_adapter("a")
    lora_engine.continue_generation()
    caller.join()
    assert [each["meta_info"]["finish_reason"]["type"] for each in replies] == ["abort", "length"]


Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    ("tensor_changes", "config_changes", "cause"),
    [
        ({f"{Q}.lora_B.weight": None}, {}, "q_proj has only lora_A"),
        (
            {f"{Q}.lora_A.weight": None, f"{Q}.lora_B.weight": None},
            {},
            "lacks the factors of .*0.self_attn.q_proj",
        ),
        ({f"{Q}.lora_B.weight": torch.ones(65, 3)}, {}, r"shape \[64, 64\].*\[65, 3\]"),
        ({f"{Q}.lora_B.weight": torch.full((64, 3), torch.nan)}, {}, "NaN"),
        ({f"{Q}.lora_A.other.weight": torch.ones(3, 64)}, {}, "two lora_A"),
        ({f"{Q}.lora_magnitude_vector": torch.ones(64)}, {}, "is no lora_A or lora_B"),
        (
            {
                "lm_head.lora_A.weight": torch.ones(3, 64),
                "lm_head.lora_B.weight": torch.ones(264, 3),
            },
            {"target_modules": ["q_proj", "v_proj", "lm_head"]},
            "lm_head.weight takes no adapter",
        ),
        ({"nowhere.lora_A.weight": torch.ones(3, 64)}, {}, "no layer nowhere"),
        ({}, {"r": 4}, "r is 4"),
        ({}, {"lora_alpha": None}, "lora_alpha"),
        ({}, {"use_dora": True}, "use_dora"),
        ({}, {"bias": "all"}, "bias='all'"),
        ({}, {"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({}, {"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({}, {"use_rslora": "false"}, "use_rslora"),
        ({}, {"r": 3.5}, r"\$.r"),
        ({}, {"layers_to_transform": "1"}, "layers_to_transform"),
        ({}, {"target_modules": None}, "target_modules"),
        ({}, {"target_modules": "q_proj"}, "no tensors for its target_modules"),
        ({}, {"target_modules": "("}, "target_modules has a bad regular expression: missing"),
        ({}, {"target_modules": ".*", "layers_to_transform": [0]}, "PEFT refuses"),
        ({}, {"exclude_modules": "(.*)*x"}, "exclude_modules .* more than a second"),
        ({}, {"alpha_pattern": {"(.*)*x": 2}}, "alpha_pattern .* more than a second"),
        ({}, {"layers_pattern": "(.*)*x", "layers_to_transform": [0]}, "layers_pattern"),
        ({}, {"target_modules": ["o_proj", "q_proj"], "layers_to_transform": 1}, "lacks.*1.*o_p"),
        ({}, {"peft_type": "IA3"}, "only LoRA"),
    ],
)
def test_a_bad_adapter_leaves_the_old_one(
    start_on_cpu, tiny, tensor_changes, config_changes, cause
):
    engine = start_on_cpu(tiny, enable_lora=True)
    engine.load_lora_adapter_from_tensors("a", *parts_of(old := adapted(tiny)))
    tensors, config = parts_of(adapted(tiny, "qv"))
    tensors = {name: each for name, each in (tensors | tensor_changes).items() if each is not None}
    with pytest.raises(sidecar.WeightUpdateError, match=f"{cause}.*unchanged"):
        engine.load_lora_adapter_from_tensors("a", tensors, config | config_changes)
    old.assert_greedy(generate(engine, "a"))


def test_the_limits_of_the_engine_are_named(start_on_cpu, cpu_engine, tiny, tmp_path):
    parts = parts_of(adapted(tiny))
    with pytest.raises(sidecar.WeightUpdateError, match="enable_lora=True"):
        cpu_engine.load_lora_adapter_from_tensors("a", *copy.deepcopy(parts))
    with pytest.raises(sidecar.RequestError, match="enable_lora=True"):
        generate(cpu_engine, "a")
    with pytest.raises(sidecar.RequestError, match="lora_path must be the name"):
        generate(cpu_engine, "")
    engine = start_on_cpu(tiny, enable_lora=True, max_lora_rank=4, lora_target_modules=["q_proj"])
    with pytest.raises(sidecar.WeightUpdateError, match="rank 8, and max_lora_rank is 4"):
        engine.load_lora_adapter_from_tensors("a", *parts)
    with pytest.raises(sidecar.WeightUpdateError, match="lora_target_modules"):
        engine.load_lora_adapter_from_tensors("a", *parts_of(adapted(tiny, r=4)))
    with pytest.raises(sidecar.WeightUpdateError, match="has no adapter_config.json"):
        engine.load_lora_adapter("a", tmp_path)
    engine.load_lora_adapter_from_tensors("a", *parts_of(policy := adapted(tiny, "qv")))
    policy.assert_greedy(generate(engine, "a"))


def test_unloading_and_loading_again_raises_the_version_as_replacing_does(lora_engine, tiny):
    versions = set()
    for kind in ("all", "qv"):
        lora_engine.load_lora_adapter_from_tensors("a", *parts_of(adapted(tiny, kind)))
        versions.add(generate(lora_engine, "a")["meta_info"]["weight_version"])
        lora_engine.unload_lora_adapter("a")
    assert len(versions) == 2
