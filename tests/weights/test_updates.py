"""After an update the engine computes what the trainer's model would, or it has said why not."""

import copy
import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from safetensors.torch import save

import sidecar
from tests.internals import core_of
from tests.tiny import EOS, GREEDY, assert_idle, random_prompt
from tests.weights.senders import flattened

PROMPT = random_prompt(70)
EMBEDDING, NORM, HEAD = "model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"


def generate(engine, **options):
    return engine.generate(None, GREEDY, PROMPT, return_logprob=True, **options)


def tensors_of(tiny):
    return dict(tiny.model.named_parameters())


@pytest.mark.parametrize("family", ["llama-biased", "qwen3-tied", "qwen2-moe", "gpt2"])
def test_an_update_takes_effect_and_old_kv_is_never_hit(start, tinies, family):
    tiny = tinies(family)
    engine = start(tiny)
    generate(engine)
    forms = [torch.nn.Module.named_parameters, torch.nn.Module.state_dict]
    for version, form in enumerate(forms, 1):
        trained = tiny.trained(version)
        is_ok, message = engine.update_weights_from_tensor(form(trained.model), flush_cache=False)
        assert is_ok and f"version {version}" in message
        reply = generate(engine)
        trained.assert_greedy(reply)
        assert tiny.gaps(reply).max() > 0.01
        assert reply["meta_info"]["cached_tokens"] == 0
        assert reply["meta_info"]["weight_version"] == str(version)


def test_a_buffer_that_the_trainer_steers_must_come_too(start_on_cpu, tinies):
    tiny = tinies("deepseek3")
    engine = start_on_cpu(tiny)
    engine.update_weights_from_tensor(tiny.model.named_parameters())
    with pytest.raises(sidecar.EngineStateError, match="e_score_correction_bias"):
        generate(engine)


def test_fused_projections_and_wrapper_prefixes_are_mapped(cpu_engine, tiny):
    trained = tiny.trained()
    tensors = tensors_of(trained)
    for layer in ("model.layers.0", "model.layers.1"):
        for block, fused, parts in [
            ("self_attn", "qkv", "qkv"),
            ("mlp", "gate_up", ["gate", "up"]),
        ]:
            pieces = [tensors.pop(f"{layer}.{block}.{part}_proj.weight") for part in parts]
            tensors[f"{layer}.{block}.{fused}_proj.weight"] = torch.cat(pieces)
    cpu_engine.update_weights_from_tensor({f"_orig_mod.module.{n}": t for n, t in tensors.items()})
    trained.assert_served_by(cpu_engine)


def test_buckets_in_any_order_dtype_and_stride_are_one_version(engine, tiny):
    trained = tiny.trained()
    items = [
        (n, t.double() if t.ndim == 1 else t.T.contiguous().T)
        for n, t in tensors_of(trained).items()
    ]
    for bucket in (items[1::2], items[::2][::-1]):
        engine.update_weights_from_tensor(bucket)
    reply = generate(engine)
    trained.assert_greedy(reply)
    assert reply["meta_info"]["weight_version"] == "1"


@pytest.mark.in_process
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_list_is_written_at_once_with_the_bits_of_one_at_a_time(start, tinies, device, dtype):
    tiny = tinies("qwen3-tied")
    engine = start(tiny, dtype=dtype, trainer_dtype="float32")
    forms = [lambda x: x, lambda x: x.t().contiguous().t(), torch.Tensor.half, torch.Tensor.double,
             torch.Tensor.bfloat16, torch.Tensor.cpu]  # fmt: skip
    model, tensors = tiny.trained().model.to(device), {}
    for index, (name, each) in enumerate(model.named_parameters()):
        tensors[name] = forms[index % len(forms)](each.data)

    def after(given):
        engine.update_weights_from_disk(tiny.path)
        engine.update_weights_from_tensor(given)
        return [engine.get_weights_by_name(name, 300) for name in tensors]

    assert after(tensors) == after(iter(tensors.items()))
    for value in (torch.nan, torch.inf, -torch.inf):
        bad = tensors[EMBEDDING].clone()
        bad[-1, -1] = value
        with pytest.raises(sidecar.WeightUpdateError, match=f"infinity.* in {EMBEDDING}. .*unch"):
            engine.update_weights_from_tensor(tensors | {EMBEDDING: bad})


def test_an_iterator_may_reuse_its_buffer(engine, tiny):
    trained, buffer = tiny.trained(), torch.empty(20_000)
    engine.update_weights_from_tensor(
        (name, buffer[: tensor.numel()].view_as(tensor).copy_(tensor.data))
        for name, tensor in tensors_of(trained).items()
    )
    trained.assert_served_by(engine)


BAD_ITEMS = [
    ((EMBEDDING, torch.zeros(272, 64)), r"embed_tokens.*\[272, 64\].*\[264, 64\]"),
    ((EMBEDDING, torch.zeros(256, 64)), r"embed_tokens.*\[256, 64\].*\[264, 64\]"),
    ((EMBEDDING, torch.zeros(0)), "gather it first"),
    ((EMBEDDING, torch.zeros(264, 64, dtype=torch.int8)), "dtype torch.int8"),
    ((EMBEDDING, torch.zeros(264, 64, device="meta")), "holds no dense data"),
    ((EMBEDDING, torch.zeros(264, 64).index_fill(1, torch.tensor(9), torch.nan)), "NaN.*embed"),
    ((EMBEDDING, torch.full((264, 64), -1e5)), "too large for torch.float16.*embed"),
    ((EMBEDDING, [1.0]), "is a list, not a tensor"),
    (("model.embed_token.weight", torch.zeros(1)), "unknown.*did you mean 'model.embed_tokens"),
    (("model.layers.0.self_attn.q_proj.lora_A.default.weight", torch.zeros(1)), "LoRA"),
    ((NORM, torch.zeros(64)), "comes twice"),
    (torch.zeros(2), "pair"),
]


def test_a_bad_list_changes_nothing(start, tiny, device):
    engine = start(tiny, dtype="float16", disable_radix_cache=True)
    before = generate(engine)["meta_info"]
    for item, cause in BAD_ITEMS:
        if isinstance(item[1], torch.Tensor) and item[1].ndim and not item[1].is_meta:
            item = (item[0], item[1].to(device))
        with pytest.raises(sidecar.WeightUpdateError, match=f"{cause}.*unchanged"):
            engine.update_weights_from_tensor([(NORM, torch.zeros(64)), item])
    for nothing in ([], iter([]), None, torch.zeros(2)):
        with pytest.raises(sidecar.WeightUpdateError):
            engine.update_weights_from_tensor(nothing)
    after = generate(engine)["meta_info"]
    assert after["output_token_logprobs"] == before["output_token_logprobs"]
    assert after["weight_version"] == "default"


@pytest.mark.in_process
def test_a_bad_iterator_is_drained_and_leaves_the_weights_incomplete(cpu_engine, tiny):
    trained = tiny.trained()
    items = list(tensors_of(trained).items())
    iterator = iter([*items[:3], ("unknown", torch.zeros(1)), *items[3:]])
    with pytest.raises(sidecar.WeightUpdateError, match="unknown.*incomplete"):
        cpu_engine.update_weights_from_tensor(iterator)
    assert list(iterator) == []
    with pytest.raises(sidecar.EngineStateError, match=f"incomplete.*{items[3][0]}"):
        generate(cpu_engine)
    cpu_engine.update_weights_from_tensor(items[3:])
    trained.assert_served_by(cpu_engine)


@pytest.mark.in_process
def test_an_iterator_that_raises_keeps_its_own_error(cpu_engine):
    def tensors():
        yield NORM, torch.ones(64)
        generate(cpu_engine)

    with pytest.raises(sidecar.EngineStateError, match="within one of its weight updates"):
        cpu_engine.update_weights_from_tensor(tensors())
    with pytest.raises(sidecar.EngineStateError, match="incomplete"):
        generate(cpu_engine)


def test_a_round_that_leaves_tensors_out_is_refused_unless_it_is_partial(cpu_engine, tiny):
    trained = tiny.trained()
    tensors = tensors_of(trained)
    norm = tensors.pop(NORM)
    for _ in range(2):
        cpu_engine.update_weights_from_tensor(tensors)
        for call in (generate, generate, lambda engine: engine.logprobs(PROMPT)):
            with pytest.raises(sidecar.EngineStateError, match=f"left out 1 of 21.*{NORM}"):
                call(cpu_engine)
        cpu_engine.update_weights_from_tensor({NORM: norm})
        trained.assert_served_by(cpu_engine)

    cpu_engine.update_weights_from_tensor(tensors)
    cpu_engine.update_weights_from_tensor(tensors, partial=True, weight_version="step-7")
    assert generate(cpu_engine)["meta_info"]["weight_version"] == "step-7"
    cpu_engine.update_weights_from_tensor({EMBEDDING: tensors.pop(EMBEDDING)}, partial=True)
    cpu_engine.update_weights_from_tensor(tensors)
    with pytest.raises(sidecar.EngineStateError, match="left out 1 of 21"):
        generate(cpu_engine)


def test_neither_a_pause_nor_a_later_bracket_hides_a_gap(cpu_engine, tiny):
    trained = tiny.trained()
    items = list(tensors_of(trained).items())
    cpu_engine.pause_generation("retract")
    waiting = generate(cpu_engine, stream=True)
    cpu_engine.update_weights_from_tensor(items[1:])
    with pytest.raises(sidecar.EngineStateError, match=f"left out 1 of 21.*{EMBEDDING}"):
        cpu_engine.continue_generation()
    cpu_engine.begin_weight_update()
    cpu_engine.update_weights_from_tensor(items[-1:], partial=True)
    with pytest.raises(sidecar.WeightUpdateError, match=f"left out 20 of 21.*{EMBEDDING}"):
        cpu_engine.end_weight_update()
    cpu_engine.update_weights_from_tensor(items[:-1])
    cpu_engine.end_weight_update()
    cpu_engine.continue_generation()
    trained.assert_greedy(list(waiting)[-1])


@pytest.mark.parametrize("form", [list, iter])
def test_a_tied_head_must_equal_its_embedding(start_on_cpu, tinies, form):
    tiny = tinies("qwen3-tied")
    engine = start_on_cpu(tiny)
    for seed in (1, 2):  # two whole updates in one round
        copies = {n: t.clone() for n, t in tiny.trained(seed).model.state_dict().items()}
        engine.update_weights_from_tensor(form(copies.items()))
    tiny.trained(2).assert_served_by(engine)
    copies["lm_head.weight"] += 1
    with pytest.raises(sidecar.WeightUpdateError, match="differ, but the model's config ties"):
        engine.update_weights_from_tensor(form(copies.items()))
    with pytest.raises(sidecar.WeightUpdateError, match="config ties"):
        for item in copies.items():
            engine.update_weights_from_tensor(form([item]))


@pytest.mark.in_process
def test_an_iterator_that_fails_at_its_end_leaves_nothing_to_generate_from(cpu_engine, tiny):
    items = iter([*tensors_of(tiny).items(), ("unknown", torch.ones(1))])
    with pytest.raises(sidecar.WeightUpdateError, match="incomplete: 21 of 21"):
        cpu_engine.update_weights_from_tensor(items)
    with pytest.raises(sidecar.EngineStateError, match="incomplete"):
        generate(cpu_engine)


@pytest.mark.in_process
def test_a_tensor_whose_write_never_began_does_not_count_as_sent(cpu_engine, tiny, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    trained = tiny.trained()
    first, *rest = tensors_of(trained).items()
    manager = core_of(cpu_engine).call(lambda core: core.weight_manager)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(manager, "forget_kv", interrupt)
        cpu_engine.update_weights_from_tensor([first, *rest])
    cpu_engine.update_weights_from_tensor(rest)
    with pytest.raises(sidecar.EngineStateError, match=f"1 of 21 .*{first[0]}"):
        generate(cpu_engine)
    cpu_engine.update_weights_from_tensor([first])
    trained.assert_served_by(cpu_engine)


@pytest.mark.parametrize("form", [list, iter])
def test_a_call_with_both_tied_names_replaces_an_unfinished_sync(start_on_cpu, tinies, form):
    tiny = tinies("qwen3-tied")
    engine, trained = start_on_cpu(tiny), tiny.trained()
    engine.update_weights_from_tensor({EMBEDDING: tensors_of(tiny)[EMBEDDING]})
    engine.update_weights_from_tensor(form(sorted(trained.model.state_dict().items())))
    trained.assert_served_by(engine)


def test_an_iterator_is_drained_when_the_engine_is_released(cpu_engine, tiny):
    cpu_engine.release_memory_occupation()
    items = tiny.model.named_parameters()
    with pytest.raises(sidecar.EngineStateError, match="released"):
        cpu_engine.update_weights_from_tensor(items)
    assert list(items) == []


def test_an_update_waits_for_earlier_requests_and_is_not_starved(start, tiny):
    engine, trained = start(tiny, max_running_requests=2), tiny.trained()
    params, items = GREEDY | {"max_new_tokens": 30}, list(tensors_of(trained).items())
    prompts = [random_prompt(20, seed) for seed in range(6)]
    stream = engine.generate(None, params, prompts, return_logprob=True, stream=True)
    for bucket in (items[:5], items[5:]):
        engine.update_weights_from_tensor(bucket)
        assert_idle(engine)  # so nothing is left to run between the buckets
    for chunk in stream:
        tiny.assert_greedy(chunk)

    models, is_done = {"1": trained, "2": tiny}, threading.Event()

    def keep_asking():
        replies = []
        while not is_done.is_set():
            replies.append(generate(engine))
        return replies

    with ThreadPoolExecutor(3) as threads:
        askers = [threads.submit(keep_asking) for _ in range(3)]
        generate(engine)
        engine.update_weights_from_tensor(tensors_of(tiny))
        is_done.set()
    for reply in (reply for asker in askers for reply in asker.result()):
        (span,) = reply["meta_info"]["weight_versions"]
        models[span["version"]].assert_greedy(reply)


def test_a_second_sync_before_any_forward_pass_stands_on_its_own(start_on_cpu, tinies):
    tiny = tinies("qwen3-tied")
    engine, first, second = start_on_cpu(tiny), tiny.trained(1), tiny.trained(2)
    for form in (list, iter):
        engine.update_weights_from_tensor(tensors_of(first))
        engine.update_weights_from_tensor(form(sorted(second.model.state_dict().items())))
        second.assert_served_by(engine)

    engine.update_weights_from_tensor(tensors_of(first), weight_version="first")
    engine.update_weights_from_tensor(list(tensors_of(second).items())[:5])
    with pytest.raises(sidecar.EngineStateError, match=r"version \d+ left out 19 of 24"):
        generate(engine)

    engine.update_weights_from_tensor(tensors_of(first))
    engine.update_weights_from_tensor({"lm_head.weight": first.model.lm_head.weight})
    engine.update_weights_from_tensor(tensors_of(first))
    with pytest.raises(sidecar.WeightUpdateError, match="config ties"):
        engine.update_weights_from_tensor({"lm_head.weight": second.model.lm_head.weight})
    first.assert_served_by(engine)


@pytest.mark.in_process
def test_random_syncs_of_a_tied_model_are_served_exactly_or_refused(start_on_cpu, tinies):
    tiny, rng = tinies("qwen3-tied"), random.Random(0)
    engine, models = start_on_cpu(tiny), [tiny.trained(seed).model for seed in range(3)]
    for _ in range(100):
        model, tied = rng.choice(models), rng.sample([EMBEDDING, HEAD], rng.choice([1, 2]))
        tensors = model.state_dict()
        items = [(name, each) for name, each in tensors.items() if name not in (EMBEDDING, HEAD)]
        differs = len(tied) == 2 and rng.random() < 0.4
        for name, change in zip(tied, [0, differs], strict=False):
            items.insert(rng.choice([0, 1, 9, 99]), (name, tensors[name] + change))
        # After a whole sync, a first call with a tied tensor alone could be the end of that one.
        ends = sorted({*rng.sample([2, 3, 10, len(items) - 1], rng.randrange(4)), len(items)})
        calls = [items[start:end] for start, end in zip([0, *ends], ends, strict=False)]
        refused = pytest.raises(sidecar.WeightUpdateError, match="config ties")
        with refused if differs else nullcontext():
            for call in calls:
                engine.update_weights_from_tensor(rng.choice([list, iter])(call))
        if differs:
            engine.update_weights_from_model(model)
        assert engine.verify_weights(model) == []
        if rng.random() < 0.3:
            engine.generate(None, {"max_new_tokens": 1}, [1])


def test_numbered_versions_never_repeat_a_label(cpu_engine, tiny):
    versions = []
    for label in ("2", None, None):
        cpu_engine.update_weights_from_tensor(tensors_of(tiny), weight_version=label)
        versions.append(generate(cpu_engine)["meta_info"]["weight_version"])
    assert versions == ["2", "3", "4"]


def test_tensors_are_cast_by_value_and_the_trainers_stay_as_they_are(start, tiny):
    engine, tensors = start(tiny, trainer_dtype="bfloat16"), tensors_of(tiny.trained())
    mixed = {name: t.data.bfloat16() if t.ndim == 1 else t.data for name, t in tensors.items()}
    copies = {name: tensor.clone() for name, tensor in mixed.items()}
    engine.update_weights_from_tensor(mixed)
    for name, tensor in mixed.items():
        assert torch.equal(tensor, copies[name])
        assert engine.get_weights_by_name(name, 3) == tensor[:3].bfloat16().tolist()
    assert engine.get_weights_by_name("model.nothing") is None


def test_a_flattened_bucket_with_mixed_dtypes(engine, tiny):
    trained = tiny.trained()
    tensors = {"model.rotary_emb.inv_freq": torch.ones(3).half()}  # it misaligns the rest
    tensors |= {n: t.double() if t.ndim == 1 else t for n, t in tensors_of(trained).items()}
    bucket = flattened(tensors)
    engine.update_weights_from_tensor([bucket], "flattened_bucket")
    assert engine.update_weights_from_tensor(bucket | {"metadata": []}, "flattened_bucket")[0]
    trained.assert_served_by(engine)

    bucket = flattened(tensors_of(tiny))
    cut = bucket | {"flattened_tensor": bucket["flattened_tensor"][:-4]}
    for bad, cause in [(cut, "lm_head"), (["gAS="], "never unpickled"), ({}, "flattened_tensor")]:
        with pytest.raises(sidecar.WeightUpdateError, match=f"{cause}.*unchanged"):
            engine.update_weights_from_tensor(bad, "flattened_bucket")
    trained.assert_served_by(engine)


def test_nothing_generates_within_begin_and_end_and_a_gap_is_an_error(engine, tiny):
    trained = tiny.trained()
    items = list(tensors_of(trained).items())
    with pytest.raises(sidecar.EngineStateError, match="no weight update is open"):
        engine.end_weight_update()
    assert engine.begin_weight_update()[0]
    with pytest.raises(sidecar.EngineStateError, match="open already"):
        engine.begin_weight_update()
    engine.update_weights_from_tensor(items[:-1])
    waiting = generate(engine, stream=True)
    with pytest.raises(sidecar.WeightUpdateError, match=f"left out 1 of 21.*{items[-1][0]}"):
        engine.end_weight_update()
    with pytest.raises(sidecar.EngineStateError, match=r"until end_weight_update\(\)"):
        generate(engine)
    engine.update_weights_from_tensor(items[-1:])
    assert engine.end_weight_update() == (True, "weight version 1 is complete")
    trained.assert_greedy(list(waiting)[-1])

    engine.begin_weight_update()
    engine.update_weights_from_tensor(items[:1])
    engine.end_weight_update(partial=True)
    trained.assert_served_by(engine)


def test_an_update_from_disk_is_checked_whole(engine, tiny, tmp_path):
    trained = tiny.trained()
    trained.model.save_pretrained(tmp_path / "good", max_shard_size="100KB")
    assert engine.update_weights_from_disk(tmp_path / "good")[::2] == (True, 0)
    assert engine.get_server_info()["model_path"] == str(tmp_path / "good")

    tensors = tiny.model.state_dict()
    for cause, changed, config in [
        ("NaN.*model.norm", tensors | {NORM: torch.full((64,), torch.nan)}, {}),
        (f"missing: {NORM}", {n: t for n, t in tensors.items() if n != NORM}, {}),
        ("rms_norm_eps=0.1", tensors, {"rms_norm_eps": 0.1}),
        ("cannot read", None, {}),
    ]:
        (tmp_path / "config.json").write_text(json.dumps(tiny.model.config.to_dict() | config))
        (tmp_path / "model.safetensors").write_bytes(save(changed) if changed else b"cut short")
        with pytest.raises(sidecar.WeightUpdateError, match=f"{cause}.*unchanged"):
            engine.update_weights_from_disk(tmp_path)
    with pytest.raises(sidecar.WeightUpdateError, match="model_path must be"):
        engine.update_weights_from_disk(None)
    trained.assert_served_by(engine)


def test_the_eos_ids_of_a_checkpoint_count(cpu_engine, tiny, tmp_path):
    params = GREEDY | {"ignore_eos": False}
    output = generate(cpu_engine)["output_ids"]
    model = copy.deepcopy(tiny.model)
    model.generation_config.eos_token_id = [EOS, output[3]]
    model.save_pretrained(tmp_path)
    cpu_engine.pause_generation("in_place")
    waiting = cpu_engine.generate(None, params, PROMPT, stream=True)
    cpu_engine.update_weights_from_disk(tmp_path)
    cpu_engine.continue_generation()
    for reply in (list(waiting)[-1], cpu_engine.generate(None, params, PROMPT)):
        assert reply["output_ids"] == output[: output.index(output[3]) + 1]
        assert reply["meta_info"]["finish_reason"] == {"type": "stop", "matched": output[3]}
    assert generate(cpu_engine)["output_ids"] == output
    longer = cpu_engine.generate(None, params | {"min_new_tokens": 8}, PROMPT)["output_ids"]
    assert len(longer) == 8 and output[3] not in longer
