"""Arguments and checkpoints: each takes effect or is refused by name."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import sidecar
from tests.tiny import GREEDY, YARN, state_of


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny.path, tmp_path / "model")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"mem_fraction": 0.5}, "'mem_fraction'; did you mean 'mem_fraction_static'"),
        ({"quantization": "awq"}, "quantization='awq': use one of 'fp8', 'w8a8_int8'"),
        ({"tp_size": 0}, "tp_size=0"),
        ({"tp_size": 3}, "tp_size=3 must divide the model's 4 query heads"),
        ({"tp_size": 2, "nnodes": 2}, "nnodes needs dist_init_addr"),
        ({"tp_size": 2, "nnodes": 2, "dist_init_addr": "127.0.0.1:1"}, "set SIDECAR_DIST_KEY"),
        ({"nnodes": 2}, "nnodes must divide tp_size"),
        ({"gather_prompts": True}, "needs a process_group"),
        ({"process_group": -100}, "with this rank in it"),
        ({"dtype": "int8"}, "dtype='int8'"),
        ({"device": "tpu"}, "device='tpu'"),
        ({"device": "cuda:99"}, "GPU"),
        ({"base_gpu_id": 1}, "does not go with device='cpu'"),
        ({"load_format": "npcache"}, "load_format='npcache'"),
        ({"context_length": 513}, "513 exceeds the model's 512"),
        ({"chunked_prefill_size": 0}, "chunked_prefill_size must be positive"),
        ({"max_total_tokens": 3}, "max_total_tokens=3"),
        ({"mem_fraction_static": 1.5}, "mem_fraction_static=1.5"),
        ({"attention_backend": "flashinfer"}, "needs a GPU"),
        ({"disable_radix_cache": "no"}, "disable_radix_cache='no'"),
    ],
)
def test_bad_arguments(start_on_cpu, tiny, arguments, cause):
    with pytest.raises(sidecar.ConfigError, match=cause):
        start_on_cpu(tiny, **arguments)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "lama"}, "no model type 'lama'; did you mean 'llama'"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quant_method='hqq'"),
        ({"architectures": ["LlamaForTokenClassification"]}, "LlamaForTokenClassification"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "own model code"),
        ({"auto_map": "own.Model"}, "auto_map"),
        ({"is_causal": "false"}, "is_causal"),
        ({"attention_bias": "false"}, "attention_bias"),
        ({"eos_token_id": "257"}, "eos_token_id"),
        ({"rope_parameters": YARN | {"truncate": "false"}}, "truncate"),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": "1e4"}}, "rope_theta"),
        ({"transformers_weights": "../model.safetensors"}, "outside it"),
        ({"hidden_act": "gelu"}, "activation 'gelu'"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope type 'dynamic'"),
        ({"intermediate_size": 32}, "does not fit its config.*shape"),
        ({"num_hidden_layers": 3}, "lacks tensors.*model.layers.2"),
        ({"num_hidden_layers": 1}, "unknown tensor 'model.layers.1"),
    ],
)
def test_checkpoints_that_would_be_computed_wrongly(start_on_cpu, folder, changes, cause):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    with pytest.raises(sidecar.ConfigError, match=cause):
        start_on_cpu(folder)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", "{", "config.json is not valid JSON"),
        ("config.json", "[]", "config.json must hold a JSON object"),
        ("generation_config.json", '{"eos_token_id": [[2]]}', r"eos_token_id.*got `array`"),
        ("generation_config.json", '{"eos_token_id": "</s>"}', "eos_token_id"),
        ("generation_config.json", '{"eos_token_id": [2, 2.5]}', "eos_token_id"),
        ("generation_config.json", '{"eos_token_id": true}', "eos_token_id"),
        ("model.safetensors", None, 'load_format="dummy"'),
        ("model.safetensors", "cut short", "cannot read.*model.safetensors"),
        ("tokenizer.json", None, "skip_tokenizer_init"),
    ],
)
def test_missing_and_broken_files(start_on_cpu, folder, name, content, cause):
    (folder / name).write_text(content) if content else (folder / name).unlink()
    with pytest.raises(sidecar.ConfigError, match=cause):
        start_on_cpu(folder)


def test_weight_files_that_hold_something_else(start_on_cpu, folder):
    (folder / "model.safetensors").unlink()
    torch.save([torch.ones(2)], folder / "pytorch_model.bin")
    with pytest.raises(sidecar.ConfigError, match="pytorch_model.bin holds a list"):
        start_on_cpu(folder)
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"lm_head.weight": 1}}')
    with pytest.raises(sidecar.ConfigError, match="index.json's weight_map is not valid"):
        start_on_cpu(folder)


def test_a_path_that_is_not_there(tmp_path):
    with pytest.raises(sidecar.ConfigError, match="is not a folder"):
        sidecar.Engine(tmp_path / "absent")


@pytest.mark.parametrize("form", ["sharded", "pickled", "with rope buffers"])
def test_other_forms_of_checkpoint(start_on_cpu, tiny, folder, form):
    tensors = {n: t.clone() for n, t in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    if form == "sharded":
        tiny.model.save_pretrained(folder, max_shard_size="100KB")
    elif form == "pickled":
        torch.save(tensors, folder / "pytorch_model.bin")
    else:
        tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(8)
        save_file(tensors, folder / "model.safetensors")
    tiny.assert_served_by(start_on_cpu(folder))


def test_dummy_weights_need_only_a_config_and_can_be_updated(start, tiny, tmp_path):
    shutil.copy(tiny.path / "config.json", tmp_path)
    engine = start(tmp_path, load_format="dummy", skip_tokenizer_init=True)
    assert len(engine.generate(None, GREEDY, [1])["output_ids"]) == 8
    engine.update_weights_from_tensor(tiny.model.state_dict())
    tiny.assert_served_by(engine)


def test_server_info_has_the_settled_arguments(start_on_cpu, tiny):
    engine = start_on_cpu(tiny, dtype=torch.bfloat16, device=torch.device("cpu"), random_seed=None)
    info = json.loads(json.dumps(engine.get_server_info()))
    assert info.items() >= {
        "model_path": str(tiny.path), "dtype": "bfloat16", "device": "cpu", "tp_size": 1,
        "context_length": 512, "attention_backend": "torch_native", "max_total_num_tokens": 4096,
        "enable_memory_saver": False, "version": sidecar.__version__,
    }.items()  # fmt: skip
    assert isinstance(info["random_seed"], int)


def test_max_running_requests_bounds_the_batch(start_on_cpu, tiny):
    engine = start_on_cpu(tiny, max_running_requests=3)
    stream = engine.generate("a", GREEDY | {"n": 10, "max_new_tokens": 400}, stream=True)
    next(stream)
    assert state_of(engine)["num_running_reqs"] == 3


def test_a_pool_that_does_not_fit_warns(start_on_cpu, tiny):
    with pytest.warns(UserWarning, match="max_total_tokens is 1000000000000, but only"):
        start_on_cpu(tiny, max_total_tokens=10**12, mem_fraction_static=0.01)


def test_mistral_with_layer_types_is_read_as_transformers_reads_it(start_on_cpu, tinies):
    tiny = tinies("ministral")
    tiny.assert_served_by(start_on_cpu(tiny, json_model_override_args='{"model_type": "mistral"}'))
