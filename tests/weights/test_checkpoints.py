"""What a path means: the adapter in its folder, its EOS ids, overrides, and a Hub that fails."""

import hashlib
import json
import shutil
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import Mock

import huggingface_hub
import peft
import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import sidecar
from sidecar.protocol.parsing import parse_engine_config
from sidecar.weights.checkpoint.model_files import ModelFiles
from tests.tiny import EOS, LINEAR_ROPE, LLAMA3_ROPE, YARN, Tiny, save_byte_tokenizer, with_adapter

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny.path, tmp_path / "model")


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def files_of(path, **arguments):
    return ModelFiles(parse_engine_config({"model_path": path, **arguments}))


def save_adapter(tiny, path, **config):
    with_adapter(tiny.model, peft.LoraConfig(r=4, **config)).save_pretrained(path)
    edit(path / "adapter_config.json", base_model_name_or_path=str(tiny.path))


@pytest.mark.parametrize(
    ("family", "is_beside_weights", "config"),
    [
        ("llama", True, {"target_modules": "all-linear", "use_rslora": True}),
        ("llama", False, {"target_modules": ["v_proj"], "modules_to_save": ["lm_head"]}),
        ("phi3", True, {"target_modules": ["qkv_proj", "down_proj"]}),
        ("gpt2", False, {"target_modules": ["attn.c_proj", "c_fc"]}),
    ],
)
def test_a_folder_with_an_adapter_is_what_transformers_loads(
    start_on_cpu, tinies, tmp_path, family, is_beside_weights, config
):
    save_adapter(tiny := tinies(family), tmp_path, **config)
    if is_beside_weights:  # they count, and the adapter's base_model_name_or_path does not
        tiny.trained().model.save_pretrained(tmp_path)
        save_byte_tokenizer(tmp_path)
    loaded = Tiny(AutoModelForCausalLM.from_pretrained(tmp_path), None)
    loaded.assert_served_by(start_on_cpu(tmp_path))
    (engine := start_on_cpu(tiny)).update_weights_from_disk(tmp_path)
    loaded.assert_served_by(engine)


def test_a_reward_adapter_brings_its_own_head(start_on_cpu, tiny, tmp_path):
    judge = AutoModelForSequenceClassification.from_pretrained(tiny.path, num_labels=1)
    save_adapter(Tiny(judge, tiny.path), tmp_path, task_type="SEQ_CLS")
    loaded = AutoModelForSequenceClassification.from_pretrained(tmp_path, num_labels=1)
    expected = loaded(torch.tensor([[5, 6, 7]])).logits.item()
    overrides = {"architectures": ["LlamaForSequenceClassification"], "num_labels": 1}
    engine = start_on_cpu(tmp_path, json_model_override_args=overrides)
    assert engine.reward(input_ids=[5, 6, 7]) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("config", "cause"),
    [({"use_dora": True}, "use_dora"), ({"modules_to_save": ["lm_head"]}, "lm_head.weight.*tied")],
)
def test_an_adapter_that_cannot_be_merged_is_refused(start_on_cpu, tinies, tmp_path, config, cause):
    save_adapter(tiny := tinies("llama3-tied"), tmp_path, **config)
    with pytest.raises(sidecar.ConfigError, match=cause):
        start_on_cpu(tmp_path)
    with pytest.raises(sidecar.WeightUpdateError, match=f"{cause}.*unchanged"):
        (engine := start_on_cpu(tiny)).update_weights_from_disk(tmp_path)
    tiny.assert_served_by(engine)


def test_a_config_may_name_its_weights_file(start_on_cpu, tiny, folder):
    save_file(tiny.trained().model.state_dict(), folder / "other.safetensors")
    edit(folder / "config.json", transformers_weights="other.safetensors")
    Tiny(AutoModelForCausalLM.from_pretrained(folder), None).assert_served_by(start_on_cpu(folder))


@pytest.mark.parametrize("listed", ["12", 12.0, [12.0, "12"]])
def test_an_eos_is_read_as_it_is_meant(start_on_cpu, folder, listed):
    edit(folder / "generation_config.json", eos_token_id=listed)
    reply = start_on_cpu(folder).generate("a", {"max_new_tokens": 3, "logit_bias": {12: 100}})
    assert reply["meta_info"]["finish_reason"] == {"type": "stop", "matched": 12}


def test_an_eos_that_no_sample_can_have_is_named(folder):
    edit(folder / "generation_config.json", eos_token_id=[12, 2580])
    with pytest.warns(UserWarning, match="eos_token_id has 2580"):
        assert files_of(folder).eos_ids == {12, EOS}


LLAVA = {"model_type": "llava", "text_config": {"model_type": "llama", "num_hidden_layers": 3}}
LLAVA["image_token_index"] = 5
FLAT_QWEN2_VL = {"model_type": "qwen2_vl", "num_hidden_layers": 3, "rope_theta": 500.0}
FLAT_QWEN2_VL |= {"hidden_size": 3584, "num_attention_heads": 28, "num_key_value_heads": 4}
OLD_LLAMA3 = {"model_type": "llama", "rope_theta": 500.0, "rope_scaling": LLAMA3_ROPE}
QWEN3_YARN = {"model_type": "qwen3", "rope_parameters": YARN}
PLAIN_ROPE = {"rope_type": "default", "rope_theta": 500.0}


def overridden(path, fields, overrides):
    (path / "config.json").write_text(json.dumps(fields))
    files = files_of(path, json_model_override_args=overrides, skip_tokenizer_init=True)
    return files.spec.hf_config.get_text_config()


@pytest.mark.parametrize(
    ("fields", "overrides", "expected"),
    [
        (
            LLAVA,
            {"text_config": {"rope_parameters": LINEAR_ROPE}},
            {"rope_parameters": LINEAR_ROPE, "num_hidden_layers": 3},
        ),
        (FLAT_QWEN2_VL, {"rms_norm_eps": 0.5}, {"rms_norm_eps": 0.5}),
        (FLAT_QWEN2_VL, {"text_config": {"rms_norm_eps": 0.5}}, {"num_hidden_layers": 3}),
        (OLD_LLAMA3, {"rope_parameters": PLAIN_ROPE}, {"rope_parameters": PLAIN_ROPE}),
        (QWEN3_YARN | {"dtype": "float32"}, {"torch_dtype": "float16"}, {"dtype": torch.float16}),
        ({"model_type": "qwen2"}, {"head_dim": 32, "resid_pdrop": 0}, {"head_dim": 32}),
    ],
)
def test_overrides_take_effect(tmp_path, fields, overrides, expected):
    config = overridden(tmp_path, fields, overrides)
    assert {key: getattr(config, key) for key in expected} == expected


@pytest.mark.parametrize(
    ("fields", "overrides", "cause"),
    [
        (QWEN3_YARN, {"rope_paramaters": YARN}, "did you mean 'rope_parameters'"),
        (QWEN3_YARN, {"rope_parameters": YARN | {"beta_fats": 9}}, "did you mean 'beta_fast'"),
        (QWEN3_YARN, {"rope_parameters": {"rope_type": "default"}}, "with its rope_theta"),
        (QWEN3_YARN, {"rope_parameters": PLAIN_ROPE | {"factor": 2}}, "factor would have no"),
        (QWEN3_YARN, {"rope_scaling": None}, "'rope_scaling'.*no effect"),
        (QWEN3_YARN, {"sliding_window": 8}, "'sliding_window'.*makes it None"),
        (OLD_LLAMA3, {"sliding_window": 8}, "llama has no such key"),
        (LLAVA, {"rope_parameters": YARN}, '{"text_config": {"rope_parameters"'),
        (LLAVA, {"rms_norm_eps": 0.5}, '{"text_config": {"rms_norm_eps"'),
        (LLAVA, {"text_config": {"rms_norm_esp": 0.5}}, "did you mean 'rms_norm_eps'"),
        (LLAVA, {"vision_config": {"patch_sise": 7}}, "did you mean 'patch_size'"),
    ],
)
def test_overrides_without_effect_are_refused(tmp_path, fields, overrides, cause):
    with pytest.raises(sidecar.ConfigError, match=cause):
        overridden(tmp_path, fields, overrides)


def test_overrides_hold_for_an_update_from_disk(start_on_cpu, tiny, folder):
    edit(folder / "config.json", rope_scaling=LLAMA3_ROPE, rope_parameters=None)
    overrides = {"rope_parameters": tiny.model.config.rope_parameters}
    engine = start_on_cpu(folder, json_model_override_args=overrides)
    save_file((trained := tiny.trained()).model.state_dict(), folder / "model.safetensors")
    engine.update_weights_from_disk(folder)
    trained.assert_served_by(engine)


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    """A Hub on loopback that has `folder` as every model. `statuses` has its failures, by file."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            file = folder / self.path.split("/", 5)[-1]
            content = file.read_bytes() if file.is_file() else b""
            status = server.statuses.get(file.name, 200 if content else 404)
            self.send_response(status)
            self.send_header("Content-Length", str(len(content)))
            self.send_header("ETag", hashlib.sha1(content).hexdigest())
            self.send_header("X-Repo-Commit", "a" * 40)
            if status == 404:
                self.send_header("X-Error-Code", "EntryNotFound")
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.statuses = {}
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    url = f"http://127.0.0.1:{server.server_port}"
    constants = huggingface_hub.constants
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr("huggingface_hub.utils._http.time", Mock(wraps=time, sleep=Mock()))
    edit(folder / "generation_config.json", eos_token_id=12)
    yield server
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize(
    ("name", "status"),
    [
        ("generation_config.json", 429),
        ("modules.json", 503),
        ("adapter_config.json", 500),
        ("model.safetensors", 503),
        ("chat_template.jinja", 503),
    ],
)
def test_a_failure_of_the_hub_is_no_absent_file(start_on_cpu, hub, name, status):
    hub.statuses[name] = status
    with pytest.raises(sidecar.ConfigError, match=f"(?s)gave no {name}.*{status}"):
        start_on_cpu("ours/tiny", skip_tokenizer_init=not name.endswith("jinja"))


@pytest.mark.parametrize("outage", ["failing", "unreachable", "offline"])
def test_a_cached_model_needs_no_hub(start_on_cpu, hub, tiny, tmp_path, monkeypatch, outage):
    start_on_cpu("ours/tiny", skip_tokenizer_init=True)
    names = ["config.json", "generation_config.json", "modules.json", "adapter_config.json"]
    hub.statuses = dict.fromkeys([*names, "model.safetensors"], 503)
    if outage != "failing":  # as after `hf download`, which leaves no record of absent files
        shutil.rmtree(tmp_path / "cache" / "models--ours--tiny" / ".no_exist")
    if outage == "unreachable":
        hub.shutdown()
        hub.server_close()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", outage == "offline")
    tiny.assert_served_by(engine := start_on_cpu("ours/tiny", skip_tokenizer_init=True))
    assert engine.generate(None, {"logit_bias": {12: 100}}, [5])["output_ids"] == [12]
