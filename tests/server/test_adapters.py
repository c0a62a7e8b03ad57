"""LoRA adapters as verl, curl and OpenAI's client reach them, held to PEFT."""

import json
import pickle

import openai
import pytest
import torch

import sidecar
from sidecar.cli.main import main
from sidecar.weights.transfer import cuda_ipc
from tests.server.calls import BINARY, call, refusal
from tests.server.openai.calls import IDS, QUIET, connect
from tests.server.senders import Shared, as_text, dumps
from tests.weights.adapters import PROMPT, adapted, generate, parts_of

pytestmark = QUIET

LOAD = "/load_lora_adapter_from_tensors"


@pytest.fixture
def server(serve_on_threads, tiny, tmp_path):
    (template := tmp_path / "chat.jinja").write_text("{{ messages[0].content }}")
    return serve_on_threads(
        tiny, enable_lora=True, served_model_name="org/base:v1", chat_template=template
    )


def listed(server):
    return [each["id"] for each in call(server, "/v1/models").json()["data"]]


def verls_body(policy, device="cpu"):
    tensors, config = parts_of(policy)
    pickled = dumps({name: Shared(tensor.to(device)) for name, tensor in tensors.items()})
    config = json.loads(json.dumps(config, default=list))
    return {"lora_name": "a", "config_dict": config, "serialized_named_tensors": [as_text(pickled)]}


def sync_as_verl(server, body):
    if "a" in listed(server):
        assert call(server, "/unload_lora_adapter", {"lora_name": "a"}).json()["success"]
    expected = {"success": True, "error_message": None, "loaded_adapters": {"a": "tensors"}}
    assert call(server, LOAD, body).json() == expected


def test_verls_calls(server, tiny, monkeypatch):
    """Without a GPU, a handle is opened by its name."""
    for policy in (adapted(tiny), adapted(tiny, "qv")):
        tensors = parts_of(policy)[0]
        monkeypatch.setattr(cuda_ipc, "_open", lambda name, *_, known=tensors: known[name])
        sync_as_verl(server, verls_body(policy))
        policy.assert_greedy(generate(server, "a"))


@pytest.mark.gpu
def test_adapters_cross_by_cuda_ipc(serve, tiny):
    server = serve(tiny, device="cuda", enable_lora=True, weights_transport="cuda_ipc")
    sync_as_verl(server, verls_body(first := adapted(tiny), "cuda"))
    first.assert_greedy(generate(server, "a"))
    tensors, config = parts_of(second := adapted(tiny, "qv"))
    server.load_lora_adapter_from_tensors("a", {k: t.cuda() for k, t in tensors.items()}, config)
    second.assert_greedy(generate(server, "a"))


def test_pefts_files_are_a_request(server, tiny, tmp_path):
    (policy := adapted(tiny, "qv")).model.save_pretrained(tmp_path)
    content = (tmp_path / "adapter_model.safetensors").read_bytes()
    query = {"lora_name": "é &", "config_dict": (tmp_path / "adapter_config.json").read_text()}

    def send(content, **changes):
        return call(server, LOAD, content=content, params=query | changes, headers=BINARY)

    assert send(content, weight_version="7", pinned="true").json()["success"]
    for response, cause in [
        (send(content[:-1]), "ends within"),
        (send(content, config_dict="{"), "config_dict is not valid JSON"),
        (send(content, config_dict="[]"), "config_dict must be a dict"),
        (send(content, lora_name=""), "lora_name must be"),
        (send(content, load_format="direct"), "unsupported field 'load_format'"),
        (send(content, partial="true"), "unsupported field 'partial'"),
        (call(server, "/load_lora_adapter", {"lora_name": "b"}), "lora_path must be a folder"),
        (call(server, "/unload_lora_adapter", {"lora_name": "b"}), "no LoRA adapter is loaded"),
    ]:
        assert cause in refusal(response, 400) and cause in response.json()["error_message"]
    server.service.most_update_bytes = len(content) - 1
    assert "more than this model takes" in refusal(send(content), 413)
    policy.assert_greedy(reply := generate(server, "é &"))
    assert reply["meta_info"]["weight_version"] == "7"
    assert not list(server.service.scratch.rglob("*.safetensors"))


def test_an_adapters_pickle_is_never_loaded(server, tiny, monkeypatch):
    policy, calls = adapted(tiny), []
    body = verls_body(policy)
    body["serialized_named_tensors"] = [as_text(pickle.dumps(parts_of(policy)[0]))]
    for name in ("load", "loads", "Unpickler", "_Unpickler"):
        monkeypatch.setattr(pickle, name, lambda *arguments, **_: calls.append(arguments))
    monkeypatch.setattr(torch, "load", pickle.load)
    assert "safetensors" in refusal(call(server, LOAD, body), 400)
    assert not calls and listed(server) == ["org/base:v1"]


def test_a_config_that_cannot_be_sent_is_named(server, tiny):
    tensors, config = parts_of(adapted(tiny))
    for change, cause in [
        ({"note": object()}, "cannot be sent as JSON"),
        ({"note": "x" * 50_000}, "call load_lora_adapter"),
    ]:
        with pytest.raises(sidecar.WeightUpdateError, match=f"config_dict.*{cause}.*unchanged"):
            server.load_lora_adapter_from_tensors("a", tensors, config | change)
    longest = config | {"note": "x" * 47_000}
    assert server.load_lora_adapter_from_tensors("𝛼" * 1024, tensors, longest).success


def assert_sampled_by(judge, choice):
    reply = {"prompt_ids": choice.prompt_token_ids, "output_ids": choice.token_ids}
    assert choice.token_ids == judge.output_logprobs(reply).argmax(1).tolist()


def complete(client, model, prompt=PROMPT, **extra):
    return client.completions.create(
        model=model, prompt=prompt, temperature=0, max_tokens=6, extra_body=IDS | extra
    )


def test_openais_model_chooses_the_adapter(server, tiny):
    first, second = adapted(tiny), adapted(tiny, "qv")
    server.load_lora_adapter_from_tensors("a", *parts_of(first))
    server.load_lora_adapter_from_tensors("x:a", *parts_of(second))
    with pytest.raises(sidecar.WeightUpdateError):  # which must not take the name
        server.load_lora_adapter_from_tensors("default", {}, {})
    with connect(server) as client:
        assert [each.id for each in client.models.list()] == ["org/base:v1", "a", "x:a"]
        assert client.models.retrieve("a").parent == "org/base:v1"
        for model, extra, judge, name in [
            ("a", {}, first, "a"),
            ("org/base:v1:a", {}, first, "a"),
            ("any:a", {"lora_path": "a"}, first, "a"),
            ("default", {"lora_path": "a"}, first, "a"),
            ("x:a", {}, second, "x:a"),
            ("org/base:v1", {}, tiny, "org/base:v1"),
            ("default", {}, tiny, "org/base:v1"),
        ]:
            reply = complete(client, model, **extra)
            assert_sampled_by(judge, reply.choices[0])
            assert reply.model == name
        choices = complete(client, "default", [PROMPT] * 3, lora_path=["a", "x:a", None]).choices
        assert len({tuple(each.token_ids) for each in choices}) == 3
        for judge, choice in zip([first, second, tiny], choices, strict=True):
            assert_sampled_by(judge, choice)
        reply = client.chat.completions.create(
            model="a", messages=[{"role": "user", "content": "hi"}], temperature=0, max_tokens=6,
            extra_body=IDS,
        )  # fmt: skip
        assert_sampled_by(first, reply.choices[0])


def test_an_adapter_that_is_not_there_never_becomes_the_base_model(server, serve_on_threads, tiny):
    for name in ("a", "default"):
        server.load_lora_adapter_from_tensors(name, *parts_of(adapted(tiny)))
    server.unload_lora_adapter("default")
    with connect(server) as client:
        for model, extra in [
            ("b", {}),
            ("b:", {}),
            ("org/base:v1:", {}),
            ("org/base:v1:b", {}),
            ("default", {}),
            ("b", {"lora_path": [None]}),
            ("b", {"lora_path": "a"}),
        ]:
            with pytest.raises(openai.NotFoundError, match="has org/base:v1, a") as caught:
                complete(client, model, [PROMPT], stream=True, **extra)
            assert caught.value.param == "model"
        for model, field in [("org/base:v1", "lora_path"), ("a", "model")]:
            with pytest.raises(openai.BadRequestError, match="adapter") as caught:
                complete(client, model, lora_path="b")
            assert caught.value.param == field
        with pytest.raises(openai.NotFoundError):
            client.chat.completions.create(model="b", messages=[{"role": "user", "content": "hi"}])
        with pytest.raises(openai.NotFoundError):
            client.models.retrieve("default")
    body = {"model": "a", "query": [1], "items": [[2]], "label_token_ids": [3]}
    assert "this route takes no adapter" in refusal(call(server, "/v1/score", body), 400)
    assert "no model" in refusal(call(server, "/v1/score", body | {"model": "b"}), 404)

    plain, body = serve_on_threads(tiny), {"prompt": "a", "max_tokens": 1}
    for model in (f"{tiny.path}:a", "other:a"):
        named = call(plain, "/v1/completions", body | {"model": model})
        assert "enable_lora" in refusal(named, 404)
    assert call(plain, "/v1/completions", body | {"model": "any"}).json()["model"] == str(tiny.path)


def test_the_commands_flags_are_sglangs(serve_on_threads, tiny, tmp_path, monkeypatch):
    policies, configs = {"a": adapted(tiny, "qv"), "b": adapted(tiny, "qv", r=20)}, []
    for name, policy in policies.items():
        policy.model.save_pretrained(tmp_path / name)
    monkeypatch.setattr("sidecar.server.run.serve", lambda config, *_: configs.append(config))
    command = ["serve", "--model-path", str(tiny.path)]
    main(
        [*command, "--enable-lora", "--lora-paths", f"a={tmp_path}/a", f"b={tmp_path}/b"]
        + ["--lora-target-modules", "q_proj", "v_proj", "--max-loras-per-batch", "2"]
    )
    names = ("enable_lora", "lora_paths", "lora_target_modules", "max_loras_per_batch")
    server = serve_on_threads(tiny, **{name: getattr(configs[0], name) for name in names})
    assert listed(server)[1:] == ["a", "b"]
    for name, policy in policies.items():
        policy.assert_greedy(generate(server, name))

    flags = {"quantization": "fp8", "kv_cache_dtype": "fp8_e5m2", "model_impl": "transformers"}
    main(
        [*command, "--enable-return-routed-experts", "--enable-lora", "--max-lora-rank", "64"]
        + [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
    )
    flags |= {"enable_return_routed_experts": True, "max_lora_rank": 64}
    assert {name: getattr(configs[1], name) for name in flags} == flags
