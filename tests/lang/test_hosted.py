"""The official clients, against a mock on loopback that records what they send."""

import base64
import io
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import PIL.Image
import pytest

import sidecar
from sidecar import lang
from tests.tiny_vision import random_image

pytest.importorskip("anthropic")
pytest.importorskip("openai")

PATHS = {
    "openai": "/chat/completions",
    "azure": "/openai/deployments/m/chat/completions?api-version=v",
    "anthropic": "/v1/messages",
}
SCRIPTS = {  # by the last message
    "refuse": (["I will", " not"], "refusal"),
    "filter": (["Fi"], "content_filter"),
    "ponder": ([], "length"),
    "break": (["Fi"], None),
}


def as_openai(pieces, is_streamed, ending):
    key, ending = ("refusal", "stop") if ending == "refusal" else ("content", ending)
    if not is_streamed:
        message = {"role": "assistant", "content": None, key: "".join(pieces)}
        return {"choices": [{"index": 0, "message": message, "finish_reason": ending}]}
    deltas = [{"delta": {key: each}} for each in pieces] + [
        {"content_filter_results": {}},
        {"delta": {}, "finish_reason": ending},
    ]
    return [{"choices": []}, *({"choices": [each]} for each in deltas)]


def as_anthropic(pieces, is_streamed, ending):
    ending = {"content_filter": "refusal", "length": "max_tokens"}.get(ending, ending)
    block, usage = {"type": "text", "text": ""}, {"input_tokens": 1, "output_tokens": 1}
    message = {"type": "message", "role": "assistant", "content": [], "usage": usage}
    if not is_streamed:
        return message | {"content": [block | {"text": "".join(pieces)}], "stop_reason": ending}
    return [
        {"type": "message_start", "message": message},
        {"type": "content_block_start", "index": 0, "content_block": block},
        *(
            {
                "type": "content_block_delta",
                "index": 0,
                "delta": {"type": "text_delta", "text": each},
            }
            for each in pieces
        ),
        {"type": "message_delta", "delta": {"stop_reason": ending}, "usage": usage},
    ]


class Mock(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.calls.append((self.path, self.headers, body))
        pieces = (
            ['{"choice": ', '"good"}']
            if body.keys() & {"response_format", "output_config"}
            else ["Fi", "ne"]
        )
        pieces, ending = SCRIPTS.get(str(body["messages"][-1]["content"]), (pieces, "stop"))
        answer = (as_anthropic if "/messages" in self.path else as_openai)(
            pieces, body.get("stream"), ending
        )
        self.send_response(200)
        self.send_header(
            "Content-Type", "text/event-stream" if body.get("stream") else "application/json"
        )
        self.end_headers()
        if not body.get("stream"):
            return self.wfile.write(json.dumps(answer).encode())
        for each in answer:
            name = f"event: {each['type']}\n" if "type" in each else ""
            self.wfile.write(f"{name}data: {json.dumps(each)}\n\n".encode())

    def log_message(self, *_):
        pass


@pytest.fixture(params=PATHS)
def hosted(request, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Mock) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        server.calls, url, key = (
            [],
            f"http://127.0.0.1:{server.server_port}",
            {"api_key": "secret", "max_retries": 0},
        )
        if request.param == "azure":
            backend = lang.OpenAI("m", is_azure=True, azure_endpoint=url, api_version="v", **key)
        else:
            backend = (lang.OpenAI if request.param == "openai" else lang.Anthropic)(
                "m", base_url=url, **key
            )
        yield request.param, backend, server.calls
        server.shutdown()


@lang.function
def judge(s, image):
    s += lang.system("Judge.") + lang.user(lang.image(image) + "How is it?")
    s += lang.assistant(lang.gen("why", 9, stop="."))
    s += lang.user("So?") + lang.assistant(lang.select("verdict", ["bad", "good"]))


@pytest.mark.parametrize("stream", [False, True])
def test_a_judge_sends_its_turns_and_reads_the_answers(hosted, stream):
    kind, backend, calls = hosted
    state = judge.run(image := random_image(8, 6), backend=backend, temperature=0.5, stream=stream)
    assert "".join(state.text_iter("why")) == "Fine" and state["verdict"] == "good"
    assert state.get_meta_info("why") == {"finish_reason": "stop"}
    (path, headers, first), (_, _, second) = calls
    assert path == PATHS[kind] and any("secret" in each for each in headers.values())
    part, text = first["messages"][-1]["content"]
    if kind == "anthropic":
        wanted = {"max_tokens": 9, "stop_sequences": ["."], "system": "Judge."}
        data, schema = part["source"]["data"], second["output_config"]["format"]["schema"]
    else:
        wanted = {"max_completion_tokens": 9, "stop": ["."]}
        assert first["messages"][0] == {"role": "system", "content": "Judge."}
        data = part["image_url"]["url"].removeprefix("data:image/png;base64,")
        schema = second["response_format"]["json_schema"]["schema"]
    assert first.items() >= (wanted | {"model": "m", "temperature": 0.5}).items()
    assert PIL.Image.open(io.BytesIO(base64.b64decode(data))).tobytes() == image.tobytes()
    assert text == {"type": "text", "text": "How is it?"}
    assert second["messages"][-2:] == [
        {"role": "assistant", "content": "Fine"},
        {"role": "user", "content": "So?"},
    ]
    assert schema["properties"]["choice"]["enum"] == ["bad", "good"]
    with pytest.raises(sidecar.RequestError, match="no trajectory"):
        state.trajectory()


def test_what_a_hosted_model_cannot_do_is_refused(hosted):
    _, backend, calls = hosted
    for added, cause in [
        ("Loose" + lang.gen(), "only turns"),
        (lang.user("a") + lang.assistant(lang.gen(regex="a")), "does not take regex"),
        (lang.user("a") + lang.assistant(lang.select(choices=["x"])), "none of the choices"),
    ]:
        with pytest.raises(sidecar.RequestError, match=cause):
            lang.function(lambda s, added=added: s.__iadd__(added)).run(backend=backend)
    assert len(calls) == 1


@pytest.mark.parametrize("stream", [False, True])
def test_what_is_no_answer_raises(hosted, stream):
    @lang.function
    def ask(s, question):
        s += lang.user(question) + lang.assistant(lang.gen("answer"))

    for question, cause in [
        ("refuse", "refused.*I will not"),
        ("filter", "refused"),
        ("ponder", "raise max_tokens"),
        ("break", "broke off"),
    ]:
        with pytest.raises(sidecar.SidecarError, match=cause):
            ask.run(question, backend=hosted[1], stream=stream)["answer"]
