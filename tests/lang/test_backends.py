"""What SGLang's backends offer beside programs, and completion models, against our own server."""

import shutil
import ssl
import subprocess
import threading
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

import sidecar
from sidecar import lang
from tests.lang.test_programs import assert_true, chatty  # noqa: F401
from tests.server.threaded import ThreadedServer
from tests.tiny import BOS, SMALL, TOOL

TEXT = "A prefix of more than two pages' length: "


@pytest.fixture(scope="module")
def server(chatty):  # noqa: F811
    with ThreadedServer(chatty.path, **SMALL, api_key="key", served_model_name="davinci-002") as it:
        yield it


@lang.function
def continued(s):
    s += TEXT + lang.gen("more", max_tokens=4, temperature=0)
    s += " So " + lang.select("choice", ["yes", "no", "not at all"])


def test_the_cache_is_filled_and_flushed(server):
    backend = lang.RuntimeEndpoint(server.url, auth_token="key")

    def cached():
        return continued.run(backend=backend).get_meta_info("more")["cached_tokens"]

    assert (lang.flush_cache(), lang.get_server_args()) == (False, None)
    assert lang.flush_cache(backend)
    backend.cache_prefix(TEXT)
    assert cached() == 32
    lang.set_default_backend(server)
    try:
        assert lang.flush_cache() and cached() == 0
        assert lang.get_server_args()["max_total_tokens"] == SMALL["max_total_tokens"]
    finally:
        lang.set_default_backend(None)


@pytest.mark.parametrize(
    ("name", "system", "expected"),
    [
        ("llama-2-chat", "S", "[INST] <<SYS>>\nS\n<</SYS>>\n\nU [/INST]A </s><s>[INST] V [/INST]"),
        ("llama-2-chat", None, "[INST] U [/INST]A </s><s>[INST] V [/INST]"),
        ("qwen", None, "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n<|im_start|>"
         "user\nU<|im_end|>\n<|im_start|>assistant\nA<|im_end|>\n<|im_start|>user\nV<|im_end|>\n"),
    ],
)  # fmt: skip
def test_a_template_by_name(server, chatty, name, system, expected):  # noqa: F811
    @lang.function
    def program(s):
        s += lang.system(system) if system else ""
        s += lang.user("U") + lang.assistant("A") + lang.user("V")
        s["before"] = s.text()
        s += lang.assistant(lang.gen(max_tokens=2))

    state = program.run(backend=lang.RuntimeEndpoint(server.url, "key", None, name))
    assert state["before"] == "<s>" + expected
    assert (ids := state.trajectory().token_ids)[0] == BOS != ids[1]
    assert_true(chatty, state.trajectory())
    with pytest.raises(sidecar.ConfigError, match="did you mean 'chatml'"):
        lang.EngineBackend(server, chat_template_name="chat-ml")


def test_a_named_templates_end_of_turn_stops_a_sample(start_on_cpu, tiny, tmp_path):
    shutil.copytree(tiny.path, tmp_path, dirs_exist_ok=True)
    for file in tmp_path.glob("token*.json"):
        file.write_text(file.read_text().replace("<tool>", "<|im_end|>"))

    @lang.function
    def program(s):
        s += lang.user("U") + lang.assistant(lang.gen("a", stop="z", logit_bias={TOOL: 100}))
        s += lang.user("V")

    backend = lang.EngineBackend(start_on_cpu(tmp_path), chat_template_name="chatml")
    ids, mask, *_ = (state := program.run(backend=backend)).trajectory()
    assert state["a"] == "" and ids.count(TOOL) == 2
    assert [token for token, is_sampled in zip(ids, mask, strict=True) if is_sampled] == [TOOL]


def test_a_completion_model_gives_what_the_engine_does(server, monkeypatch):
    pytest.importorskip("openai")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    backend = lang.OpenAI("davinci-002", base_url=f"{server.url}/v1", api_key="key")

    @lang.function
    def program(s, method):
        s += TEXT + lang.select("choice", ["yes", "no", "not at all"], choices_method=method)
        s += lang.gen("more", max_tokens=4, temperature=0)

    for method, stream in [
        (lang.token_length_normalized, False),
        (lang.greedy_token_selection, True),
    ]:
        ours, theirs = (program.run(method, backend=x, stream=stream) for x in (server, backend))
        assert ours["more"] and ours.text() == theirs.text()
        scores = [x.get_meta_info("choice")["normalized_prompt_logprobs"] for x in (ours, theirs)]
        assert scores[0] == pytest.approx(scores[1], abs=1e-4)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_behind_a_proxy_with_its_own_authority_and_token(server, tmp_path):
    pem, key = tmp_path / "proxy.pem", tmp_path / "proxy.key"
    subprocess.run(
        ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=proxy", "-addext",
         "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", pem],
        check=True, capture_output=True,
    )  # fmt: skip

    class Proxy(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            tokens.add(self.headers["Authorization"])
            behind = HTTPConnection(urlsplit(server.url).netloc)
            behind.request(self.command, self.path, body, dict(self.headers))
            with behind.getresponse() as response:
                content = response.read()
            self.send_response_only(response.status)
            self.send_header("Content-Length", len(content))
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_POST

    tokens, context = set(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem, key)
    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        proxy.socket = context.wrap_socket(proxy.socket, server_side=True)
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        url = f"https://127.0.0.1:{proxy.server_port}"
        backend = lang.RuntimeEndpoint(url, "key", pem, auth_token="token")
        assert continued.run(backend=backend).text() == continued.run(backend=server).text()
        assert tokens == {"Bearer token"}
        with pytest.raises(sidecar.EngineStateError, match="CERTIFICATE_VERIFY_FAILED"):
            lang.RuntimeEndpoint(url, "key")
        for wrong in (False, "", key):
            with pytest.raises(sidecar.ConfigError, match="verify must be a PEM file"):
                lang.RuntimeEndpoint(url, "key", wrong)
        proxy.shutdown()
