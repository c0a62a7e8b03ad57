"""What transformers and PEFT load gives the same model here."""

import json
import re
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import sidecar
from tests.tiny import GREEDY, Tiny, saved, with_adapter, with_thinking_tags
from tests.tiny_vision import make_tiny_vision

PROJECTIONS = [f"{kind}_proj" for kind in ("q", "k", "v", "o", "gate", "up", "down")]


def as_loaded(folder):
    return Tiny(transformers.AutoModelForCausalLM.from_pretrained(folder), folder)


def with_config(tiny, folder, **fields):
    shutil.copytree(tiny.path, folder, dirs_exist_ok=True)
    (file := folder / "config.json").write_text(json.dumps(json.loads(file.read_text()) | fields))
    return folder


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("granite4", {"time_step_limit": [0.0, float("inf")]}),
        ("granite4", {"time_step_limit": [0.0, {"__float__": "Infinity"}]}),
        ("olmoe", {"output_router_logits": True}),
        ("qwen3-moe", {"output_router_logits": True}),
        ("gpt2", {"output_hidden_states": True, "use_cache": False}),
    ],
)
def test_unusual_fields_of_a_config(
    start_on_cpu, serve_on_threads, tinies, tmp_path, family, fields
):
    folder = with_config(tiny := tinies(family), tmp_path, **fields)
    tiny.assert_served_by(server := serve_on_threads(folder))
    assert server.get_server_info()["model_path"] == str(folder)
    server.update_weights_from_model(as_loaded(folder).trained().model)
    tiny.trained().assert_served_by(server)
    tiny.assert_served_by(start_on_cpu(folder, model_impl="unpaged"))


@pytest.mark.parametrize(
    "fields",
    [
        {"auto_map": None},
        {"rope_parameters": "yarn"},
        {"rope_parameters": '{"rope_type": "default"}'},
        {"rope_parameters": {"rope_type": "default", "rope_theta": "1e6"}},
        {"rope_parameters": {"rope_type": "yarn", "factor": "4"}},
        {"rope_parameters": None, "rope_scaling": {"rope_type": "llama3", "factor": "8"}},
        {"rope_parameters": None, "rope_scaling": "linear"},
        {"rope_parameters": None, "rope_theta": "1e6"},
    ],
)
def test_a_field_that_transformers_trips_over_is_named(start_on_cpu, tiny, tmp_path, fields):
    with pytest.raises(sidecar.ConfigError, match="|".join(fields)):
        start_on_cpu(with_config(tiny, tmp_path, **fields))


@pytest.mark.parametrize(
    ("family", "root"),
    [
        ("llava", "language_model.model."),
        ("llava", "model.language_model.model."),
        ("llava", "language_model.model.model."),
        ("qwen3.5", "model.language_model."),
        ("qwen3.5", "model.language_model.model."),
    ],
)
def test_keys_that_transformers_renames(start_on_cpu, tinies, tmp_path, family, root):
    tiny = make_tiny_vision(tmp_path, family) if family == "llava" else tinies(family)
    tiny.model.config.save_pretrained(tmp_path)
    own = r"^model\.(language_model\.)?(?=embed_tokens|layers|norm)"
    tensors = {re.sub(own, root, name): x.clone() for name, x in tiny.model.state_dict().items()}
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    _, report = type(tiny.model).from_pretrained(tmp_path, output_loading_info=True)
    if report["missing_keys"]:
        pytest.skip("this version of transformers does not rename these")
    tiny.assert_served_by(engine := start_on_cpu(tmp_path, skip_tokenizer_init=True))
    engine.update_weights_from_tensor(tensors)
    tiny.assert_served_by(engine)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_value_head_is_left_unread_in_a_checkpoint_alone(
    start_on_cpu, tinies, tmp_path, family, caplog
):
    shutil.copytree(tinies(family).path, tmp_path, dirs_exist_ok=True)
    tensors = load_file(file := tmp_path / "model.safetensors") | {"v_head.weight": torch.ones(2)}
    save_file(tensors, file, {"format": "pt"})
    engine = start_on_cpu(tmp_path)
    engine.update_weights_from_disk(tmp_path)
    as_loaded(tmp_path).assert_served_by(engine)
    assert caplog.text.count("'v_head.weight' is left unread") == 2
    with pytest.raises(sidecar.WeightUpdateError, match="unknown tensor 'v_head"):
        engine.update_weights_from_tensor(tensors)


@pytest.mark.parametrize("family", ["llama", "stablelm"])
def test_a_head_of_its_own_under_a_config_that_ties_it(serve_on_threads, tinies, tmp_path, family):
    with_config(tinies(family), tmp_path, tie_word_embeddings=True)
    server, tiny = serve_on_threads(tmp_path), as_loaded(tmp_path)
    tiny.assert_served_by(server)
    server.update_weights_from_model((trained := tiny.trained()).model)
    trained.assert_served_by(server)
    server.update_weights_from_disk(str(tmp_path))
    tiny.assert_served_by(server)


@pytest.mark.parametrize(
    ("family", "targets"),
    [("phi3", PROJECTIONS), ("granite4", PROJECTIONS), ("llama", ["qkv_proj", "o_proj"])],
)
def test_an_adapter_that_also_targets_what_its_model_lacks(
    start_on_cpu, tinies, tmp_path, family, targets
):
    model = with_adapter(tinies(family).model, peft.LoraConfig(r=4, target_modules=targets))
    model.save_pretrained(tmp_path)
    engine = start_on_cpu(tinies(family), enable_lora=True)
    engine.load_lora_adapter("a", tmp_path)
    reply = engine.generate(None, GREEDY, [1, 2], lora_path="a", return_logprob=True)
    Tiny(model, None).assert_greedy(reply)


@pytest.mark.parametrize("more_ids", [0, 40])
def test_grammars_with_added_tokens(start_on_cpu, tiny, tmp_path, more_ids):
    tokenizer = transformers.AutoTokenizer.from_pretrained(with_thinking_tags(tiny, tmp_path).path)
    tokenizer.add_tokens(["two words", *(f"x{index}" for index in range(more_ids))])
    tokenizer.save_pretrained(tmp_path)
    engine, thought = start_on_cpu(tmp_path), "<think>[ab]{2}</think>two words"
    for grammar, pattern in [
        ({"regex": "[a-z][0-9]{3}"}, "[a-z][0-9]{3}"),
        ({"regex": thought}, thought),
        ({"ebnf": 'root ::= "<think>" [ab] [ab] "</think>two words"'}, thought),
        ({"ebnf": 'start: <think> /[ab]{2}/ </think> "two words"'}, thought),
        ({"json_schema": {"const": "<think>"}}, '"<think>"'),
    ]:
        for reply in engine.generate("a", grammar | {"n": 8}):
            assert re.fullmatch(pattern, reply["text"])
            assert (259 in reply["output_ids"]) == ("<think>" in pattern)


def test_any_mapping_or_sequence_holds_parameters(cpu_engine, serve_on_threads, tiny):
    create = pytest.importorskip("omegaconf").OmegaConf.create
    schema = {"type": "array", "items": {"enum": [1, 2]}, "maxItems": 2}
    params = GREEDY | {"stop": ["zz"], "stop_token_ids": [3], "json_schema": schema}
    expected = cpu_engine.generate(None, params, [1, 2])["output_ids"]
    for engine in (cpu_engine, serve_on_threads(tiny)):
        (reply,) = engine.generate(None, create([params]), create([[1, 2]]))
        assert reply["output_ids"] == expected


def test_berts_norms_under_their_first_names(start_on_cpu, tmp_path):
    shape = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 9}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(**shape))
    tensors = load_file(file := saved(model.eval(), tmp_path).path / "model.safetensors")
    first = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): each.clone()
        for name, each in tensors.items()
    }
    save_file(first, file, {"format": "pt"})
    reply = start_on_cpu(tmp_path, skip_tokenizer_init=True).encode(input_ids=[1, 2, 3])
    expected = model(torch.tensor([[1, 2, 3]])).logits[0].tolist()
    assert reply["embedding"] == pytest.approx(expected, abs=1e-5)
