"""The routes as a program without our client sees them, and what guards them."""

import asyncio
import base64
import json
import pickle
import socket
import threading
from unittest import mock

import httpx
import pytest
import safetensors.torch
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

import sidecar
from sidecar.errors import NotFlushed
from sidecar.runner.runner import Runner
from sidecar.server import bodies
from sidecar.server.options import ServerOptions
from sidecar.server.run import bind
from tests.server.calls import BINARY, call, num_unfinished, refusal, wait_for
from tests.tiny import GREEDY, assert_idle, make_tiny, save_byte_tokenizer, state_of


@pytest.fixture
def server(serve_on_threads, tiny):
    return serve_on_threads(tiny)


def test_descriptions_and_metrics(serve_on_threads, tiny):
    server = serve_on_threads(tiny, served_model_name="policy")
    server.generate("abc", GREEDY | {"n": 2})
    assert (
        call(server, "/health_generate").status_code == call(server, "/health").status_code == 200
    )
    assert call(server, "/get_memory_pool_size").json() == 4096
    assert call(server, "/get_server_args").json()["max_running_requests"] == 32
    info = call(server, "/get_model_info").json()
    assert (info["model_path"], info["served_model_name"]) == (str(tiny.path), "policy")
    assert info["is_generation"]
    assert "Not Found" in refusal(call(server, '/no"route'), 404)
    samples = {
        (each.name, *each.labels.values()): each.value
        for family in text_string_to_metric_families(call(server, "/metrics").text)
        for each in family.samples
    }
    assert samples["sidecar_completion_tokens_total",] == 16
    assert samples["sidecar_prompt_tokens_total",] == 6
    assert samples["sidecar_samples_total", "length"] == 2
    assert samples["sidecar_http_request_seconds_count", "/generate", "200"] == 1
    assert samples["sidecar_http_request_seconds_count", "other", "404"] == 1


def test_a_stream_is_server_sent_events(server, tiny):
    body = {"text": "a", "sampling_params": GREEDY, "stream": True, "return_logprob": True}
    response = call(server, "/generate", body | {"lora_path": None, "return_hidden_states": False})
    *events, end, rest = response.text.split("\n\n")
    assert (len(events), end, rest) == (8, "data: [DONE]", "")
    assert response.headers["content-type"].startswith("text/event-stream")
    tiny.assert_greedy(json.loads(events[-1].removeprefix("data: ")))


def test_classify_and_judge_give_the_models_logits(serve_on_threads, server, tmp_path):
    judge = make_tiny(
        tmp_path, "llama", transformers.AutoModelForSequenceClassification, pad_token_id=258
    )
    save_byte_tokenizer(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}!")
    classifier = serve_on_threads(judge)
    expected = pytest.approx(
        judge.logits(classifier.get_tokenizer().encode("hi!")).tolist(), abs=1e-4
    )
    assert call(classifier, "/classify", {"text": "hi!"}).json()["embedding"] == expected
    chats = [[{"role": "user", "content": "hi"}]]
    assert call(classifier, "/judge", {"conv": chats}).json()[0]["embedding"] == expected
    assert call(classifier, "/health_generate").status_code == 200
    assert "needs a classifier" in refusal(call(server, "/classify", {"text": "a"}), 400)


def test_bad_bodies_are_refused_by_name(server, tiny):
    for content, cause in [
        (b"{", "not valid JSON"),
        (b"[]", "must be a JSON object"),
        (b'{"text": "\xff"}', "not valid Unicode"),
        (rb'{"text": "a", "rid": "\udc00"}', "not valid Unicode"),
        (b'{"text": %b}' % (b"[" * 101 + b"]" * 101), "more than 100 levels"),
        (b"[" * 10**6, "more than 100 levels"),
        (b'{"txt": "a"}', "did you mean 'text'"),
        (b'{"text": 5}', "prompt must be a string"),
        (b'{"text": "a", "stream": "no"}', "bad field stream"),
        (b'{"text": "a", "priority": 1}', "unsupported field 'priority', unless it is null"),
        (b'{"text": "a", "sampling_params": {"top_p": NaN}}', "top_p"),
        (b'{"text": "a", "sampling_params": {"n": 65537}}', "parameter n="),
        (b'{"text": ["a", "b"], "sampling_params": {"n": 40000}}', "the limit is 65536"),
    ]:
        assert cause in refusal(call(server, "/generate", content=content), 400)
    assert call(server, "/generate", {"txt": "a"}).json()["error"]["param"] == "txt"
    assert "64 bits" in refusal(
        call(server, "/get_weights_by_name", {"name": "a", "truncate_size": 2**70}), 400
    )
    assert "profile_dir" in refusal(call(server, "/start_profile", {"output_dir": "../out"}), 400)
    marked = (
        b'\xef\xbb\xbf\r\n{"text": "a",\r\n"sampling_params": {"sampling_seed": %d}}\r\n' % 2**70
    )
    assert call(server, "/generate", content=marked).json()["output_ids"]
    tiny.assert_served_by(server)


def test_a_body_of_countless_values_is_refused_unparsed(server, monkeypatch):
    monkeypatch.setattr(bodies, "json", None)
    for value, cause in [(b"[]", "lists and objects"), (b"{}", "objects"), (b'""', "strings")]:
        content = b'{"input_ids": [%b0]}' % (b"%b," % value * 10**7)
        assert cause in refusal(call(server, "/generate", content=content), 400)


def test_a_large_body_of_ids_or_of_brackets_in_text_is_parsed():
    value = {"input_ids": [[*range(64)]] * 2**16, "text": "[{" * 2**21}
    assert bodies.parse_json(json.dumps(value).encode()) == value


_texts = st.text('"\\[]{}a', max_size=6)


@settings(deadline=None, derandomize=True, database=None)
@given(st.recursive(_texts, lambda inner: st.lists(inner) | st.dictionaries(_texts, inner)))
def test_the_structure_of_a_body_is_counted_as_a_parser_sees_it(value):
    def measure(node):
        if isinstance(node, str):
            return 0, 0, 1
        parts = [*node, *node.values()] if isinstance(node, dict) else node
        depths, containers, strings = zip((0, 0, 0), *map(measure, parts), strict=True)
        return max(depths) + 1, sum(containers) + 1, sum(strings)

    data = json.dumps(value).encode()
    limits = dict(zip(("MAX_DEPTH", "MAX_CONTAINERS", "MAX_STRINGS"), measure(value), strict=True))
    with mock.patch.multiple(bodies, _SMALL_BYTES=0, _BLOCK_BYTES=3, **limits):
        assert bodies.parse_json(data) == value
        for name, limit in limits.items():
            with mock.patch.object(bodies, name, limit - 1), pytest.raises(sidecar.RequestError):
                bodies.parse_json(data)


def test_limits_on_the_body_and_the_queue(serve_on_threads, tiny):
    server = serve_on_threads(tiny, max_body_bytes=1000, max_queued_requests=4)
    for content in (b" " * 1001, iter([b" " * 600] * 2)):
        assert "max_body_bytes" in refusal(call(server, "/generate", content=content), 413)
    server.update_weights_from_model(tiny.model)  # tensors have a limit of their own
    with pytest.raises(sidecar.RequestError, match="5 samples exceed max_queued_requests"):
        server.generate("a", {"n": 5})
    server.pause_generation()
    waiting = server.generate("a", GREEDY | {"n": 3}, stream=True)
    body = {"text": ["a", "b"], "sampling_params": GREEDY}
    assert "the queue is full" in refusal(call(server, "/generate", body), 503)
    server.continue_generation()
    assert len(list(waiting)) == 3 * 8
    assert len(call(server, "/generate", body).json()) == 2


def test_the_api_key_guards_all_but_health(serve_on_threads, tiny):
    server = serve_on_threads(tiny, api_key="s3cret")
    paths = {*server.app.openapi()["paths"], "/openapi.json"}
    paths = {each for each in paths if "{episode_id}" not in each}  # that id is their key
    with httpx.Client(base_url=server.url, trust_env=False) as http:
        for headers in ({}, {"Authorization": "Bearer s3cre"}, {"Authorization": b"Bearer \xe9"}):
            reached = {path for path in paths if http.get(path, headers=headers).status_code != 401}
            assert reached == {"/health", "/health_generate"}
    assert "s3cret" not in json.dumps(server.get_server_info())
    with pytest.raises(sidecar.RequestError, match="api_key"):
        sidecar.Client(server.url).generate("a")
    with pytest.raises(sidecar.ConfigError, match="not empty"):
        serve_on_threads(tiny, api_key="")


def test_without_a_key_web_pages_are_turned_away(server):
    response = call(server, "/pause_generation", {}, headers={"Origin": "null"})
    assert "Origin" in refusal(response, 403)
    assert not state_of(server)["is_paused"]
    image = call(server, "/start_profile", headers={"Sec-Fetch-Site": "cross-site"})
    assert "web page" in refusal(image, 403)


def test_without_a_key_a_foreign_host_is_turned_away(serve_on_threads, tiny):
    def status(server, host, **headers):
        return call(server, "/model_info", headers={"Host": host} | headers).status_code

    server = serve_on_threads(tiny, allowed_hosts=["Rollouts.internal"])
    own = ["localhost", "LOCALHOST.:1", "127.0.0.1:1", "[::1]:1", "[::1]", "rollouts.internal:80"]
    assert {status(server, each) for each in [*own, socket.gethostname()]} == {200}
    foreign = ["page.example", "page.example:1", "localhost.example", "127.0.0.1.example", ""]
    assert {status(server, each) for each in foreign} == {403}
    keyed = serve_on_threads(tiny, api_key="s3cret")
    assert status(keyed, "page.example", Authorization="Bearer s3cret") == 200


@pytest.mark.parametrize("host", ["0.0.0.0", "0", "::"])
def test_beyond_loopback_a_server_needs_a_key_or_a_trusted_network(host):
    with pytest.raises(sidecar.ConfigError, match="--api-key.*--trusted-network"):
        bind(ServerOptions(host=host, port=0))
    for guard in ({"api_key": "s3cret"}, {"trusted_network": True}):
        bind(ServerOptions(host="0.0.0.0", port=0, **guard)).close()  # it never listens


@pytest.mark.parametrize("path", ["/generate", "/generate?stream", "/logprobs"])
def test_a_disconnect_aborts_its_request(server, path):
    server.pause_generation()
    body = json.dumps({"input_ids": [1, 2]} | ({"stream": True} if "?" in path else {})).encode()
    with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port)) as connection:
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        connection.sendall(head.encode() + body)
        wait_for(lambda: num_unfinished(server))
    wait_for(lambda: not num_unfinished(server))
    assert state_of(server)["totals"]["finished_by_abort"] == 1
    assert server.service.worker.num_unfinished == 0


def test_an_update_whose_sender_has_given_up_is_not_applied(server, tiny, tmp_path, monkeypatch):
    may_go_on, launch = threading.Event(), Runner.launch

    def held_launch(runner, *arguments):
        may_go_on.wait()
        return launch(runner, *arguments)

    monkeypatch.setattr(Runner, "launch", held_launch)
    running = server.generate("a", GREEDY, stream=True)
    impatient, trained = sidecar.Client(server.url, timeout=0.5), tiny.trained().model
    trained.save_pretrained(tmp_path)
    for update in (
        lambda: impatient.update_weights_from_tensor(trained.state_dict()),
        lambda: impatient.update_weights_from_disk(tmp_path),
        impatient.begin_weight_update,
    ):
        with pytest.raises(sidecar.EngineStateError, match="timed out"):
            update()
    impatient.open_session()  # any call comes after the end of those that were left
    wait_for(lambda: not server.service.worker._outcomes)
    may_go_on.set()
    list(running)
    tiny.assert_served_by(server)
    assert server.get_server_info()["weight_version"] == "default"


def test_a_fault_in_the_loop_fails_all_requests_and_health(server, tiny, monkeypatch):
    server.pause_generation()
    streams = [server.generate("a", GREEDY, stream=True) for _ in range(2)]
    with monkeypatch.context() as patch:
        patch.setattr(Runner, "launch", lambda *_: 1 / 0)
        server.continue_generation()
        for stream in streams:
            with pytest.raises(sidecar.EngineStateError, match="division by zero"):
                list(stream)
        assert "division by zero" in refusal(call(server, "/generate", {"text": "a"}), 500)
        for path in ("/health", "/health_generate"):
            assert "division by zero" in refusal(call(server, path), 503)
    assert (
        call(server, "/health_generate").status_code == call(server, "/health").status_code == 200
    )
    tiny.assert_served_by(server)


@pytest.mark.parametrize("is_aborted", [False, True])
def test_a_last_report_that_cannot_be_sent_fails_its_call(server, tiny, monkeypatch, is_aborted):
    client = sidecar.Client(server.url, timeout=30)
    server.pause_generation()
    stream = client.generate("a", {"max_new_tokens": 1}, stream=True)
    with monkeypatch.context() as patch:
        patch.setattr("sidecar.scheduler.request.Request.report", lambda *_: 1 / 0)
        if is_aborted:
            call(server, "/abort_request", {"abort_all": True})
        server.continue_generation()
        with pytest.raises(sidecar.EngineStateError, match="division by zero"):
            list(stream)
    tiny.assert_served_by(server)


def test_the_client_times_out_on_a_server_that_never_answers():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        client = sidecar.Client(f"http://127.0.0.1:{silent.getsockname()[1]}", timeout=0.1)
        for ask in (
            lambda: client.generate("a"),
            lambda: client.generate("a", stream=True),
            lambda: asyncio.run(client.async_generate("a")),
            lambda: client.update_weights_from_tensor({"a": torch.zeros(2**23)}),
        ):
            with pytest.raises(sidecar.EngineStateError, match="timed out after 0.1 s"):
                ask()
    with pytest.raises(sidecar.EngineStateError, match="could not be reached"):
        client.flush_cache()
    with pytest.raises(sidecar.ConfigError, match="url must look like"):
        sidecar.Client("localhost:30000")


def test_a_pickle_is_never_loaded(server, tiny, monkeypatch):
    pickled, calls = pickle.dumps(tiny.trained().model.state_dict()), []
    for name in ("load", "loads", "Unpickler", "_Unpickler"):
        monkeypatch.setattr(pickle, name, lambda *arguments, **_: calls.append(arguments))
    monkeypatch.setattr(torch, "load", pickle.load)
    body = {"serialized_named_tensors": [base64.b64encode(pickled).decode()]}
    path = "/update_weights_from_tensor"
    assert "safetensors" in refusal(call(server, path, body), 400)
    assert "safetensors" in refusal(call(server, path, content=pickled, headers=BINARY), 400)
    assert "Unicode" in refusal(call(server, path, content=pickled), 400)
    assert not calls
    tiny.assert_served_by(server)


def test_a_checkpoints_files_end_to_end_are_one_update(server, tiny, tmp_path):
    trained, path = tiny.trained(), "/update_weights_from_tensor"
    trained.model.save_pretrained(tmp_path, max_shard_size="100KB")
    files = [each.read_bytes() for each in sorted(tmp_path.glob("*.safetensors"))]
    body, stray = b"".join(files), safetensors.torch.save({"stray": torch.zeros(1)})
    assert len(files) > 2
    for content, cause in [
        (body[:-1], "ends within"),
        (body + stray, "unknown tensor 'stray'"),
        (body + files[0], "comes twice"),
        (body + stray.replace(b"F32", b"F64"), f"file {len(files) + 1} is not valid"),
        (body + stray.replace(b"{", b"["), "bad header"),
        (b"", "no tensors"),
    ]:
        assert cause in refusal(call(server, path, content=content, headers=BINARY), 400)
        tiny.assert_served_by(server)
    assert call(server, f"{path}?weight_version=7", content=body, headers=BINARY).json()["success"]
    trained.assert_served_by(server)
    assert call(server, "/get_weight_version").json() == {"weight_version": "7"}
    assert not list(server.service.scratch.rglob("*.safetensors"))
    assert call(server, "/update_weights", {"model_path": str(tiny.path)}).json()["success"]
    tiny.assert_served_by(server)
    assert_idle(server)


def test_a_special_case_of_an_error_keeps_the_type_that_callers_know(server, monkeypatch):
    def refuse(core):
        raise NotFlushed("it is busy")

    monkeypatch.setattr("sidecar.core.engine_core.EngineCore.flush_cache", refuse)
    assert server.flush_cache() == (False, "it is busy")
    error = call(server, "/flush_cache").json()["error"]
    assert (error["type"], error["case"]) == ("EngineStateError", "NotFlushed")
