"""SGLang's own router in front of two servers. It writes its defaults into each body."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import httpx
import openai
import pytest
import transformers

from tests.ranks import free_port
from tests.server.calls import call, num_unfinished, refusal, wait_for
from tests.server.threaded import ThreadedServer
from tests.tiny import GREEDY, SMALL, random_prompt, state_of

pytest.importorskip("sglang_router")
pytestmark = pytest.mark.xdist_group("sglang_router")

TEMPLATE = "{% for each in messages %}{{ each.role }}: {{ each.content }}\n{% endfor %}answer: "
ASK = {"input_ids": random_prompt(20), "sampling_params": GREEDY, "return_logprob": True}


@pytest.fixture(scope="module")
def servers(tinies, tmp_path_factory):
    (template := tmp_path_factory.mktemp("router") / "chat.jinja").write_text(TEMPLATE)
    arguments = SMALL | {"chat_template": template, "served_model_name": "policy"}
    with ExitStack() as stack:
        path = tinies("llama").path
        yield [stack.enter_context(ThreadedServer(path, **arguments)) for _ in range(2)]


@pytest.fixture(scope="module")
def router(servers):
    """The first server is a flag, and the second joins as slime's engines do."""
    router = SimpleNamespace(url=f"http://127.0.0.1:{(port := free_port())}")
    flags = {
        "--host": "127.0.0.1", "--port": port, "--prometheus-host": "127.0.0.1",
        "--prometheus-port": free_port(), "--worker-urls": servers[0].url,
        "--policy": "round_robin", "--worker-startup-check-interval": 1, "--log-level": "error",
    }  # fmt: skip
    command = [sys.executable, "-m", "sglang_router.launch_router"]
    command += [str(each) for pair in flags.items() for each in pair]
    # It asks the Hub for a tokenizer that it cannot read from the model's folder.
    environment = os.environ | {"HF_ENDPOINT": servers[0].url, "NO_PROXY": "*"}

    def has_workers(count):
        assert process.poll() is None
        with suppress(httpx.TransportError):
            workers = call(router, "/workers").json()["workers"]
            return sum(each["is_healthy"] for each in workers) == count

    with subprocess.Popen(command, env=environment) as process:
        try:
            wait_for(lambda: has_workers(1))
            joined = call(router, "/workers", {"url": servers[1].url, "worker_type": "regular"})
            assert joined.is_success
            wait_for(lambda: has_workers(2))
            yield router
        finally:
            process.kill()


@pytest.fixture(scope="module")
def client(router):
    plain = httpx.Client(trust_env=False)
    with openai.OpenAI(base_url=f"{router.url}/v1", api_key="none", http_client=plain) as client:
        yield client


def test_both_servers_generate(router, servers, tiny):
    def finished():
        return [state_of(each)["totals"].get("finished_by_length", 0) for each in servers]

    before = finished()
    for _ in range(4):
        tiny.assert_greedy(call(router, "/generate", ASK).json())
    assert finished() == [each + 2 for each in before]


def test_a_batch_and_a_stream(router, tiny):
    batch = ASK | {"input_ids": [random_prompt(9, seed) for seed in range(3)]}
    replies = call(router, "/generate", batch).json()
    assert [each["prompt_ids"] for each in replies] == batch["input_ids"]
    *events, end = call(router, "/generate", ASK | {"stream": True}).text.split("\n\n")[:-1]
    assert end == "data: [DONE]"
    for reply in (*replies, json.loads(events[-1].removeprefix("data: "))):
        tiny.assert_greedy(reply)


def test_openais_routes(client, servers, tiny):
    prompt = "user: Hello\nanswer: "
    ids = transformers.AutoTokenizer.from_pretrained(tiny.path)(prompt).input_ids
    params = {"temperature": 0, "max_new_tokens": 8}
    tiny.assert_greedy(expected := servers[0].generate(None, params, ids, return_logprob=True))
    terms = {"model": "policy", "temperature": 0, "max_tokens": 8}
    chat = terms | {"messages": [{"role": "user", "content": "Hello"}]}
    assert call(servers[0], "/tokenize", {"messages": chat["messages"]}).json()["tokens"] == ids
    asked = {"model": "policy", "input": "Hello", "temperature": 0, "max_output_tokens": 8}
    chunks = client.chat.completions.create(**chat, stream=True)
    assert {
        client.completions.create(**terms, prompt=prompt).choices[0].text,
        client.chat.completions.create(**chat).choices[0].message.content,
        client.responses.create(**asked).output_text,
        "".join(each.choices[0].delta.content or "" for each in chunks),
    } == {expected["text"]}


def test_a_refusal_comes_through(router):
    assert "'priority'" in refusal(call(router, "/generate", ASK | {"priority": 3}), 400)


def test_it_reads_the_loads_and_flushes(router, servers):
    def loads():
        workers = call(router, "/get_loads").json()["workers"]
        return {each["worker"]: each["load"] for each in workers}

    busy, idle = servers
    assert loads() == {busy.url: 0, idle.url: 0}
    endless = GREEDY | {"max_new_tokens": None, "n": 8}
    stream = busy.generate(None, endless, random_prompt(20), stream=True)
    next(stream)
    busy.pause_generation("in_place")
    assert loads() == {busy.url: state_of(busy)["num_used_tokens"], idle.url: 0}
    assert loads()[busy.url] > 0
    busy.abort_request(abort_all=True)
    busy.continue_generation()
    wait_for(lambda: not num_unfinished(busy))
    assert state_of(busy)["num_cached_tokens"]
    assert call(router, "/flush_cache", {}).json()["workers_flushed"] == 2
    assert not state_of(busy)["num_cached_tokens"]
