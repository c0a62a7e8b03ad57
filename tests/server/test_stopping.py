"""What a stopping server owes its open requests and its batches."""

import json
import threading

import pytest

import sidecar
from sidecar.runner.runner import Runner
from sidecar.server import draining
from tests.internals import core_of
from tests.server.calls import wait_for
from tests.server.openai.calls import IDS, QUIET, connect, finished, records, start_batch
from tests.tiny import GREEDY

pytestmark = [QUIET, pytest.mark.timeout(120)]

WORDY = {"stream": True, "return_logprob": True, "top_logprobs_num": 20}


def behind(server, count):
    """Streams whose unread chunks exceed what sockets hold, and whose samples are paused."""
    params = GREEDY | {"max_new_tokens": 400}
    server.pause_generation()
    streams = [server.generate("a", params, **WORDY) for _ in range(count)]
    with core_of(server).borrow() as core:
        core.queue_arrivals()
        for _ in range(300):
            core.step()
        core.pause("in_place")
    return streams


def test_streams_that_are_far_behind_skip_to_their_last_chunk(serve_on_threads, tiny):
    server = serve_on_threads(tiny)
    streams = behind(server, 3)
    server.terminate()
    wait_for(lambda: server.service.has_stopped)
    for stream in streams:
        *earlier, last = stream
        assert last["meta_info"]["finish_reason"]["type"] == "abort"
        assert len(earlier) < len(last["meta_info"]["output_top_logprobs"]) == 300
        tiny.assert_greedy(last)
    server.thread.join()


def test_a_client_that_never_reads_does_not_keep_the_server(serve_on_threads, tiny, monkeypatch):
    monkeypatch.setattr(draining, "_STALLED_POLLS", 3)
    server = serve_on_threads(tiny)
    (stream,) = behind(server, 1)
    wait_for(lambda: any(each.get_write_buffer_size() for each in server._server._transports()))
    server.terminate()
    server.thread.join()
    with pytest.raises(sidecar.EngineStateError):
        list(stream)


def test_a_step_that_never_ends_gives_its_streams_an_error(serve_on_threads, tiny, monkeypatch):
    may_go_on, server = threading.Event(), serve_on_threads(tiny, drain_timeout=0)
    monkeypatch.setattr(draining, "_ABORT_S", 0.1)
    monkeypatch.setattr(Runner, "launch", lambda *_: may_go_on.wait() / 0)
    ended = server.service.worker._process._has_ended  # a thread cannot be killed in a step
    monkeypatch.setattr(server.service.worker._process, "kill", ended.set)
    stream = server.generate("a", GREEDY, stream=True)
    server.terminate()
    with pytest.raises(sidecar.EngineStateError, match="worker process ended"):
        list(stream)
    server.thread.join()
    may_go_on.set()
    ended.clear()
    monkeypatch.undo()


@pytest.mark.parametrize("is_paused", [False, True])
def test_a_batch_drains_and_a_later_server_has_its_results(
    serve_on_threads, tiny, tmp_path, monkeypatch, is_paused
):
    """With no `file_storage_path`."""
    monkeypatch.setenv("HOME", str(tmp_path))
    first = serve_on_threads(tiny, file_storage_path=None)
    body = IDS | {"prompt": "a", "temperature": 0, "ignore_eos": True}
    with connect(first) as client:
        batch = start_batch(client, "/v1/completions", [body | {"max_tokens": n} for n in (2, 500)])
        wait_for(lambda: client.batches.retrieve(batch.id).request_counts.completed)
    if is_paused:
        first.pause_generation("in_place")
    first.terminate()
    first.thread.join()
    with connect(serve_on_threads(tiny, file_storage_path=None)) as client:
        batch = finished(client, client.batches.retrieve(batch.id))
        results = records(client, batch.output_file_id)
        assert json.loads(client.files.content(batch.input_file_id).content.splitlines()[0])
    choices = [each["response"]["body"]["choices"][0] for each in results.values()]
    assert (batch.status, [len(each["token_ids"]) for each in choices]) == (
        ("failed", [2]) if is_paused else ("completed", [2, 500])
    )
