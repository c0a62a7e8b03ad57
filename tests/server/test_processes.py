"""Real server processes: how they start, and each way in which they end."""

import io
import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import msgspec
import psutil
import pytest

import sidecar
from sidecar.cli.main import main
from sidecar.notices import warn
from sidecar.protocol.wire import Outcome
from sidecar.server import child
from tests.server.calls import call, num_unfinished, refusal, wait_for
from tests.tiny import GREEDY

LONG = GREEDY | {"max_new_tokens": 400}


@contextmanager
def program(*arguments):
    """A Python process, and the first line that it prints."""
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)], stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process, process.stdout.readline()
        finally:
            process.kill()


def wait_for_exits(processes):
    def has_ended(process):
        try:
            # Its other threads keep its files open for a moment longer.
            return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
        except psutil.NoSuchProcess:
            return True

    wait_for(lambda: all(map(has_ended, processes)))


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


def test_the_command_serves_on_loopback_and_sigterm_drains(tiny):
    flags = ["--model-path", tiny.path, "--port=0", "--tp", 1, "--device=cpu", "--enable-metrics"]
    with program("-m", "sidecar.launch_server", *flags) as (process, line):
        client, server = sidecar.Client(line.split()[-1]), psutil.Process(process.pid)
        (worker,) = server.children()
        listening = [
            each
            for one in (server, worker)
            for each in one.net_connections()
            if each.status == "LISTEN"
        ]
        assert {each.laddr.ip for each in listening} == {"127.0.0.1"}
        stream = client.generate("a", LONG, stream=True, return_logprob=True)
        for each in (server, worker):  # as a service manager does
            each.terminate()
        reply = list(stream)[-1]
        assert reply["meta_info"]["finish_reason"] == {"type": "length", "length": 400}
        tiny.assert_greedy(reply)
        assert process.wait() == 0
        assert not worker.is_running()


def test_shutdown_answers_what_a_pause_holds(serve, tiny):
    host = "::1" if has_ipv6() else "127.0.0.1"
    server = serve(tiny, host=host, api_key="s3cret", drain_timeout=3600)
    assert httpx.URL(server.url).host == host
    assert "s3cret" not in str(psutil.Process(server.pid).cmdline())
    tiny.assert_served_by(server)
    server.pause_generation()
    stream = server.generate("a", LONG, stream=True)
    server.shutdown()
    assert [each["meta_info"]["finish_reason"]["type"] for each in stream] == ["abort"]
    with pytest.raises(sidecar.EngineStateError, match="shut down"):
        server.generate("a")


def test_a_dead_worker_fails_waiting_requests_and_health(serve, tiny):
    server = serve(tiny)
    server.pause_generation()
    stream = server.generate("a", GREEDY, stream=True)
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(server.generate, "a")
        wait_for(lambda: num_unfinished(server) == 2)
        os.kill(server.get_server_info()["worker_pid"], signal.SIGKILL)
        for ask in (waiting.result, lambda: list(stream), server.flush_cache):
            with pytest.raises(sidecar.EngineStateError, match="ended by signal 9"):
                ask()
    for path, body in [("/health", None), ("/health_generate", None), ("/generate", {"text": "a"})]:
        assert "ended by signal 9" in refusal(call(server, path, body), 503)
    assert "sidecar_worker_up 0.0" in call(server, "/metrics").text


def test_a_killed_parent_leaves_no_process_port_or_file(tiny, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(scratch := tmp_path_factory.mktemp("t")))
    script = f"""
import signal, sidecar
server = sidecar.Runtime({str(tiny.path)!r}, device="cpu")
print(server.url, flush=True)
signal.pause()
"""
    with program("-c", script) as (parent, url):
        children = psutil.Process(parent.pid).children(recursive=True)
        assert (len(children), len(list(scratch.glob("sidecar-*")))) == (2, 1)
        parent.kill()
        wait_for_exits(children)
    socket.create_server(("127.0.0.1", httpx.URL(url.strip()).port)).close()
    assert not list(scratch.glob("sidecar-*"))


def test_a_start_that_fails_says_why_and_leaves_nothing(serve, tiny):
    before = set(psutil.Process().children(recursive=True))
    with pytest.raises(sidecar.ConfigError, match="did you mean 'api_key'"):
        serve(tiny, apikey="a")
    with pytest.raises(sidecar.ConfigError, match="exceeds the model's 512"):
        serve(tiny, context_length=513)
    assert set(psutil.Process().children(recursive=True)) <= before


def test_a_child_keeps_warnings_for_its_parent_only_until_it_is_ready(monkeypatch):
    def serve(config, options, on_ready):
        warn("at the start")
        on_ready("http://127.0.0.1:1")
        warn("later")

    reading, writing = os.pipe()
    orders = {"arguments": {"model_path": "m"}, "reply_fd": writing}
    monkeypatch.setattr(sys, "stdin", io.StringIO(json.dumps(orders)))
    monkeypatch.setattr(child, "serve", serve)
    with open(reading) as pipe, pytest.warns(UserWarning, match="later"):
        child.main()
        assert msgspec.json.decode(pipe.read(), type=Outcome).warnings == ["at the start"]


def test_the_command_refuses_by_name(capsys, monkeypatch):
    with pytest.raises(SystemExit):
        main(["serve", "--model", "m", "--mem-fraction", "0.5"])
    assert "did you mean '--mem-fraction-static'" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="tp_size"):
        main(["serve", "--model", "m", "--tp-size", "0"])
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr("logging.basicConfig", lambda **_: None)
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(SystemExit, match="in use"):
        main(["serve", "--model", "m", "--port", str(taken.getsockname()[1])])
