"""What is particular to DeepSeek's layers. The suite of all families has the rest."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import sidecar
from sidecar.kernels import chip
from sidecar.kv_cache.layout import CacheLayout
from sidecar.kv_cache.storage import page_bytes
from sidecar.models.spec import decoder_spec
from sidecar.models.task import Task
from tests.internals import core_of
from tests.small_steps import in_bf16
from tests.tiny import GREEDY, WIDE_LATENT, Tiny, random_prompt, routes_of, with_adapter


@pytest.fixture
def tiny(tinies):
    return tinies("deepseek3")


def generate(engine, prompt, **options):
    params = GREEDY | {"max_new_tokens": 30}
    return engine.generate(None, params, prompt, return_logprob=True, **options)


def test_a_token_caches_its_latent_and_one_rope_key(cpu_engine):
    spec = decoder_spec(transformers.DeepseekV3Config(), Task("generate"))
    assert page_bytes(CacheLayout(spec.cache_specs, 0), torch.bfloat16) == 16 * 61 * 576 * 2
    slabs = core_of(cpu_engine).call(lambda core: core.executor.runner.decoder.storage.slabs)
    tokens = cpu_engine.get_server_info()["max_total_num_tokens"] + 16  # with the scratch page
    assert sum(each.numel() for each in slabs) == tokens * 2 * (24 + 8)


@pytest.mark.gpu
def test_the_published_sizes_on_a_gpu(start_on_cpu, tinies):
    tiny = tinies("deepseek3", **WIDE_LATENT)
    engine = start_on_cpu(tiny, device="cuda", dtype="bfloat16")
    params = {"n": 9, "max_new_tokens": 40, "ignore_eos": True}
    replies = engine.generate(None, params, random_prompt(150), return_logprob=True)
    assert torch.cat([*map(tiny.gaps, replies)]).median() < 0.02


def test_the_engine_on_interpreted_kernels(start_on_cpu, tiny, interpreted):
    engine = start_on_cpu(tiny, attention_backend="triton")
    params = GREEDY | {"max_new_tokens": 3}
    tiny.assert_greedy(engine.generate(None, params, random_prompt(15), return_logprob=True))


def test_the_routes_are_those_of_transformers(start, tiny):
    engine, theirs = start(tiny, enable_return_routed_experts=True), []
    reply = generate(engine, random_prompt(40), return_routed_experts=True)
    experts = tiny.model.model.layers[1].mlp.experts
    with experts.register_forward_pre_hook(lambda _, inputs: theirs.append(inputs[1])):
        tiny.logits(reply["prompt_ids"] + reply["output_ids"][:-1])
    assert [*map(set, routes_of(reply, choices=3)[:, 1].tolist())] == [
        *map(set, theirs[0].tolist())
    ]


def test_a_trainers_adapter_on_each_projection(start, tiny):
    names = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"]
    adapted = with_adapter(tiny.model, peft.LoraConfig(r=4, target_modules=names))
    (engine := start(tiny)).update_weights_from_model(adapted)
    Tiny(adapted, None).assert_served_by(engine)
    # In 16 bits all but `kv_b_proj`'s stay unmerged.
    (engine := start(tiny, dtype="bfloat16")).update_weights_from_model(narrow := in_bf16(adapted))
    reply = generate(engine, random_prompt(40))
    assert Tiny(narrow, None).gaps(reply).median() < 0.05 < 0.5 < tiny.gaps(reply).median()


def test_quantized_weights(start, tiny):
    reply = generate(start(tiny, torchao_config="int8wo"), random_prompt(50))
    assert 1e-4 < tiny.gaps(reply).median() < 0.05


def test_a_published_checkpoint_has_a_draft_layer_and_names_its_old_code(
    start_on_cpu, tiny, tmp_path
):
    shutil.copytree(tiny.path, tmp_path, dirs_exist_ok=True)
    file, config = tmp_path / "model.safetensors", tmp_path / "config.json"
    save_file(load_file(file) | {"model.layers.2.eh_proj.weight": torch.ones(2, 2)}, file)
    code = {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"}
    config.write_text(json.dumps(json.loads(config.read_text()) | {"auto_map": code}))
    tiny.assert_served_by(start_on_cpu(tmp_path))


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"kv_cache_dtype": "fp8_e4m3"}, "leave kv_cache_dtype out"),
        ({"json_model_override_args": {"n_group": 2}}, "n_group=2 does not suit 9 experts"),
        ({"json_model_override_args": {"num_experts_per_tok": 7}}, "chooses 7 of 6 experts"),
    ],
)
def test_what_is_refused(start_on_cpu, tiny, arguments, reason):
    with pytest.raises(sidecar.ConfigError, match=reason):
        start_on_cpu(tiny, **arguments)


def test_a_card_with_too_little_shared_memory_is_refused(
    start_on_cpu, tiny, monkeypatch, interpreted
):
    monkeypatch.setattr(chip, "of", lambda _: chip.Chip(75, 40, 64))
    with pytest.raises(
        sidecar.ConfigError, match='Ampere or later; pass model_impl="transformers"'
    ):
        start_on_cpu(tiny, attention_backend="triton")
